"""Read a table from a file of any format."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from tensorprep.errors import UsageError, explained
from tensorprep.tasks.codecs.tables.formats.arrow import read_parquet, table_of_arrow
from tensorprep.tasks.codecs.tables.formats.delimited import read_delimited
from tensorprep.tasks.codecs.tables.formats.json_tables import read_json
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.codecs.tables.formats.settings import Dialect
from tensorprep.tasks.codecs.tables.formats.spreadsheets import read_spreadsheet
from tensorprep.tasks.core.files.listing import File, uncompressed_name
from tensorprep.tasks.core.files.opening import open_file, reading

_Reader: TypeAlias = Callable[[File, Dialect], RawTable]


def read_table(file: File, source: Dialect) -> RawTable:
    """Return the cells of a file, whose format its first bytes or else its name tell."""
    with explained(f"read {file.path}"):
        return _reader_of(file)(file, source)


def is_delimited(file: File) -> bool:
    """Return whether a file is read as CSV or one of its relatives."""
    with explained(f"read {file.path}"):
        return _reader_of(file) is read_delimited


def _reader_of(file: File) -> _Reader:
    name = uncompressed_name(file.id).lower()
    with open_file(file.path) as content:
        start = content.read(6)
    if start[:4] == b"PAR1" or name.endswith(".parquet"):
        return read_parquet
    if name.endswith((".feather", ".arrow")):
        return partial(_read_arrow, pa.ipc.open_file if start == b"ARROW1" else pa.ipc.open_stream)
    if start[:4] == b"PK\x03\x04" or name.endswith(".xlsx"):
        return read_spreadsheet
    if start[:4] == b"\xd0\xcf\x11\xe0":
        raise UsageError(f"{file.id} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    return read_json if name.endswith((".json", ".jsonl", ".ndjson")) else read_delimited


def _read_arrow(opened: Callable[[Any], Any], file: File, source: Dialect) -> RawTable:
    with reading(file.path), open_file(file.path) as content:
        return table_of_arrow(file.id, opened(content).read_all(), source)
