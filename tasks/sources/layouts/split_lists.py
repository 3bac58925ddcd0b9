"""train.txt and test.txt that list the files of each split, as Food-101 and Pascal VOC have."""

import os

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.base.split_words import other_words, splits_in_name
from tensorprep.tasks.sources.layouts.tree import Tree, stem_of

LIST_WORDS = {"list", "images", "files", "split", "set"}


def recognise(tree: Tree) -> None:
    lists = _lists(tree)
    if tree.splits or tree.source.url or "{split}" in (tree.source.pattern or "") or not lists:
        return
    by_end = _by_ends(tree)
    splits: dict[str, int] = {}
    twice: dict[str, str] = {}
    for file, split in lists.items():
        for line in _lines(file):
            named = by_end.get(line) or by_end.get(line.split()[0], [])  # a label may follow
            if len(named) > 1:
                return  # the run then asks what to do with the lists
            if named and splits.setdefault(named[0], split) != split:
                twice[named[0]] = in_two_lists(file)
    if splits and TRAIN not in lists.values():  # they name what is held out, as Speech Commands' do
        splits = dict.fromkeys(tree.files(), TRAIN) | splits
    unlisted = [name for name in tree.files() if name not in splits]
    if len(unlisted) > len(splits) or len(set(splits.values())) < 2:
        return
    tree.remove(twice)
    tree.rejected += twice.items()
    tree.splits, tree.splits_from = splits, f"the lists {some(file.id for file in lists)}"
    tree.notes.append(f"The files of each split are listed in {some(f.id for f in lists)}.")
    tree.leave_out("in no split", unlisted)
    for file in lists:
        tree.make_use_of(file)
    if unlisted:
        tree.warnings.append(
            f"In no split's list, and not used: {counted(len(unlisted), 'file')}, such as "
            f"{unlisted[0]}. List them, or the lists themselves, in the source's `ignore:`."
        )


def in_two_lists(second: File) -> str:
    """Why a row that the lists give two splits is rejected."""
    return f"it is in {second.id} and in another split's list; correct one, or `ignore:` it"


def _lists(tree: Tree) -> dict[File, int]:
    """Less trainval.txt where train.txt is there too."""
    named = {
        file: splits
        for file in tree.others
        if file.suffix == ".txt" and (splits := splits_in_name(stem_of(file.id)))
        if LIST_WORDS.issuperset(other_words(stem_of(file.id)))
    }
    has_train = {TRAIN} in named.values()
    return {f: min(splits) for f, splits in named.items() if len(splits) == 1 or not has_train}


def _by_ends(tree: Tree) -> dict[str, list[str]]:
    """The files that each end of a path may mean, with its suffix or without."""
    found: dict[str, list[str]] = {}
    for name in tree.files():
        for parts in {tuple(path.split("/")) for path in (name, os.path.splitext(name)[0])}:
            for start in range(len(parts)):
                found.setdefault("/".join(parts[start:]), []).append(name)
    return found


def _lines(file: File) -> list[str]:
    try:
        lines = read_text(file.path, None)[0].replace("\\", "/").split("\n")
    except UsageError:  # it is no list, then
        return []
    return [line.strip().lstrip("./") for line in lines if line.strip().lstrip("./")]
