"""Find the files that a table names: by their paths, by another machine's paths, or by ids."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from tensorprep.errors import explained, some
from tensorprep.storage.format.table import TRAIN, VAL
from tensorprep.storage.keys import KEY_BYTES, Array, as_keys
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, as_text, is_text
from tensorprep.tasks.core.files.listing import File, suffix_of
from tensorprep.tasks.core.files.opening import is_file, names_in, status_of
from tensorprep.tasks.core.files.walk import is_hidden, text_of, walk
from tensorprep.tasks.core.remarks import DRAWN
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import NO_LABELS, SourceSpec
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.fields.kinds import KINDS, kind_of_suffix
from tensorprep.tasks.sources.layouts import folder_splits, read_layout
from tensorprep.tasks.sources.layouts.stray_splits import doubt_stray_splits
from tensorprep.tasks.sources.layouts.tree import Tree

_NO_KEY = bytes(KEY_BYTES)  # of a rejected row
_CELLS_TRIED = 100
TITLES = {"image": "Images", "mask": "Masks", "audio": "Sounds", "video": "Videos"}

_ABSOLUTE = re.compile(r"/|[a-z]:/|~/|\w+://", re.IGNORECASE)
_PATHS_TRIED = 100
_LEVELS_SEARCHED = 3


def kind_named_in(cells: Cells) -> str | None:
    """That of the files which most cells name, going by their suffixes."""
    names = cells.drop_null()[:_CELLS_TRIED].to_pylist() if is_text(cells) else []
    kinds = Counter(kind_of_suffix(os.path.splitext(name)[1].lower()) for name in names)
    return next(
        (k for k, count in kinds.items() if k and KINDS[k].adopt and 2 * count > len(names)), None
    )


class NamedFiles:
    """`files` are the tables', if they have any, and `beside` those in the source's folder."""

    def __init__(
        self, rows: Combined, files: list[File], beside: Sequence[File], source: TableSpec
    ) -> None:
        self._rows, self._source, self._is_in_memory = rows, source, not files
        folders = [Path(file.path).parent for file in files] or [source.path] * len(rows.tables)
        self.folders = [source.root or folder for folder in folders]
        self._beside = [] if source.root else beside
        self._locator = cache(
            lambda folder, kind: Locator(
                folder, KINDS[kind].suffixes, partial(self._near, folder, kind)
            )
        )

    def are_in(self, cells: Cells, kind: str) -> bool:
        """Whether most of these cells of the first table name a file of their own."""
        if not (self._listed(kind) or self._source.root or kind_named_in(cells) == kind):
            return False
        if cells.type.num_fields:  # lists or objects
            return False
        written = _paths(cells.drop_null()[:_CELLS_TRIED])
        found = self._locator(self.folders[0], kind).locate(written, [None] * len(written))[0]
        return 2 * len({paths[0] for paths in found if paths}) > len(written)

    def scan(
        self, column: str, kind: str, source: TableSpec, splits: Array | None, cache: PartCache
    ) -> Scan:
        """`source` has this field alone. `splits` are the table's own, if it has any."""
        rows, written = self._rows, _paths(self._rows.cells(column))
        located = self._located(written, kind, splits)
        ids = self._ids(written, paths := [located.get(row, "") for row in range(len(rows))])
        with explained(f"read {source.path}"):
            files = {
                ids[row]: File(ids[row], path, status_of(path)) for row, path in located.items()
            }
        found = KINDS[kind].read([*files.values()], source, cache)
        known, reasons = {name: at for at, name in enumerate(found.ids)}, dict(found.rejected)
        for row in (row for row in located if ids[row] not in known):
            rows.problems.setdefault(row, reasons.get(ids[row], "its file has gone"))
        if known:  # a row without a file is rejected, and gets any
            scan = found.take(np.array([known.get(name, 0) for name in ids]))
        else:
            scan = replace(found, keys=as_keys([_NO_KEY] * len(ids)), read=FileBytes(paths))
        scan.ids, scan.rejected = ids, []
        scan.used, scan.is_self_contained = set(map(os.path.normpath, paths)), False
        places = [os.path.relpath(path, self.folders[0]) if path else "" for path in paths]
        if splits is None:
            scan.splits, scan.splits_from = folder_splits(places, self._source)
        if splits is None and scan.splits is None:
            doubt_stray_splits(tree := Tree.of(filter(None, places), self._source))
            scan.warnings += tree.warnings
            scan.doubts += [
                (f"{evidence} Or give the table a column 'split'.", DRAWN)
                for evidence, _ in tree.doubts
            ]
        return scan

    def _listed(self, kind: str) -> list[str]:
        return [file.path for file in self._beside if file.suffix in KINDS[kind].suffixes]

    def _near(self, folder: Path, kind: str) -> list[str]:
        if (listed := self._listed(kind)) or (self._is_in_memory and not self._source.root):
            return listed
        found = files_near(folder, suffixes := KINDS[kind].suffixes)
        if found or not (self._source.root and folder.is_dir()):
            return found
        return [file.path for file in walk(folder).files if file.suffix in suffixes]

    def _located(self, written: list[str], kind: str, splits: Array | None) -> dict[int, str]:
        rows, located, start = self._rows, {}, 0
        for table, folder in zip(rows.tables, self.folders, strict=True):
            own = written[start : start + len(table)]
            # A competition's labels.csv is about train/, and not about test/.
            split = split_in_name(table.name)
            split = TRAIN if split is None and "label" in table.name.lower() else split
            hints = [split] * len(own) if splits is None else splits[start:][: len(own)].tolist()
            found, how = self._locator(folder, kind).locate(own, hints)
            if how and (example := next((paths for paths in found if paths), None)):
                place = os.path.relpath(example[0], folder)
                rows.notes.append(
                    f"The {TITLES[kind].lower()} of {table.name} are found {how}, such as {place}."
                )
            for row, paths in enumerate(found, start):
                if len(paths) == 1:
                    located[row] = paths[0]
                elif paths:
                    choices = some((os.path.relpath(path, folder) for path in paths), 2)
                    reason = f"it may be any of {choices}; set the source's `root:` to one folder"
                    rows.problems.setdefault(row, reason)
                else:
                    reason = f"there is no such file in {folder} (the source's `root:`)"
                    rows.problems.setdefault(row, reason if written[row] else f"it names no {kind}")
            start += len(table)
        return located

    def _ids(self, written: list[str], paths: list[str]) -> list[str]:
        """As written, unless one name means several files: then by where they are."""
        ids = [text_of(path).removeprefix("./") for path in written]
        found = {(name, path) for name, path in zip(ids, paths, strict=True) if path}
        if len(found) == len(dict(found)):
            return ids
        start = os.path.commonpath(self.folders)
        pairs = zip(ids, paths, strict=True)
        return [text_of(os.path.relpath(path, start)) if path else name for name, path in pairs]


def _paths(cells: Cells) -> list[str]:
    return [(path or "").replace("\\", "/") for path in as_text(cells).to_pylist()]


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
