"""Read a table from a file of any format."""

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


def read_table(file: File, source: Dialect) -> RawTable:
    """Return the cells of a file, whose format its first bytes or else its name tell."""
    name = uncompressed_name(file.id).lower()
    with explained(f"read {file.path}"):
        with open_file(file.path) as content:
            start = content.read(6)
        if start[:4] == b"PAR1" or name.endswith(".parquet"):
            return read_parquet(file, source)
        if name.endswith((".feather", ".arrow")):
            opened = pa.ipc.open_file if start == b"ARROW1" else pa.ipc.open_stream
            with reading(file.path), open_file(file.path) as content:
                return table_of_arrow(file.id, opened(content).read_all(), source)
        if start[:4] == b"PK\x03\x04" or name.endswith(".xlsx"):
            return read_spreadsheet(file, source)
    if start[:4] == b"\xd0\xcf\x11\xe0":
        raise UsageError(f"{file.id} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    if name.endswith((".json", ".jsonl", ".ndjson")):
        return read_json(file, source)
    return read_delimited(file, source)
