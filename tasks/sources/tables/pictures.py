"""A table's images: files that it names, or bytes that a Parquet file holds."""

import os
import threading
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from io import BytesIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tensorprep.errors import SourceChangedError, explained
from tensorprep.storage.index import Index
from tensorprep.storage.keys import KEY_BYTES, Keys, Positions, as_keys, content_key
from tensorprep.tasks.sources.array_formats import reading
from tensorprep.tasks.sources.image_files import count_pixels
from tensorprep.tasks.sources.images import IMAGE_SUFFIXES, FileBytes, oversized, sort_files
from tensorprep.tasks.sources.spec import SourceSpec
from tensorprep.tasks.sources.tables.combined import Combined
from tensorprep.tasks.sources.tables.table import Cells, as_text, column_name, is_text
from tensorprep.tasks.sources.walk import File, text_of

_NO_KEY = bytes(KEY_BYTES)  # of a rejected row


def names_images(cells: Cells) -> bool:
    names = cells.drop_null()[:100].to_pylist() if is_text(cells) else []
    return 2 * sum(os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES for name in names) > len(
        names
    )


def named_images(
    rows: Combined, name: str, files: list[File], source: SourceSpec, index: Index
) -> tuple[list[str], Keys, FileBytes]:
    """Each row's path as its id, its key, and the reader."""
    written = [(path or "").replace("\\", "/") for path in as_text(rows.cells(name)).to_pylist()]
    ids = [text_of(path).removeprefix("./") for path in written]
    folders = [Path(source.root or Path(file.path).parent) for file in files]
    located: dict[int, File] = {}
    listing = cache(_listing)
    for row, path in enumerate(written):
        folder = folders[rows.files[row]]
        if path and (found := _find(os.path.join(folder, path), listing)):
            with explained(f"read {found}"):
                located[row] = File(f"{row}:{found}", found, os.stat(found))
        else:
            reason = f"there is no such file in {folder} (the source's `root:`)"
            rows.problems.setdefault(row, reason if path else "it names no image")
    found_files = sort_files(list(located.values()), source, index)
    keys = {file.id: key for file, key in zip(found_files.images, found_files.keys, strict=True)}
    reasons = dict(found_files.rejected)
    for row, file in located.items():
        if file.id not in keys:
            rows.problems.setdefault(row, reasons.get(file.id, "it is not an image"))
    in_order = [located.get(row) for row in range(len(rows))]
    row_keys = as_keys(keys.get(file.id, _NO_KEY) if file else _NO_KEY for file in in_order)
    return ids, row_keys, FileBytes([file.path if file else "" for file in in_order])


def _find(path: str, listing: Callable[[str], dict[str, str]]) -> str | None:
    if os.path.isfile(path):
        return path
    folder, name = os.path.split(path)
    return listing(folder).get(unicodedata.normalize("NFC", name))


def _listing(folder: str) -> dict[str, str]:
    """A folder's images by composed name, and by the stem that tables often give instead."""
    found: dict[str, list[str]] = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        stem, suffix = os.path.splitext(text_of(name))
        for alias in (stem, stem + suffix) if suffix.lower() in IMAGE_SUFFIXES else ():
            found.setdefault(alias, []).append(os.path.join(folder, name))
    return {
        alias: paths[0]
        for alias, paths in found.items()
        if len(paths) == 1 and os.path.isfile(paths[0])
    }


class EmbeddedImages:
    """Reads a row group at a time, since the files may be larger than memory."""

    def __init__(self, files: list[File], column: str) -> None:
        self._groups: list[tuple[str, int, str]] = []
        lengths = []
        for file in files:
            with (
                explained(f"read {file.path}"),
                reading(file.path),
                pq.ParquetFile(file.path) as parquet,
            ):
                title = next(t for t in parquet.schema_arrow.names if column_name(t) == column)
                for group in range(parquet.num_row_groups):
                    self._groups.append((file.path, group, title))
                    lengths.append(parquet.metadata.row_group(group).num_rows)
        self._starts = np.cumsum([0, *lengths])
        self._group, self._lock = lru_cache(maxsize=2)(self._read_group), threading.Lock()

    def __call__(self, rows: Positions) -> list[bytes]:
        groups = np.searchsorted(self._starts, rows, side="right") - 1
        with self._lock:
            places = zip(groups.tolist(), (rows - self._starts[groups]).tolist(), strict=True)
            return [self._group(group)[row].as_py() or b"" for group, row in places]

    def keys(self, rows: Combined, source: SourceSpec) -> Keys:
        return as_keys(self._keys(rows, source))

    def _keys(self, rows: Combined, source: SourceSpec) -> Iterator[bytes]:
        for row in range(len(rows)):
            (content,) = self(np.array([row]))
            if not content:
                rows.problems.setdefault(row, "it holds no image bytes")
            elif (
                pixels := count_pixels(BytesIO(content), rows.place(row)) or 0
            ) > source.max_pixels:
                rows.problems.setdefault(row, oversized(pixels, source.max_pixels))
            yield content_key(content)

    def _read_group(self, number: int) -> Cells:
        path, group, title = self._groups[number]
        try:
            with pq.ParquetFile(path) as parquet:
                cells = parquet.read_row_group(group, [title])[title]
        except (OSError, ValueError, LookupError) as error:
            raise SourceChangedError(f"{path} can no longer be read: {error}") from error
        if len(cells) != self._starts[number + 1] - self._starts[number]:
            raise SourceChangedError(f"{path} was changed during the run.")
        return pc.struct_field(cells, "bytes") if pa.types.is_struct(cells.type) else cells
