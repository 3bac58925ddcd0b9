"""Read a table from JSON Lines, Parquet, a spreadsheet, a delimited file or Python values."""

import datetime
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensorprep.errors import UsageError, explained, missing_extra, suggest
from tensorprep.tasks.sources.array_formats import reading
from tensorprep.tasks.sources.encodings import guess_warning, read_text
from tensorprep.tasks.sources.spec import SourceSpec
from tensorprep.tasks.sources.tables.delimited import read_delimited
from tensorprep.tasks.sources.tables.header import ROWS_SAMPLED, Record, find_header
from tensorprep.tasks.sources.tables.table import (
    MAX_COLUMNS,
    Cells,
    Grid,
    Table,
    column_name,
    make_table,
    too_wide,
)
from tensorprep.tasks.sources.walk import File


def read_table(file: File, source: SourceSpec) -> Table:
    name = file.id.lower().removesuffix(".gz")
    with explained(f"read {file.path}"):
        with open(file.path, "rb") as content:
            start = content.read(4)
        if start == b"PAR1" or name.endswith(".parquet"):
            return _parquet(file)
        if start == b"PK\x03\x04" or name.endswith(".xlsx"):
            return _spreadsheet(file, source)
    if start == b"\xd0\xcf\x11\xe0":
        raise UsageError(f"{file.id} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    if name.endswith((".jsonl", ".ndjson")):
        return _json_lines(file, source)
    return read_delimited(file, source)


def table_of_values(name: str, values: Any, lines: Sequence[int] | None = None) -> Table:
    """From a list of dicts, a dict of lists or a data frame."""
    if isinstance(values, list):
        rows = [{column_name(key): value for key, value in row.items()} for row in values]
        titles = dict.fromkeys(key for row in rows for key in row)
        values = {title: [row.get(title) for row in rows] for title in titles}
    columns = [_cells(values[title]) for title in values]
    if len({len(cells) for cells in columns}) > 1:
        raise UsageError(f"The columns of {name} differ in length. Give each a value for each row.")
    numbers = np.arange(len(columns[0]) if columns else 0) + 1 if lines is None else np.array(lines)
    return make_table(name, list(values), columns, numbers, drop_blank=False)


def _cells(values: Iterable[Any]) -> Cells:
    values = list(values)
    with suppress(ValueError, TypeError, OverflowError):
        cells = pa.array(values, from_pandas=True)
        # Arrow would make floats of large ids that stand beside one.
        if not pa.types.is_floating(cells.type) or not any(isinstance(v, bool) for v in values):
            return cells
    if any(isinstance(value, list) for value in values):
        lists = (v if isinstance(v, list) or v is None else [v] for v in values)
        return pa.array([v and [*map(_text, v)] for v in lists], pa.list_(pa.string()))
    return pa.array([_text(value) for value in values], pa.string())


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool | Mapping):
        return json.dumps(value, default=str)
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace("nan", "")
    return "" if value is None else str(value).encode(errors="replace").decode()


def _json_lines(file: File, source: SourceSpec) -> Table:
    text, guessed = read_text(file.path, source.encoding)
    rows, lines, rejected = [], [], []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            row = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            row = line
        if isinstance(row, dict):
            if len(row) > MAX_COLUMNS:
                raise too_wide(f"{file.id}, line {number},")
            rows.append(row)
            lines.append(number)
        elif line.strip():
            rejected.append((f"{file.id}, line {number}", "it is not one JSON object"))
    if not rows:
        raise UsageError(f"{file.id} is not JSON Lines. Put one JSON object on each line.")
    table = table_of_values(file.id, rows, lines)
    table.rejected = rejected
    if guessed:
        table.warnings.append(guess_warning(file.id, guessed))
    return table


def _parquet(file: File) -> Table:
    with reading(file.path), pq.ParquetFile(file.path) as parquet:
        schema, rows = parquet.schema_arrow, parquet.metadata.num_rows
        embedded = [field.name for field in schema if _holds_files(field.type)]
        titles = [title for title in schema.names if title not in embedded]
        columns = parquet.read(titles).columns
    table = make_table(file.id, titles, columns, np.arange(rows) + 1, drop_blank=False)
    table.embedded = embedded
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # the Hub's class names
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        named = {title: f["names"] for title, f in features.items() if "names" in f}
        table.class_names = {column_name(title): [*map(str, n)] for title, n in named.items()}
    return table


def _holds_files(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _spreadsheet(file: File, source: SourceSpec) -> Table:
    try:
        import openpyxl
    except ImportError:
        raise missing_extra(f"Reading {file.id}", "openpyxl", "xlsx") from None
    try:
        with open(file.path, "rb") as content:
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            with closing(book):
                sheets = {
                    sheet.title: _sheet_records(sheet)
                    for sheet in book.worksheets
                    if source.sheet in (None, sheet.title)
                    and (source.sheet or sheet.sheet_state == "visible")
                }
    except (KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{file.id} is not a whole .xlsx file ({error}). Save it again."
        ) from error
    if source.sheet and not sheets:
        raise UsageError(
            f"{file.id} has no sheet '{source.sheet}'. {suggest(source.sheet, book.sheetnames)}"
        )
    filled = {title: rows for title, rows in sheets.items() if any(row.filled for row in rows)}
    if len(filled) > 1:
        raise UsageError(f"{file.id} has several sheets: {', '.join(filled)}. Set `sheet:` to one.")
    records = next(iter(filled.values()), [])
    header = find_header(records[:ROWS_SAMPLED], file.id, source)
    width = max(len(record.cells) for record in records)
    grid = Grid(width)
    for record in records[header.records_above_data :]:
        grid.add(record.line, record.cells + [""] * (width - len(record.cells)))
    titles = header.titles + [""] * (width - len(header.titles))
    table = make_table(file.id, titles, grid.columns(), np.array(grid.lines, int), drop_blank=True)
    table.notes += header.notes
    return table


def _sheet_records(sheet: Any) -> list[Record]:
    sheet.reset_dimensions()  # some programs state a wrong size
    return [Record(line, [*map(_text, row)]) for line, row in enumerate(sheet.values, 1)]
