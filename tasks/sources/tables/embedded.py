"""Files whose bytes a Parquet file holds."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tensorprep.errors import SourceChangedError, explained
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Positions, as_keys, content_key
from tensorprep.tasks.codecs.images.formats import sniff
from tensorprep.tasks.codecs.images.headers import read_header
from tensorprep.tasks.codecs.images.payloads import payload_key
from tensorprep.tasks.codecs.images.traits import ImageHeader
from tensorprep.tasks.codecs.media.payloads import media_payload
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import open_file, reading
from tensorprep.tasks.core.form import BYTES
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.fields.kinds import KINDS
from tensorprep.tasks.sources.images.examining import image_payload_key
from tensorprep.tasks.sources.images.traits import apply_traits, problem_of
from tensorprep.tasks.sources.media import kind_of_content


class EmbeddedFiles:
    """Reads a row group at a time, since the files may be larger than memory."""

    def __init__(self, files: list[File], column: str) -> None:
        self._groups: list[tuple[str, int, str]] = []
        lengths = []
        for file in files:
            with (
                explained(f"read {file.path}"),
                reading(file.path),
                open_file(file.path) as content,
                pq.ParquetFile(content) as parquet,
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

    def kind(self) -> str | None:
        """Going by the first that there is."""
        contents = (self(np.array([row]))[0] for row in range(self._starts[-1]))
        first = next(filter(None, contents), b"")
        return "image" if sniff(first[:64]) else kind_of_content(first)

    def scan(
        self, rows: Combined, ids: Sequence[str], kind: str, source: TableSpec, index: Index
    ) -> Scan:
        """`source` has this field alone."""
        keys, payloads, traits, size = [], [], [], 0
        lacking = "it holds no image bytes" if kind == "image" else "it holds no bytes"
        payload = media_payload if kind in ("audio", "video") else None
        for row in range(len(rows)):
            (content,) = self(np.array([row]))
            header = read_header(BytesIO(content), rows.place(row)) if kind == "image" else None
            header = header or ImageHeader(0)
            if problem := problem_of(header, source) if content else lacking:
                rows.problems.setdefault(row, problem)
            keys.append(content_key(content))
            if header.pixels:
                payloads.append(image_payload_key(BytesIO(content)) or keys[-1])
            else:
                payloads.append(payload_key(BytesIO(content), payload) or keys[-1])
            traits.append(() if row in rows.problems else header.traits)
            size += len(content)
        scan = Scan(
            BYTES, ids, as_keys(keys), self, payloads=as_keys(payloads), ids_are_positions=True
        )
        if kind == "image":
            apply_traits(scan, traits, source, index)
        else:
            scan.typical_bytes = size // len(ids)
        return adopt(scan, source) if (adopt := KINDS[kind].adopt) else scan

    def _read_group(self, number: int) -> Cells:
        path, group, title = self._groups[number]
        try:
            with open_file(path) as content, pq.ParquetFile(content) as parquet:
                cells = parquet.read_row_group(group, [title])[title]
        except (OSError, ValueError, LookupError) as error:
            raise SourceChangedError(f"{path} can no longer be read: {error}") from error
        if len(cells) != self._starts[number + 1] - self._starts[number]:
            raise SourceChangedError(f"{path} was changed during the run.")
        return pc.struct_field(cells, "bytes") if pa.types.is_struct(cells.type) else cells
