"""Read CSV and its relatives, in whatever dialect they were saved."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tensorprep.errors import UsageError
from tensorprep.tasks.sources.base.encodings import guess_warning, read_text
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.walk import File
from tensorprep.tasks.sources.table_formats.dialects import (
    BLANKS,
    records,
    single_spaced,
    sniff,
    swallowing_quote,
)
from tensorprep.tasks.sources.table_formats.header import ROWS_SAMPLED, Header, Record, find_header
from tensorprep.tasks.sources.table_formats.raw_table import (
    MAX_COLUMNS,
    Grid,
    RawTable,
    make_table,
    too_wide,
)

_UNIT_SEPARATOR = "\x1f"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[^\w\n]*\n', re.IGNORECASE)


def read_delimited(file: File, source: SourceSpec) -> RawTable:
    text, guessed = read_text(file.path, source.encoding)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() - 1 :]
    delimiter = source.delimiter or (hint[1] if hint else sniff(text, file.id, source))
    if delimiter == BLANKS and not source.delimiter:
        text = single_spaced(text)
    elif len(delimiter) > 1:
        text, delimiter = text.replace(delimiter, _UNIT_SEPARATOR), _UNIT_SEPARATOR
    _require_narrow(text, delimiter, file.id)
    quoted, warnings = source.quoted is not False and '"' in text, []
    is_plain = not quoted or _has_plain_quotes(text, delimiter)
    if not is_plain and source.quoted is None and (line := swallowing_quote(text, delimiter)):
        quoted = delimiter != "\t"  # most programs that write tabs know nothing of quotes
        reading = (
            "joins several lines into a cell" if quoted else "is read as an ordinary character"
        )
        warnings.append(
            f"A quotation mark in line {line} of {file.id} {reading}, "
            f"{'though' if quoted else 'since'} each line has all its cells. "
            "Set the source's `quoted: false` or `quoted: true`."
        )
    if quoted and '" ' in text and delimiter != BLANKS:  # padding after a closing quote
        end = f"(?=[{re.escape(delimiter)}\n]|$)"
        text = re.sub(f'(?<![^{re.escape(delimiter)}\n])( *"(?:[^"]|"")*+") *{end}', r"\1", text)
        is_plain = _has_plain_quotes(text, delimiter)
    try:
        sample = list(islice(records(text, delimiter, quoted), ROWS_SAMPLED))
        header = find_header(sample, file.id, source)
        is_simple = is_plain or not quoted
        table = _read_quickly(text, delimiter, quoted, header, file.id) if is_simple else None
        table = table or _read_patiently(records(text, delimiter, quoted), header, file.id)
    except csv.Error as error:
        raise UsageError(
            f"{file.id}, {error}: a quotation mark is not closed, or stands inside a cell without "
            "being doubled. Repair it or, if quotes mean nothing here, set `quoted: false`."
        ) from None
    table.delimiter = delimiter
    table.notes += header.notes
    table.warnings += [*header.warnings, *warnings]
    if guessed:
        table.warnings.append(guess_warning(file.id, guessed))
    return table


def _require_narrow(text: str, delimiter: str, name: str) -> None:
    """Only a line that crosses one of these places can be long enough to fail."""
    end = 0
    for place in range(0, len(text), MAX_COLUMNS):
        if place >= end:
            start, end = text.rfind("\n", 0, place) + 1, text.find("\n", place) + 1 or len(text)
            if text.count(delimiter, start, end) >= MAX_COLUMNS:
                line = text.count("\n", 0, start) + 1
                raise too_wide(f"{name}, line {line},")


def _has_plain_quotes(text: str, delimiter: str) -> bool:
    """Whether each one opens or closes a whole cell on one line, or is doubled inside it."""
    ends = f"\\x{{{ord(delimiter):x}}}\\n"
    cell = f'(?:"(?:[^"\\n]|"")*"|[^"{ends}]*)'
    whole = pa.array([text.encode()], pa.large_binary())
    return bool(pc.match_substring_regex(whole, f"^(?:{cell}[{ends}])*{cell}$")[0].as_py())


def _read_quickly(
    text: str, delimiter: str, has_quotes: bool, header: Header, name: str
) -> RawTable | None:
    """For a file where each line is a row. None if rows differ in length."""
    numbers = [str(number) for number in range(len(header.titles))]
    try:
        parsed = pyarrow.csv.read_csv(
            pa.BufferReader(text.encode()),
            pyarrow.csv.ReadOptions(skip_rows=header.records_above_data, column_names=numbers),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=has_quotes and '"', ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
        )
    except ValueError:
        return None
    lines = np.arange(len(parsed)) + header.records_above_data + 1
    return make_table(name, header.titles, parsed.columns, lines, drop_blank=True)


def _read_patiently(found: Iterator[Record], header: Header, name: str) -> RawTable:
    width = len(header.titles)
    named = max(at + 1 for at, title in enumerate(header.titles) if title.strip())
    grid, rejected = Grid(width), []
    for record in islice(found, header.records_above_data, None):
        cells = record.cells
        if len(cells) == width:
            grid.add(record.line, cells)
        elif len(cells) >= named and not "".join(cells[width:]).strip():
            grid.add(record.line, [*cells, *[""] * width][:width])
        elif record.filled:
            reason = f"the header has {width} cells, but this line has {len(cells)}"
            rejected.append((f"{name}, line {record.line}", reason))
    lines = np.array(grid.lines, np.int64)
    table = make_table(name, header.titles, grid.columns(), lines, drop_blank=True)
    table.rejected = rejected
    return table
