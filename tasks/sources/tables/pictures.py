"""The rows of a table that names image files."""

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from tensorprep.errors import explained, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import KEY_BYTES, Array, as_keys
from tensorprep.tasks.sources.archives.opening import (
    status_of,
)
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.base.walk import File, text_of
from tensorprep.tasks.sources.images.reader import IMAGE_SUFFIXES, FileBytes, sort_files
from tensorprep.tasks.sources.layouts import folder_splits
from tensorprep.tasks.sources.pictures.consequences import apply_traits
from tensorprep.tasks.sources.table_formats.combined import Combined
from tensorprep.tasks.sources.table_formats.raw_table import Cells, as_text, is_text
from tensorprep.tasks.sources.tables.locating import Locator, pictures_near

_NO_KEY = bytes(KEY_BYTES)  # of a rejected row
_CELLS_TRIED = 100


def names_images(cells: Cells) -> bool:
    names = cells.drop_null()[:_CELLS_TRIED].to_pylist() if is_text(cells) else []
    suffixes = [os.path.splitext(name)[1].lower() for name in names]
    return 2 * sum(suffix in IMAGE_SUFFIXES for suffix in suffixes) > len(names)


class NamedImages:
    """`files` are the tables', if they have any, and `pictures` those in the source's folder."""

    def __init__(
        self, rows: Combined, files: list[File], pictures: Sequence[File], source: SourceSpec
    ) -> None:
        self._rows, self._source, self._is_in_memory = rows, source, not files
        folders = [Path(file.path).parent for file in files] or [source.path] * len(rows.tables)
        self.folders = [source.root or folder for folder in folders]
        self._listed = [] if source.root else [file.path for file in pictures]
        self._locator = cache(lambda folder: Locator(folder, partial(self._pictures, folder)))

    def are_in(self, cells: Cells) -> bool:
        """Whether most of these cells of the first table name a file of their own."""
        if not (self._listed or self._source.root or names_images(cells)):
            return False
        if cells.type.num_fields:  # lists or objects
            return False
        written = _paths(cells.drop_null()[:_CELLS_TRIED])
        found = self._locator(self.folders[0]).locate(written, [None] * len(written))[0]
        return 2 * len({paths[0] for paths in found if paths}) > len(written)

    def scan(self, name: str, splits: Array | None, index: Index) -> Scan:
        """`splits` are the table's own, if it has any."""
        rows, written = self._rows, _paths(self._rows.cells(name))
        located = self._located(written, splits)
        found = sort_files(list(located.values()), self._source.for_field(name), index)
        ids = (file.id for file in found.images)
        examined = dict(zip(ids, zip(found.keys, found.traits, strict=True), strict=True))
        reasons = dict(found.rejected)
        for row, file in located.items():
            if file.id not in examined:
                rows.problems.setdefault(row, reasons.get(file.id, "it is not an image"))
        in_order = [located.get(row) for row in range(len(rows))]
        known = [examined.get(file.id if file else "", (_NO_KEY, ())) for file in in_order]
        paths = [file.path if file else "" for file in in_order]
        scan = Scan(
            "images", self._ids(written, paths), as_keys(key for key, _ in known), FileBytes(paths)
        )
        scan.named_files, scan.is_self_contained = set(map(os.path.normpath, paths)), False
        apply_traits(scan, [traits for _, traits in known], self._source, index)
        places = [os.path.relpath(path, self.folders[0]) if path else "" for path in paths]
        if splits is None:
            scan.splits, scan.splits_from = folder_splits(places, self._source)
        if (
            splits is None
            and scan.splits is None
            and (held := next(filter(split_in_name, places), None))
        ):
            scan.warnings.append(
                f"Images such as {held} are named like held-out data, but all are split anew. "
                "Give the table a column 'split' with train, val or test."
            )
        return scan

    def _pictures(self, folder: Path) -> list[str]:
        if self._listed or (self._is_in_memory and not self._source.root):
            return self._listed
        return pictures_near(folder)

    def _located(self, written: list[str], splits: Array | None) -> dict[int, File]:
        rows, located, start = self._rows, {}, 0
        for table, folder in zip(rows.tables, self.folders, strict=True):
            own = written[start : start + len(table)]
            # A competition's labels.csv is about train/, and not about test/.
            split = split_in_name(table.name)
            split = TRAIN if split is None and "label" in table.name.lower() else split
            hints = [split] * len(own) if splits is None else splits[start:][: len(own)].tolist()
            found, how = self._locator(folder).locate(own, hints)
            if how and (example := next((paths for paths in found if paths), None)):
                place = os.path.relpath(example[0], folder)
                rows.notes.append(f"The images of {table.name} are found {how}, such as {place}.")
            for row, paths in enumerate(found, start):
                if len(paths) == 1:
                    with explained(f"read {paths[0]}"):
                        located[row] = File(f"{row}:{paths[0]}", paths[0], status_of(paths[0]))
                elif paths:
                    choices = some((os.path.relpath(path, folder) for path in paths), 2)
                    reason = f"it may be any of {choices}; set the source's `root:` to one folder"
                    rows.problems.setdefault(row, reason)
                else:
                    reason = f"there is no such file in {folder} (the source's `root:`)"
                    rows.problems.setdefault(row, reason if written[row] else "it names no image")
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
