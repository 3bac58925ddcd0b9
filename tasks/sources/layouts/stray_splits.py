"""Notice train, val or test in names that have given no split."""

from typing import Any

from tensorprep.errors import counted
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.core.files.listing import stem_of
from tensorprep.tasks.core.remarks import DRAWN
from tensorprep.tasks.sources.base.names import (
    SPLIT_OF_WORD,
    other_words,
    path_pattern,
    split_in_name,
    splits_in_name,
)
from tensorprep.tasks.sources.layouts.tree import FILLER_WORDS, Folder, Tree

_CHANCE = 0.05  # so few names may have such a word by chance, as driving_test.jpg does
_PATTERNS = ("{split}*", "*{split}*", "*{split}*/**")


def doubt_stray_splits(tree: Tree) -> None:
    """Raise a doubt, or warn, if names look like splits that the rows did not get."""
    pinned = set().union(*map(splits_in_name, tree.source.classes or ()))
    in_stems: dict[str, set[int]] = {}
    in_paths: dict[str, set[int]] = {}
    for folder in tree.folders:
        of_folder = splits_in_name("/".join(folder.names))
        if not folder.mentions(SPLIT_OF_WORD):
            in_paths |= dict.fromkeys(
                folder.files if of_folder - pinned else (), of_folder - pinned
            )
            continue
        for name in folder.files:
            # test_tube/test_tube_1.jpg only repeats its class.
            of_class = of_folder | pinned | splits_in_name(tree.labels.get(name, ""))
            if of_stem := splits_in_name(stem_of(name)) - of_class:
                in_stems[name] = of_stem
            if of_path := of_stem | (of_folder - pinned):
                in_paths[name] = of_path
    if tree.splits:
        trained = (name for name in _held_out(in_stems) if tree.splits.get(name) == TRAIN)
        if strays := [*trained]:
            tree.warnings.append(f"{_evidence(strays)}, but the source has them in train.")
    elif in_paths:
        _weigh(tree, in_paths, _held_out(in_stems))


def _weigh(tree: Tree, named: dict[str, set[int]], by_stem: list[str]) -> None:
    """Decide whether the names may mean splits, in a source that has no others."""
    files = [*tree.files()]
    if len(named) == len(files) and len({*map(frozenset, named.values())}) == 1:
        if _held_out(named):
            tree.warnings.append(
                f"{_evidence(files)}. The source has no other split, so they are split anew, "
                "mostly into train. If they are held out, point at a source that has all splits."
            )
        return
    folders = _like_splits(tree)
    strays = [name for folder in folders for name in folder.files]
    if not (strays := strays or by_stem * (len(by_stem) >= _CHANCE * len(files))):
        tree.notes.append(f"{_evidence([*named])}. It is taken for an ordinary word.")
        return
    evidence, readings = f"{_evidence(strays)}, but gives no split.", dict[str, dict[str, Any]]()
    if not tree.source.pattern and (pattern := _fitting_pattern(files, named)):
        readings["The names give the splits."] = {"pattern": pattern}
    else:
        evidence += " Folders train/ and test/, side by side, would."
    if folders and len(strays) < len(files):
        readings["Leave those files out."] = {"ignore": _outermost(folders)}
    tree.doubts.append((evidence, readings | DRAWN))


def _held_out(named: dict[str, set[int]]) -> list[str]:
    return [name for name, splits in named.items() if TRAIN not in splits]


def _evidence(names: list[str]) -> str:
    return f"A split's name is in the path of {counted(len(names), 'file')}, such as {names[0]}"


def _like_splits(tree: Tree) -> list[Folder]:
    """Return the folders in test/, in cats_test/ beside cats/, or in a train/ that has classes.

    test_tube/ is a class, and so are train/ beside bus/, and valid/ beside invalid/.
    """
    names = {name for folder in tree.folders for name in folder.names if not tree.is_pinned(name)}
    if "invalid" in map(str.lower, names):
        names = {name for name in names if name.lower() != "valid"}
    plain = {"", *(_rest(name) for name in names if not splits_in_name(name))}
    marked = {name: split_in_name(name) for name in names if _rest(name) in plain}
    below_train = {
        folder.names[1]
        for folder in tree.folders
        if len(folder.names) > 1 and marked.get(folder.names[0]) == TRAIN
    }
    harmless = (None,) if len(below_train) > 1 else (None, TRAIN)
    return [f for f in tree.folders if any(marked.get(name) not in harmless for name in f.names)]


def _rest(name: str) -> str:
    """Return what a name says besides its split."""
    rest = "".join(word for word in other_words(name) if word not in FILLER_WORDS)
    return "" if rest.isdigit() else rest


def _outermost(folders: list[Folder]) -> list[str]:
    """Return the folders' paths up to the part that names a split, for `ignore:`."""
    paths = (folder.path.split("/") for folder in folders)
    ends = ((p, next(n for n, part in enumerate(p, 1) if splits_in_name(part))) for p in paths)
    return sorted({"/" + "/".join(parts[:end]) for parts, end in ends})


def _fitting_pattern(files: list[str], named: dict[str, set[int]]) -> str | None:
    """Return a `pattern:` that gives every file the split that it is named after, if any does."""
    for pattern in _PATTERNS:
        matches = zip(files, map(path_pattern(pattern).fullmatch, files), strict=True)
        if all(m and {SPLIT_OF_WORD[m["split"].lower()]} == named.get(name) for name, m in matches):
            return pattern
    return None
