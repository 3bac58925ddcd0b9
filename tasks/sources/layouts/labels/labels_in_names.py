"""Point out names such as cat.1.jpg and dog.2.jpg, which may hold labels."""

import re
from collections import Counter

from tensorprep.errors import some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.sources.base.split_words import other_words
from tensorprep.tasks.sources.layouts.tree import FILLER_WORDS, Tree, stem_of

_WORDS_THEN_NUMBER = re.compile(r"(?P<label>\D*[^\W\d_])(?P<gap>[\W_]?)\d.*")
_OF_CAMERAS = {*FILLER_WORDS, "dsc", "dscf", "dscn", "frame", "p", "photo", "pxl", "screenshot"}


def recognise(tree: Tree) -> None:
    if len(set(tree.labels.values())) > 1 or tree.source.pattern or not tree.whole_files:
        return
    stems = [stem_of(name) for name in tree.files() if tree.splits.get(name, TRAIN) == TRAIN]
    matches = [found for stem in stems if (found := _WORDS_THEN_NUMBER.fullmatch(stem))]
    counts = Counter(found["label"] for found in matches)
    labels = [label for label in counts if not _OF_CAMERAS.issuperset(other_words(label))]
    named = sum(counts[label] for label in labels)
    if 1 < len(labels) <= named / 2 and named >= 0.9 * len(stems):
        tree.warnings.append(
            f"The files' names may hold labels ({some(labels)}), which are not used. Set the "
            f'source\'s `pattern: "{{label}}{matches[0]["gap"]}*"`, or `label: none`.'
        )
