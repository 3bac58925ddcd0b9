"""Find the files that a table names, by paths, by another machine's paths, or by ids."""

import os
import re
from collections.abc import Callable, Sequence, Set
from functools import cache, cached_property, partial
from pathlib import Path

from tensorprep.storage.format.table import TRAIN, VAL
from tensorprep.tasks.core.files.listing import suffix_of
from tensorprep.tasks.core.files.opening import is_file, names_in
from tensorprep.tasks.core.files.walk import is_hidden, text_of
from tensorprep.tasks.sources.base.spec import NO_LABELS, SourceSpec
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.layouts import read_layout

_ABSOLUTE = re.compile(r"/|[a-z]:/|~/|\w+://", re.IGNORECASE)
_PATHS_TRIED = 100
_LEVELS_SEARCHED = 3


class Locator:
    """All paths of a table are read in one way, so that no missing file gets a stand-in."""

    def __init__(self, folder: Path, suffixes: Set[str], near: Callable[[], Sequence[str]]) -> None:
        self._folder, self._near, self._listing = folder, near, cache(partial(_listing, suffixes))

    def locate(
        self, written: Sequence[str], splits: Sequence[int | None]
    ) -> tuple[list[list[str]], str]:
        """The files that each path may mean, and how they were found, unless as written."""
        if any(found := [self._at(path) for path in written]):
            return found, ""
        tried = [path for path in written if path][:_PATHS_TRIED]
        for length in range(max((path.count("/") for path in tried), default=0), 0, -1):
            if any(self._at(_tail(path, length)) for path in tried):
                found = [self._at(_tail(path, length)) for path in written]
                return _unshared(written, found), f"by the ends of their paths, in {self._folder}"
        found = [self._named(path, split) for path, split in zip(written, splits, strict=True)]
        return _unshared(written, found), f"by name, below {self._folder}"

    def _at(self, path: str) -> list[str]:
        if not path:
            return []
        if is_file(path := os.path.join(self._folder, path)):
            return [path]
        folder, name = os.path.split(path)
        return self._listing(folder).get(text_of(name), [])

    def _named(self, path: str, split: int | None) -> list[str]:
        parts = text_of(path).casefold().split("/")
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        end = next((end for end in ends if end in self._by_end), "")
        is_bare = "/" not in end and len(parts) > 1
        if not end or (is_bare and (not _ABSOLUTE.match(path) or parts[-2] in self._parents)):
            return []
        if (own := _split_of(path)) is not None:
            fitting: set[int | None] = {own, None}
        elif split is None or not self._repeats_names:
            return self._choices(self._by_end[end])
        elif split in self._splits:
            fitting = {split}
        else:  # val is often cut from train
            fitting = {TRAIN if split == VAL else None}
        return self._choices({one: self._by_end[end].get(one, []) for one in fitting})

    def _choices(self, by_split: dict[int | None, list[str]]) -> list[str]:
        """Two of each split are enough to show that a name is unclear."""
        return [os.path.join(self._folder, one) for some in by_split.values() for one in some[:2]]

    @cached_property
    def _by_end(self) -> dict[str, dict[int | None, list[str]]]:
        """The files that each end of a path may mean, by the split of their folder."""
        paths = [os.path.relpath(path, self._folder) for path in self._near()]
        remarks = read_layout(paths, SourceSpec(path=self._folder, label=NO_LABELS)).remarks
        found: dict[str, dict[int | None, list[str]]] = {}
        for path in sorted(set(paths).difference(remarks.passed_over.get("masks", ()))):
            *folders, name = text_of(path).casefold().split("/")
            stem, split = os.path.splitext(name)[0], _split_of(path)
            names = {name, stem, stem.lstrip("0") or "0" if stem.isdigit() else stem}
            for start in range(len(folders) + 1):
                for end in ("/".join([*folders[start:], one]) for one in names):
                    found.setdefault(end, {}).setdefault(split, []).append(path)
        return found

    @cached_property
    def _parents(self) -> set[str]:
        return {end.split("/")[-2] for end in self._by_end if "/" in end}

    @cached_property
    def _splits(self) -> set[int | None]:
        return {split for by_split in self._by_end.values() for split in by_split}

    @cached_property
    def _repeats_names(self) -> bool:
        return any(len(by_split) > 1 for by_split in self._by_end.values())


def _unshared(written: Sequence[str], found: list[list[str]]) -> list[list[str]]:
    """A file that several paths end in is none of them for sure."""
    owners: dict[str, set[str]] = {}
    for path, files in zip(written, found, strict=True):
        for file in files:
            owners.setdefault(file, set()).add(path)
    return [[] if len(files) == 1 < len(owners[files[0]]) else files for files in found]


def _split_of(path: str) -> int | None:
    return split_in_name(os.path.dirname(path))


def files_near(folder: Path, suffixes: Set[str]) -> list[str]:
    """A few levels down only, since a table may lie in a home folder."""
    levels = ("/".join("*" * depth) for depth in range(1, _LEVELS_SEARCHED + 1))
    return [
        str(path)
        for level in levels
        for path in sorted(folder.glob(level))
        if suffix_of(path.name) in suffixes
        and not any(map(is_hidden, path.relative_to(folder).parts))
    ]


def _tail(path: str, length: int) -> str:
    return "/".join(path.split("/")[-length:]).lstrip("/")


def _listing(suffixes: Set[str], folder: str) -> dict[str, list[str]]:
    """A folder's files by composed name, and by the stem that tables often give instead."""
    found: dict[str, list[str]] = {}
    for name in sorted(names_in(folder)):
        if suffix_of(name) in suffixes and is_file(path := os.path.join(folder, name)):
            for alias in (text_of(name), os.path.splitext(text_of(name))[0]):
                found.setdefault(alias, []).append(path)
    return found
