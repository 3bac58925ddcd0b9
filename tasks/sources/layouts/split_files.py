"""A file with many rows for each split, such as train.txt, dev.txt and test.txt."""

from tensorprep.errors import some
from tensorprep.tasks.sources.base.scan import source_splits
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.layouts.tree import Tree, stem_of


def recognise(tree: Tree) -> None:
    if tree.splits or tree.whole_files or "{split}" in (tree.source.pattern or ""):
        return
    named = [(name, split_in_name(stem_of(name))) for name in tree.files()]
    if named and (splits := source_splits(named, [1] * len(named))) is not None:
        tree.splits = dict(zip(tree.files(), splits.tolist(), strict=True))
        tree.splits_from = f"the files {some(tree.files())}"
