"""Read a table from a file of any format."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensorprep.errors import UsageError, explained
from tensorprep.storage.backend.scratch import block_bytes
from tensorprep.storage.keys import Positions
from tensorprep.tasks.codecs.tables.formats.delimited import read_delimited
from tensorprep.tasks.codecs.tables.formats.json_tables import read_json
from tensorprep.tasks.codecs.tables.formats.packed import stacked
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, RawTable, make_table
from tensorprep.tasks.codecs.tables.formats.settings import Dialect
from tensorprep.tasks.codecs.tables.formats.spreadsheets import read_spreadsheet
from tensorprep.tasks.codecs.tables.formats.values import hub_class_names, table_of_arrow
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import open_file, reading


def read_table(file: File, source: Dialect) -> RawTable:
    name = file.id.lower().removesuffix(".gz")
    with explained(f"read {file.path}"):
        with open_file(file.path) as content:
            start = content.read(6)
        if start[:4] == b"PAR1" or name.endswith(".parquet"):
            return _parquet(file, source.text_columns())
        if name.endswith((".feather", ".arrow")):
            opened = pa.ipc.open_file if start == b"ARROW1" else pa.ipc.open_stream
            with reading(file.path), open_file(file.path) as content:
                return table_of_arrow(file.id, opened(content).read_all(), source.text_columns())
        if start[:4] == b"PK\x03\x04" or name.endswith(".xlsx"):
            return read_spreadsheet(file, source)
    if start[:4] == b"\xd0\xcf\x11\xe0":
        raise UsageError(f"{file.id} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    if name.endswith((".json", ".jsonl", ".ndjson")):
        return read_json(file, source)
    return read_delimited(file, source)


def _parquet(file: File, texts: list[str]) -> RawTable:
    with (
        reading(file.path),
        open_file(file.path) as content,
        pq.ParquetFile(content, buffer_size=2**20, pre_buffer=False) as parquet,
    ):
        schema = parquet.schema_arrow
        embedded = [field.name for field in schema if _holds_files(field.type)]
        titles = [title for title in schema.names if title not in embedded]
        table = stacked(
            make_table(file.id, titles, columns, lines, drop_blank=False, texts=texts)
            for columns, lines in _batches(parquet, titles)
        )
    table.embedded = embedded
    table.class_names = hub_class_names(schema)
    return table


def _batches(parquet: Any, titles: list[str]) -> Iterator[tuple[list[Cells], Positions]]:
    """Each with its rows' numbers."""
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    # Repeated values are stored in a few bits.
    size = sum(max(g.total_byte_size, 8 * g.num_rows * g.num_columns) for g in groups)
    rows, done = parquet.metadata.num_rows, 0
    if size <= block_bytes() or not (titles and rows):
        yield parquet.read(titles).columns, np.arange(rows) + 1
        return
    for batch in parquet.iter_batches(rows * block_bytes() // size + 1, columns=titles):
        yield batch.columns, np.arange(done, done := done + len(batch)) + 1


def _holds_files(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
