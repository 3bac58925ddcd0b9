"""A file with many rows for each class, such as cat.npy and dog.npy."""

from tensorprep.tasks.sources.base.split_words import other_words, splits_in_name
from tensorprep.tasks.sources.layouts.tree import FILLER_WORDS, Tree, stem_of

_NO_CLASS = {*FILLER_WORDS, "part", "batch", "shard", "chunk", "embeddings", "features", "inputs"}


def recognise(tree: Tree) -> None:
    if tree.labels or tree.whole_files:
        return
    stems = {name: _without_split(stem_of(name)) for name in tree.files()}
    if len(set(stems.values())) > 1 and all(map(_is_class, stems.values())):
        tree.labels, tree.labels_from = stems, "the files' names"
        tree.notes.append("Each file is taken for a class. If it is none, set `label: none`.")


def _without_split(stem: str) -> str:
    return "_".join(other_words(stem)) if splits_in_name(stem) else stem


def _is_class(stem: str) -> bool:
    words = other_words(stem)
    is_numbered = any(map(str.isdigit, stem))
    return len("".join(words)) > 1 and not is_numbered and _NO_CLASS.isdisjoint(words)
