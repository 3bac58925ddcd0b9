"""Find the files that a table names: by their paths, by another machine's paths, or by ids."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from tensorprep.errors import UsageError, some
from tensorprep.storage.format.table import TRAIN, VAL
from tensorprep.storage.keys import KEY_BYTES, Array, as_keys
from tensorprep.tasks.codecs.tables.formats.amounts import spelled_out
from tensorprep.tasks.codecs.tables.formats.arrow import only_item
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, as_text, is_text
from tensorprep.tasks.core.files.listing import File, full_suffix, stem_of
from tensorprep.tasks.core.files.walk import text_of, walk
from tensorprep.tasks.core.remarks import DRAWN
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import split_in_name
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import NO_LABELS, SourceSpec
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.fields.kinds import KINDS, kind_of_suffix
from tensorprep.tasks.sources.layouts import folder_splits, read_layout
from tensorprep.tasks.sources.layouts.stray_splits import doubt_stray_splits
from tensorprep.tasks.sources.layouts.tree import Tree
from tensorprep.tasks.sources.media import read_bytes
from tensorprep.tasks.sources.tables.embedded import several_files
from tensorprep.tasks.sources.tables.surroundings import Surroundings

_NO_KEY = bytes(KEY_BYTES)  # of a rejected row
_CELLS_TRIED = 100
TITLES = {"image": "Images", "mask": "Masks", "audio": "Sounds", "video": "Videos"}
TITLES |= {"volume": "Volumes"}

_ABSOLUTE = re.compile(r"/|[a-z]:/|~/|\w+://", re.IGNORECASE)


def kind_named_in(cells: Cells) -> str | None:
    """Return the kind of the files that most cells name, going by their suffixes."""
    names = cells.drop_null()[:_CELLS_TRIED].to_pylist() if is_text(cells) else []
    kinds = Counter(kind_of_suffix(full_suffix(name)) for name in names)
    return next((k for k, count in kinds.items() if k in TITLES and 2 * count > len(names)), None)


class NamedFiles:
    """The files that the cells of some tables name."""

    def __init__(self, rows: Combined, around: Surroundings, source: TableSpec) -> None:
        self._rows, self._around, self._source = rows, around, source
        folders = [os.path.dirname(file.path) or "." for file in rows.parts]
        self.folders = [
            str(source.root or f) for f in folders or [str(source.path)] * len(rows.tables)
        ]
        self.files: dict[str, list[File | None]] = {}  # each row's, by the columns that were read
        self._locator = cache(
            lambda folder, kind: _Locator(
                folder, KINDS[kind].suffixes, around, partial(self._near, folder, kind)
            )
        )

    def are_in(self, cells: Cells, kind: str) -> bool:
        """Return whether most of these cells of the first table each name another file."""
        if not (self._listed(kind) or self._source.root or kind_named_in(cells) == kind):
            return False
        if cells.type.num_fields:  # lists or objects
            return False
        written = _paths(spelled_out(cells).drop_null()[:_CELLS_TRIED])
        found = self._locator(self.folders[0], kind).locate(written, [None] * len(written))[0]
        return 2 * len({paths[0] for paths in found if paths}) > len(written)

    def scan(
        self, column: str, kind: str, source: TableSpec, splits: Array | None, cache: PartCache
    ) -> Scan:
        """Return a row for each cell's file. `splits` are the table's own, if it has any."""
        rows, (cells, has_several) = self._rows, only_item(self._rows.cells(column))
        if cells.type.num_fields:
            rows.find_plain(
                "image" if source.image else f"fields: {next(iter(source.fields), kind)}", column
            )
        rows.reject(has_several, several_files(column))
        written = _paths(cells)
        located = self._located(written, kind, splits)
        ids = self._ids(written, paths := [located.get(row, "") for row in range(len(rows))])
        files = self.files[column] = [self._file(*pair) for pair in zip(ids, paths, strict=True)]
        found = KINDS[kind].read([*{f.id: f for f in files if f}.values()], source, cache)
        known, reasons = {name: at for at, name in enumerate(found.ids)}, dict(found.rejected)
        for row in (row for row in located if ids[row] not in known):
            rows.problems.setdefault(row, reasons.get(ids[row], "its file has gone"))
        if known:  # a row without a file is rejected, and gets any
            scan = found.take(np.array([known.get(name, 0) for name in ids]))
        else:
            scan = replace(found, keys=as_keys([_NO_KEY] * len(ids)), read=FileBytes(paths))
        scan.ids, scan.rejected = ids, []
        scan.used, scan.is_self_contained = self._around.ids_of(paths), False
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

    def scan_bytes(self, column: str, name: str, cache: PartCache) -> Scan:
        """Return a row for each cell, with the content of the file at just that path."""
        rows, paths = self._rows, _paths(self._rows.cells(column))
        places = zip((self.folders[table] for table in rows.files), paths, strict=True)
        files = [self._around.file(os.path.join(folder, path)) for folder, path in places]
        if not (found := {file: at for at, file in enumerate(dict.fromkeys(filter(None, files)))}):
            raise UsageError(f"No row has a value for the field '{name}'. Check it, and `root:`.")
        rows.reject(np.array([not file for file in files]), f"it has no {name}")
        scan = read_bytes([*found], self._source, cache)
        scan.used = self._around.ids_of(file.path for file in found)
        return scan.take(np.array([found[file] if file else 0 for file in files]))

    def _file(self, name: str, path: str) -> File | None:
        file = self._around.file(path) if path else None
        return file and file._replace(id=name)

    def _listed(self, kind: str) -> Sequence[str]:
        listing, suffixes = self._around.listing, KINDS[kind].suffixes
        return () if self._source.root else listing.with_suffixes(suffixes).paths

    def _near(self, folder: str, kind: str) -> Sequence[str]:
        if (listed := self._listed(kind)) or not (self._rows.parts or self._source.root):
            return listed
        found = self._around.near(folder, suffixes := KINDS[kind].suffixes)
        if found or not (self._source.root and os.path.isdir(folder)):
            return found
        return walk(Path(folder)).with_suffixes(suffixes).paths

    def _located(self, written: list[str], kind: str, splits: Array | None) -> dict[int, str]:
        rows, located, start = self._rows, {}, 0
        for table, folder in zip(rows.tables, self.folders, strict=True):
            names = written[start : start + len(table)]
            # A competition's labels.csv is about train/, and not about test/.
            split = split_in_name(table.name)
            split = TRAIN if split is None and "label" in table.name.lower() else split
            hints = (
                [split] * len(table) if splits is None else splits[start:][: len(table)].tolist()
            )
            found, how = self._locator(folder, kind).locate(names, hints)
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
        """Return the paths as written or, if one means several files, where those are."""
        ids = [text_of(path).removeprefix("./") for path in written]
        found = {(name, path) for name, path in zip(ids, paths, strict=True) if path}
        if len(found) == len(dict(found)):
            return ids
        start = os.path.commonpath(self.folders)
        pairs = zip(ids, paths, strict=True)
        return [text_of(os.path.relpath(path, start)) if path else name for name, path in pairs]


def _paths(cells: Cells) -> list[str]:
    return [(path or "").replace("\\", "/") for path in as_text(cells).to_pylist()]


class _Locator:
    """Reads all paths of a table in one way, so that no missing file gets a stand-in."""

    def __init__(
        self,
        folder: str,
        suffixes: Set[str],
        around: Surroundings,
        near: Callable[[], Sequence[str]],
    ) -> None:
        self._folder, self._suffixes, self._around, self._near = folder, suffixes, around, near
        self._aliases = cache(self._aliases_in)

    def locate(
        self, written: Sequence[str], splits: Sequence[int | None]
    ) -> tuple[list[list[str]], str]:
        """Return the files that each path may mean, and how they were found if not as written."""
        if any(found := [self._at(path) for path in written]):
            return found, ""
        tried = [path for path in written if path][:_CELLS_TRIED]
        for length in range(max((path.count("/") for path in tried), default=0), 0, -1):
            if any(self._at(_tail(path, length)) for path in tried):
                found = [self._at(_tail(path, length)) for path in written]
                return _unshared(written, found), f"by the ends of their paths, in {self._folder}"
        found = [self._named(path, split) for path, split in zip(written, splits, strict=True)]
        return _unshared(written, found), f"by name, below {self._folder}"

    def _at(self, path: str) -> list[str]:
        if not path:
            return []
        if self._around.file(path := os.path.join(self._folder, path)):
            return [path]
        folder, name = os.path.split(path)
        return self._aliases(folder).get(text_of(name), [])

    def _aliases_in(self, folder: str) -> dict[str, list[str]]:
        """Return a folder's files by composed name, and by the stem that tables often give."""
        found: dict[str, list[str]] = {}
        for name in sorted(self._around.names_in(folder)):
            path = os.path.join(folder, name)
            if full_suffix(name) in self._suffixes and self._around.file(path):
                for alias in (text_of(name), stem_of(text_of(name))):
                    found.setdefault(alias, []).append(path)
        return found

    def _named(self, path: str, split: int | None) -> list[str]:
        parts = text_of(path).casefold().split("/")
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        end = next((end for end in ends if end in self._by_end), "")
        is_bare = "/" not in end and len(parts) > 1
        if not end or (is_bare and (not _ABSOLUTE.match(path) or parts[-2] in self._parents)):
            return []
        if (written_split := _split_of(path)) is not None:
            fitting: set[int | None] = {written_split, None}
        elif split is None or not self._repeats_names:
            return self._choices(self._by_end[end])
        elif split in self._splits:
            fitting = {split}
        else:  # val is often cut from train
            fitting = {TRAIN if split == VAL else None}
        return self._choices({one: self._by_end[end].get(one, []) for one in fitting})

    def _choices(self, by_split: dict[int | None, list[str]]) -> list[str]:
        """Return two files of each split, which are enough to show that a name is unclear."""
        return [os.path.join(self._folder, one) for some in by_split.values() for one in some[:2]]

    @cached_property
    def _by_end(self) -> dict[str, dict[int | None, list[str]]]:
        """The files that each end of a path may mean, by the split of their folder."""
        paths = [os.path.relpath(path, self._folder) for path in self._near()]
        remarks = read_layout(paths, SourceSpec(path=Path(self._folder), label=NO_LABELS)).remarks
        found: dict[str, dict[int | None, list[str]]] = {}
        for path in sorted(set(paths).difference(remarks.passed_over.get("masks", ()))):
            *folders, name = text_of(path).casefold().split("/")
            stem, split = stem_of(name), _split_of(path)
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
    """Leave out each file that several paths end in, since it is none of them for sure."""
    owners: dict[str, set[str]] = {}
    for path, files in zip(written, found, strict=True):
        for file in files:
            owners.setdefault(file, set()).add(path)
    return [[] if len(files) == 1 < len(owners[files[0]]) else files for files in found]


def _split_of(path: str) -> int | None:
    return split_in_name(os.path.dirname(path))


def _tail(path: str, length: int) -> str:
    return "/".join(path.split("/")[-length:]).lstrip("/")
