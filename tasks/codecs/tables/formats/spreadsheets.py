"""Read a table from an .xlsx workbook."""

import zipfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from tensorprep.errors import UsageError, counted, missing_extra, suggest
from tensorprep.tasks.codecs.tables.formats.header import ROWS_SAMPLED, Record, find_header
from tensorprep.tasks.codecs.tables.formats.raw_table import Grid, RawTable, make_table
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name
from tensorprep.tasks.codecs.tables.formats.values import text_of_value
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import open_file


def read_spreadsheet(file: File, source: Dialect) -> RawTable:
    try:
        import openpyxl
    except ImportError:
        raise missing_extra(f"Reading {file.id}", "openpyxl", "xlsx") from None
    try:
        with open_file(file.path) as content:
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
    lines, texts = np.array(grid.lines, int), source.text_columns()
    table = make_table(file.id, titles, grid.columns(), lines, drop_blank=True, texts=texts)
    table.absorb(header.remarks)
    if any(cells.null_count for cells in table.columns.values()):
        for at, count in _formulas_without_values(file, next(iter(filled))).items():
            if at < width and (name := column_name(titles[at])) and source.reads(name):
                evidence = (
                    f"The column '{name}' of {file.id} has {counted(count, 'formula')} with no "
                    "saved value. Open the file in a spreadsheet program, and save it."
                )
                table.doubts.append((evidence, {"Leave it out.": {"columns": {name: "ignore"}}}))
    return table


def _formulas_without_values(file: File, title: str) -> Counter[int]:
    """Count by column the formulas that have no value, as when a script has written them."""
    import openpyxl

    def places(is_wanted: Callable[[Any], bool], **options: bool) -> set[tuple[int, int]]:
        with open_file(file.path) as content:
            (
                sheet := openpyxl.load_workbook(content, read_only=True, **options)[title]
            ).reset_dimensions()
            cells = (cell for row in sheet.iter_rows() for cell in row if hasattr(cell, "row"))
            return {(cell.row, cell.column - 1) for cell in cells if is_wanted(cell)}

    if not (formulas := places(lambda cell: cell.data_type == "f")):
        return Counter()
    blanks = places(lambda cell: cell.value is None and cell.data_type == "n", data_only=True)
    return Counter(column for _, column in sorted(formulas & blanks))


def _sheet_records(sheet: Any) -> list[Record]:
    sheet.reset_dimensions()  # some programs state a wrong size
    return [Record(line, [*map(text_of_value, row)]) for line, row in enumerate(sheet.values, 1)]
