"""train.txt and test.txt that list the files of each split, as Food-101 and Pascal VOC have."""

import os

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.core.files.listing import File, stem_of
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.core.remarks import Doubt, UnclearError
from tensorprep.tasks.sources.base.split_words import other_words, splits_in_name, words_of
from tensorprep.tasks.sources.layouts.tree import Tree

LIST_WORDS = {"list", "images", "files", "split", "set"}


def split_by_lists(tree: Tree) -> None:
    """Give the files the splits of the lists that name them."""
    lists = _lists(tree)
    if tree.splits or "{split}" in (tree.source.pattern or "") or not lists:
        return
    by_end = _by_ends(tree)
    if doubt := _several_divisions([f for f in lists if _names_any(f, by_end)]):
        raise UnclearError(doubt)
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
    tree.used |= {file.id for file in lists}
    if unlisted:
        tree.warnings.append(
            f"In no split's list, and not used: {counted(len(unlisted), 'file')}, such as "
            f"{unlisted[0]}. List them, or the lists themselves, in the source's `ignore:`."
        )


def in_two_lists(second: File) -> str:
    """Return why a row is rejected to which the lists give two splits."""
    return f"it is in {second.id} and in another split's list; correct one, or `ignore:` it"


def _lists(tree: Tree) -> dict[File, int]:
    """Return each list with its split, less trainval.txt where train.txt is there too."""
    named = {
        file: splits
        for file in tree.others
        if file.suffix == ".txt" and (splits := splits_in_name(stem_of(file.id)))
        if all(w in LIST_WORDS or w.isdigit() for w in other_words(stem_of(file.id)))
    }
    has_train = {TRAIN} in named.values()
    return {f: min(splits) for f, splits in named.items() if len(splits) == 1 or not has_train}


def _by_ends(tree: Tree) -> dict[str, list[str]]:
    """Return the files that each end of a path may mean, with its suffix or without."""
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


def _names_any(file: File, by_end: dict[str, list[str]]) -> bool:
    return any(line in by_end or line.split()[0] in by_end for line in _lines(file))


def _several_divisions(files: list[File]) -> Doubt | None:
    """Return the doubt about numbered lists that divide the rows in several ways."""
    by_number: dict[str, list[File]] = {}
    for file in files:
        by_number.setdefault(" ".join(filter(str.isdigit, words_of(file.name))), []).append(file)
    named = [{line for file in lists for line in _lines(file)} for lists in by_number.values()]
    if len(named) < 2 or len(set().union(*named)) == sum(map(len, named)):  # or parts of one list
        return None
    readings = {
        f"Use {some(file.id for file in lists)}.": {
            "ignore": [f"/{file.id}" for file in files if file not in lists]
        }
        for lists in by_number.values()
    }
    return (
        f"The lists {some(file.id for file in files)} divide the files in several ways.",
        readings,
    )
