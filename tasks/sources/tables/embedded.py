"""Files whose bytes a Parquet file holds. They may be larger than memory, so go by row group."""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from io import BytesIO
from typing import Any

import numpy as np

from tensorprep.errors import SourceChangedError
from tensorprep.storage.keys import Positions, as_keys, content_key, offsets_of
from tensorprep.tasks.codecs.images.formats import sniff
from tensorprep.tasks.codecs.images.headers import read_header
from tensorprep.tasks.codecs.images.payloads import payload_key
from tensorprep.tasks.codecs.images.traits import ImageHeader
from tensorprep.tasks.codecs.media.payloads import media_payload
from tensorprep.tasks.codecs.tables.formats.arrow import embedded_files, open_parquet
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells
from tensorprep.tasks.core.form import BYTES
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.part_rows import PartRows
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.fields.kinds import KINDS
from tensorprep.tasks.sources.image_traits import apply_traits, problem_of
from tensorprep.tasks.sources.images import image_payload_key
from tensorprep.tasks.sources.media import kind_of_content


def embedded_kind(path: str, column: str) -> str | None:
    """Return the kind of the first file in a column, or None if it has none."""
    if first := next((content for content, _ in contents_of(path, column) if content), None):
        return kind_of_file(first)
    return None


def kind_of_file(content: bytes) -> str:
    return "image" if sniff(content[:64]) else kind_of_content(content) or "bytes"


def contents_of(path: str, column: str) -> Iterator[tuple[bytes, bool]]:
    """Yield the content of each row's file, and whether the row has more files than that."""
    with open_parquet(path) as parquet:
        for group in range(parquet.num_row_groups):
            cells, has_several = embedded_files(parquet, column, group)
            yield from zip((c.as_py() or b"" for c in cells), has_several.tolist(), strict=True)


def scan_embedded(
    rows: Combined, column: str, kind: str, ids: Sequence[str], source: TableSpec, cache: PartCache
) -> Scan:
    """Return a row for each file in a column. `source` has this field alone."""
    found = cache.read(partial(_examine, column, kind, source.max_pixels), rows.parts)
    facts = [fact for of_part in found for fact in of_part]
    if len(facts) != len(rows):
        raise SourceChangedError(f"{source.place} was changed while it was being read.")
    keys, payloads, sizes, have_several, traits = zip(*facts, strict=True)
    rows.reject(np.array(have_several), several_files(column))
    rows.reject(np.array(sizes) == 0, f"it holds no {'image ' * (kind == 'image')}bytes")
    parts = [(partial(_RowGroups, column), file.path) for file in rows.parts]
    read = PartRows.of_all(parts, rows.by_table(as_keys(keys)))
    scan = Scan(BYTES, ids, read.keys, read, payloads=as_keys(payloads), ids_are_positions=True)
    if kind == "image":
        headers = [ImageHeader(*header) for header in traits]
        for row, header in enumerate(headers):
            if problem := problem_of(header, source):
                rows.problems.setdefault(row, problem)
        sound = [() if row in rows.problems else each.traits for row, each in enumerate(headers)]
        apply_traits(scan, sound, source, cache.index)
    else:
        scan.typical_bytes = sum(sizes) // len(ids)
    return KINDS[kind].adopt(scan, source, traits)


def several_files(column: str) -> str:
    """Return the reason for rejecting a row whose cell lists more than one file."""
    return f"its '{column}' lists several files; the name `{column}.0` means the first"


def _examine(column: str, kind: str, max_pixels: int, path: str) -> list[tuple[Any, ...]]:
    """Return each row's key, its payload's key, its size, whether it has several, and traits."""
    facts = []
    for line, (content, has_several) in enumerate(contents_of(path, column), 1):
        if kind == "image":
            header = read_header(BytesIO(content), f"{path}, line {line}") or ImageHeader(0)
            payload, traits = header.pixels and image_payload_key(BytesIO(content)), tuple(header)
        else:
            essence = media_payload if kind in ("audio", "video") else None
            payload = payload_key(BytesIO(content), essence)
            traits = KINDS[kind].examine(content, max_pixels)
        key = content_key(content)
        facts.append((key, payload or key, len(content), has_several, traits))
    return facts


class _RowGroups:
    """Reads the files in some rows of one Parquet file, and keeps its last two row groups."""

    def __init__(self, column: str, path: str) -> None:
        with open_parquet(path) as parquet:
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            self._starts = offsets_of([group.num_rows for group in groups])
        self._column, self._path = column, path
        self._group, self._lock = lru_cache(maxsize=2)(self._read_group), threading.Lock()

    def __call__(self, rows: Positions) -> list[bytes]:
        groups = np.searchsorted(self._starts, rows, side="right") - 1
        with self._lock:
            places = zip(groups.tolist(), (rows - self._starts[groups]).tolist(), strict=True)
            return [self._group(group)[row].as_py() or b"" for group, row in places]

    def _read_group(self, group: int) -> Cells:
        with open_parquet(self._path) as parquet:
            return embedded_files(parquet, self._column, group)[0]
