"""train/, val/ and test/, at any one level, and with affixes such as seg_train/ or test1/."""

import re
from collections import Counter

from tensorprep.errors import counted, some
from tensorprep.storage.format.table import TEST, TRAIN
from tensorprep.tasks.sources.base.split_words import SPLIT_OF_WORD, other_words, splits_in_name
from tensorprep.tasks.sources.layouts.tree import FILLER_WORDS, Folder, Tree

_HELD_OUT = re.compile(r"(?<![a-z])(eval(uation)?|hold.?out)(?![a-z])", re.IGNORECASE)


def recognise(tree: Tree) -> None:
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
    """Two splits must share an affix, which bullet_train and test_tube do not."""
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
