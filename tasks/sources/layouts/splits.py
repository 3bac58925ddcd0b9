"""Splits and groups that the names of folders and files give."""

import re
from collections import Counter

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.format.table import TEST, TRAIN
from tensorprep.tasks.core.files.listing import stem_of
from tensorprep.tasks.sources.base.names import (
    SPLIT_OF_WORD,
    captured_names,
    other_words,
    path_pattern,
    split_in_name,
    splits_in_name,
)
from tensorprep.tasks.sources.base.scan import source_splits
from tensorprep.tasks.sources.layouts.tree import FILLER_WORDS, Folder, Tree

_HELD_OUT = re.compile(r"(?<![a-z])(eval(uation)?|hold.?out)(?![a-z])", re.IGNORECASE)


def split_by_folders(tree: Tree) -> None:
    """Read train/, val/ and test/ at any one level, also with affixes such as seg_train/."""
    if "{split}" in (tree.source.pattern or ""):
        return
    for depth in range(max((len(folder.names) for folder in tree.folders), default=0)):
        deep = [folder for folder in tree.folders if len(folder.names) > depth]
        names = {folder.names[depth] for folder in deep}
        splits = _splits_among({name for name in names if not tree.is_pinned(name)})
        inside = [folder for folder in deep if folder.names[depth] in splits]
        siblings: dict[tuple[str, ...], set[int]] = {}
        for folder in inside:
            siblings.setdefault(tuple(folder.names[:depth]), set()).add(splits[folder.names[depth]])
        are_siblings = any(len(found) > 1 for found in siblings.values())
        plain = {} if depth else _plain_splits(names)
        if plain or (are_siblings and 2 * _size(inside) >= _size(tree.folders)):
            _take(tree, depth, splits | plain)
            break


def _plain_splits(names: set[str]) -> dict[str, int]:
    # `train` beside `car` and `bus` is a class; beside `val` or `test`, or alone, it is a split.
    splits = {name: SPLIT_OF_WORD[name.lower()] for name in names if name.lower() in SPLIT_OF_WORD}
    found = set(splits.values())
    return splits if TRAIN in found and (len(found) > 1 or len(splits) == len(names)) else {}


def _splits_among(names: set[str]) -> dict[str, int]:
    """Return the names' splits. Two must share an affix, unlike bullet_train and test_tube."""
    by_affix: dict[str, dict[str, int]] = {}
    for name in names:
        found = splits_in_name(_HELD_OUT.sub("test", name))
        if len(found) == 1 or (found and TEST not in found):  # trainval is for training
            by_affix.setdefault(_affix(name), {})[name] = min(found)
    shared = (splits for splits in by_affix.values() if len(set(splits.values())) > 1)
    return {name: split for splits in shared for name, split in splits.items()}


def _affix(name: str, *, numbers: bool = False) -> str:
    words = (word for word in other_words(_HELD_OUT.sub("", name)) if word not in FILLER_WORDS)
    return " ".join(word for word in words if numbers or not word.isdigit())


def _take(tree: Tree, depth: int, splits: dict[str, int]) -> None:
    affixes = {name: _affix(name) for name in splits}
    numbered = {name: _affix(name, numbers=True) for name in splits}
    if min(Counter(numbered.values()).values()) > 1:  # train_0, train_1, test_0, test_1
        affixes = numbered
    are_classes = len(set(affixes.values())) > 1 and all(affixes.values())  # trainA, trainB
    loose: list[str] = []
    outside: dict[str, list[str]] = {}
    for folder in tree.folders:
        if len(folder.names) <= depth:
            loose += folder.files
        elif (name := folder.names[depth]) in splits:
            folder.split = splits[name]
            folder.names[depth : depth + 1] = [affixes[name]] * are_classes
            tree.splits |= dict.fromkeys(folder.files, splits[name])
        else:
            outside.setdefault("/".join(folder.names[: depth + 1]), []).extend(folder.files)
    in_order = sorted(splits, key=lambda name: (splits[name], name))
    tree.splits_from = f"the folders {some(in_order, 6)}"
    if depth or not _plain_splits(set(splits)).keys() >= splits.keys():
        tree.notes.append(f"The folders at level {depth + 1} are the splits: {some(in_order, 6)}.")
    tree.remove(loose)
    tree.rejected += [(name, "it is outside the train, val and test folders") for name in loose]
    if unused := [name for files in outside.values() for name in files]:
        tree.leave_out("in no split", unused)
        tree.warnings.append(
            f"Outside the train, val and test folders, and not used: {some(outside)} "
            f"({counted(len(unused), 'file')}). Move that into one, or list it in `ignore:`."
        )


def _size(folders: list[Folder]) -> int:
    return sum(len(folder.files) for folder in folders)


def split_by_files(tree: Tree) -> None:
    """Read a file with many rows for each split, such as train.txt, dev.txt and test.txt."""
    if tree.splits or tree.whole_files or "{split}" in (tree.source.pattern or ""):
        return
    named = [(name, split_in_name(stem_of(name))) for name in tree.files()]
    if named and (splits := source_splits(named, [1] * len(named))) is not None:
        tree.splits = dict(zip(tree.files(), splits.tolist(), strict=True))
        tree.splits_from = f"the files {some(tree.files())}"


def apply_pattern(tree: Tree) -> None:
    """Read the user's own `pattern:`, such as "{label}_{group}_*.png"."""
    if not (given := tree.source.pattern) or not tree.folders:
        return
    pattern = path_pattern(given)
    matches = {name: found for name in tree.files() if (found := pattern.fullmatch(name))}
    if not matches:
        raise UsageError(
            f"The source's `pattern: {given}` fits none of its files, such as "
            f"{next(tree.files())}. It describes the end of a path, with * for any part of a name."
        )
    fields = {
        field: {name: found[field] for name, found in matches.items()}
        for field in pattern.groupindex
    }
    others = [name for name in tree.files() if name not in matches]
    if tree.splits and "label" in fields:  # a whole split may go without labels
        fitting = {tree.splits[name] for name in matches}
        others = [name for name in others if tree.splits[name] in fitting]
    if others:
        tree.leave_out("unlike the pattern", others)
        tree.warnings.append(
            f"The source's `pattern:` does not fit {counted(len(others), 'file')}, such as "
            f"{others[0]}. Widen it to use them, or list them in `ignore:`."
        )
    tree.groups = fields.get("group", {})
    tree.captured = {field.casefold(): fields[field] for field in captured_names(given)}
    if "label" in fields:
        tree.labels, tree.labels_from = fields["label"], f"the pattern {given}"
    if "split" in fields:
        tree.splits = {name: SPLIT_OF_WORD[word.lower()] for name, word in fields["split"].items()}
        tree.splits_from = f"the pattern {given}"
    for folder in tree.folders:  # a folder that gives the split or the group is not the class
        if found := matches.get(folder.files[0]):
            spans = [found.span(field) for field in fields]
            explained = {found.string.count("/", 0, start) for start, _ in spans}
            taken = {n for depth, n in enumerate(folder.path.split("/")) if depth in explained}
            folder.names = [name for name in folder.names if name not in taken]
