"""train.txt and test.txt that list the files of each split, as Food-101 and Pascal VOC have."""

import posixpath
from collections.abc import Callable, Iterable
from typing import TypeAlias

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.core.files.listing import File, stem_of
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.core.remarks import UnclearError
from tensorprep.tasks.sources.base.names import other_words, splits_in_name, words_of
from tensorprep.tasks.sources.layouts.tree import Tree

_LIST_WORDS = {"list", "images", "files", "split", "set"}

_Lists: TypeAlias = dict[File, set[int]]  # each with its splits; trainval.txt has two
_Find: TypeAlias = Callable[[str], list[str] | None]  # the files that a path may mean


def split_by_lists(tree: Tree) -> None:
    """Give the files the splits of the lists that name them, if those name most of them."""
    lists = _lists(tree, {})
    if tree.splits or "{split}" in (tree.source.pattern or "") or not lists:
        return
    has_train = {TRAIN} in lists.values()
    lists = {f: {min(splits)} for f, splits in lists.items() if len(splits) == 1 or not has_train}
    named = _named(tree, lists, by_ends(tree.files()).get)
    _require_one_division(named)
    if any(len(files) > 1 for lines in named.values() for files in lines.values()):
        return  # the run then asks what to do with the lists
    splits, twice = _splits(named, lists)
    if splits and {TRAIN} not in lists.values():  # they name what is held out, as Speech Commands'
        splits = dict.fromkeys(tree.files(), TRAIN) | splits
    if sum(1 for _ in tree.files()) <= 2 * len(splits) and len({*splits.values()}) > 1:
        _take(tree, lists, splits, twice)
        tree.notes.append(f"The files of each split are listed in {some(f.id for f in lists)}.")
        leave_out_unsplit(tree, "split's list", "List them, or the lists themselves,")


def split_by_stated_lists(tree: Tree, stated: dict[str, int], find: _Find) -> None:
    """Give annotated images the splits of their lists, which their formats use for nothing else.

    `stated` has the splits of lists whose names need not tell them.
    """
    lists = _lists(tree, {posixpath.basename(path): split for path, split in stated.items()})
    # Pascal VOC has lists for other tasks too, and its trainval.txt gives way to val.txt.
    files = [file for file in lists if "/main/" in f"/{file.id.lower()}"] or [*lists]
    lists = {f: lists[f] for f in sorted(files, key=lambda f: (len(lists[f]), min(lists[f])))}
    splits, twice = _splits(_named(tree, lists, find), lists)
    if splits:
        _take(tree, lists, splits, twice)


def leave_out_unsplit(tree: Tree, place: str, remedy: str) -> None:
    """Pass over the files that have no split while others have, with a warning."""
    if tree.splits and (names := [name for name in tree.files() if name not in tree.splits]):
        tree.leave_out("in no split", names)
        tree.warnings.append(
            f"In no {place}, and not used: {counted(len(names), 'file')}, such as {names[0]}. "
            f"{remedy} in the source's `ignore:`."
        )


def split_of_path(path: str) -> int | None:
    """Return the split of the path's last part that names any. trainval is for training."""
    splits = next(filter(None, map(splits_in_name, reversed(path.split("/")))), set[int]())
    return min(splits) if TRAIN in splits or len(splits) == 1 else None


def by_ends(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the files that each end of a path may mean, with its suffix or without."""
    found: dict[str, list[str]] = {}
    for name in names:
        for parts in {tuple(path.split("/")) for path in (name, posixpath.splitext(name)[0])}:
            for start in range(len(parts)):
                found.setdefault("/".join(parts[start:]), []).append(name)
    return found


def _lists(tree: Tree, stated: dict[str, int]) -> _Lists:
    lists = {}
    for file in (file for file in tree.others if file.suffix == ".txt"):
        if file.name in stated:
            lists[file] = {stated[file.name]}
        elif (splits := splits_in_name(stem := stem_of(file.id))) and all(
            word in _LIST_WORDS or word.isdigit() for word in other_words(stem)
        ):
            lists[file] = splits
    return lists


def _named(tree: Tree, lists: _Lists, find: _Find) -> dict[File, dict[str, list[str]]]:
    """Return for each list the files that each of its lines may mean. A label may follow a path."""
    return {
        file: {line: find(line) or find(line.split()[0]) or [] for line in lines}
        for file, lines in zip(lists, tree.cache.read(_lines, [*lists]), strict=True)
    }


def _lines(path: str) -> list[str]:
    try:
        lines = read_text(path, None)[0].replace("\\", "/").split("\n")
    except UsageError:  # it is no list, then
        return []
    return [*filter(None, (line.strip().lstrip("./") for line in lines))]


def _splits(
    named: dict[File, dict[str, list[str]]], lists: _Lists
) -> tuple[dict[str, int], dict[str, File]]:
    """Return each file's split, and the second list of each file that is in two splits' lists."""
    splits, twice = dict[str, int](), {}
    for file, lines in named.items():
        for name in (files[0] for files in lines.values() if files):
            if splits.setdefault(name, min(lists[file])) not in lists[file]:
                twice[name] = file
    return splits, twice


def _take(tree: Tree, lists: _Lists, splits: dict[str, int], twice: dict[str, File]) -> None:
    tree.splits, tree.splits_from = splits, f"the lists {some(file.id for file in lists)}"
    tree.used |= {file.id for file in lists}
    tree.remove(twice)
    reason = "it is in {} and in another split's list; correct one, or `ignore:` it"
    tree.rejected += [(name, reason.format(file.id)) for name, file in twice.items()]


def _require_one_division(named: dict[File, dict[str, list[str]]]) -> None:
    """Stop if numbered lists divide the files in several ways, and are not parts of one list."""
    files = [file for file, lines in named.items() if any(lines.values())]
    by_number: dict[str, list[File]] = {}
    for file in files:
        by_number.setdefault(" ".join(filter(str.isdigit, words_of(file.name))), []).append(file)
    lines = [{line for file in lists for line in named[file]} for lists in by_number.values()]
    if len(set().union(*lines)) < sum(map(len, lines)):
        readings = {
            f"Use {some(file.id for file in lists)}.": {
                "ignore": [f"/{file.id}" for file in files if file not in lists]
            }
            for lists in by_number.values()
        }
        evidence = f"The lists {some(file.id for file in files)} divide the files in several ways."
        raise UnclearError((evidence, readings))
