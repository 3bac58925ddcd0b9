"""The rows of a table that names files."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from tensorprep.errors import explained, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.storage.keys import KEY_BYTES, Array, as_keys
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, as_text, is_text
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import status_of
from tensorprep.tasks.core.files.walk import text_of, walk
from tensorprep.tasks.core.remarks import DRAWN
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.fields.kinds import KINDS, kind_of_suffix
from tensorprep.tasks.sources.layouts import folder_splits
from tensorprep.tasks.sources.layouts.stray_splits import doubt_stray_splits
from tensorprep.tasks.sources.layouts.tree import Tree
from tensorprep.tasks.sources.tables.locating import Locator, files_near

_NO_KEY = bytes(KEY_BYTES)  # of a rejected row
_CELLS_TRIED = 100
TITLES = {"image": "Images", "mask": "Masks", "audio": "Sounds", "video": "Videos"}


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
