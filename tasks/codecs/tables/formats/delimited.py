"""Read CSV and its relatives, in whatever dialect they were saved."""

import codecs
import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tensorprep.errors import UsageError
from tensorprep.storage.backend.scratch import block_bytes
from tensorprep.storage.keys import Positions
from tensorprep.tasks.codecs.tables.formats.dialects import (
    BLANKS,
    ignores_quotes,
    records,
    single_spaced,
    sniff,
    swallowing_quote,
    without_padding,
)
from tensorprep.tasks.codecs.tables.formats.header import ROWS_SAMPLED, Record, find_header
from tensorprep.tasks.codecs.tables.formats.packed import Blocks, stacked
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    MAX_COLUMNS,
    Cells,
    Grid,
    RawTable,
    make_table,
    too_wide,
)
from tensorprep.tasks.codecs.tables.formats.settings import Dialect
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import guess_note, read_blocks
from tensorprep.tasks.core.remarks import Remarks

_QUOTES = {
    "Each line is a row, and quotation marks are ordinary characters.": {"quoted": False},
    "A quoted cell goes on over several lines.": {"quoted": True},
}
_Bytes: TypeAlias = bytes | memoryview
_Make: TypeAlias = Callable[[list[Cells], Positions], RawTable]  # from columns and their lines
SNIFFED = 2**20  # characters
_CHUNK = 2**22  # bytes; each later call on a column takes time for each chunk
_UNIT_SEPARATOR = "\x1f"
EXCEL_HINT = re.compile(r'"?sep=(.)"?[^\w\n]*\n', re.IGNORECASE)


def read_delimited(file: File, source: Dialect) -> RawTable:
    """Return the cells of a delimited file of any size, whose dialect is detected unless set."""
    blocks, guessed = read_blocks(file.path, source.encoding)
    if hint := EXCEL_HINT.match(first := next(blocks)):
        first = first[hint.end() - 1 :]
    text = Blocks(chain([first], blocks))
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = source.delimiter or (
        hint[1] if hint else sniff(text.start(SNIFFED), file.id, source)
    )
    if delimiter == BLANKS and not source.delimiter:
        text = Blocks(map(single_spaced, text))
    elif len(delimiter) > 1:
        text = Blocks(block.replace(delimiter, _UNIT_SEPARATOR) for block in text)
        delimiter = _UNIT_SEPARATOR
    for block, first_line in zip(text, text.first_lines, strict=False):
        _require_narrow(block, first_line, delimiter, file.id)
    quoted, remarks = source.quoted is not False and text.has_quotes, Remarks()
    is_plain = not quoted or has_plain_quotes(text.encoded(), delimiter)
    if not is_plain and source.quoted is None and (line := swallowing_quote(text, delimiter)):
        quoted = not ignores_quotes(text, delimiter)
        place = f"A quotation mark in line {line} of {file.id}"
        if quoted:
            evidence = f"{place} would join several lines, though each has all its cells."
            remarks.doubts.append((evidence, _QUOTES))
        else:
            remarks.notes.append(
                f"{place} is read as an ordinary character, since each line has all its cells. "
                "`quoted: true` would join lines."
            )
    # Padding inside quotation marks belongs to a text. All other padding must then go first.
    named = source.text_columns()
    texts = named if named and quoted and _quotes_padding(text, delimiter) else []
    if quoted and (texts or text.has_padded_quotes) and delimiter != BLANKS:
        text = Blocks(without_padding(text, delimiter, everywhere=bool(texts)))
        is_plain = has_plain_quotes(text.encoded(), delimiter)
    try:
        sample = list(islice(records(text, delimiter, quoted), ROWS_SAMPLED))
        header = find_header(sample, file.id, source)
        make = partial(make_table, file.id, header.titles, drop_blank=True, texts=texts)
        if is_plain or not quoted:
            how = header.records_above_data, delimiter, quoted, header.titles, make
            numbered = zip(text.encoded(), text.first_lines, strict=False)
            table = stacked(t for block, line in numbered for t in read_lines(block, line, *how))
        else:
            found = islice(records(text, delimiter, quoted), header.records_above_data, None)
            table = stacked(_read_patiently(found, header.titles, make))
    except csv.Error as error:
        raise UsageError(
            f"{file.id}, {error}: a quotation mark is not closed, or stands inside a cell without "
            "being doubled. Repair it or, if quotes mean nothing here, set `quoted: false`."
        ) from None
    table.delimiter = delimiter
    table.absorb(remarks)
    table.absorb(header.remarks)
    if guessed:
        table.notes.append(guess_note(file.id, guessed))
    return table


def _require_narrow(text: str, first_line: int, delimiter: str, name: str) -> None:
    """Refuse a line with too many cells. So long a line must cross one of the places tried."""
    end = 0
    for place in range(0, len(text), MAX_COLUMNS):
        if place >= end:
            start, end = text.rfind("\n", 0, place) + 1, text.find("\n", place) + 1 or len(text)
            if text.count(delimiter, start, end) >= MAX_COLUMNS:
                line = text.count("\n", 0, start) + first_line
                raise too_wide(f"{name}, line {line},")


def has_plain_quotes(blocks: Iterable[_Bytes], delimiter: str) -> bool:
    """Return whether each quotation mark bounds a cell on one line, or is doubled inside it."""
    ends = f"\\x{{{ord(delimiter):x}}}\\n"
    cell = f'(?:"(?:[^"\\n]|"")*"|[^"{ends}]*)'
    return all(_matches(map(_lines_with_quotes, blocks), f"^(?:{cell}[{ends}])*{cell}$"))


def _lines_with_quotes(block: _Bytes) -> _Bytes:
    """Return a block up to the last line that has a quotation mark. Often only the header has."""
    text = bytes(block)
    return text[: text.find(b"\n", text.rfind(b'"') + 1) + 1 or None]


def _quotes_padding(text: Blocks, delimiter: str) -> bool:
    """Return whether a quoted cell may start or end with white space."""
    end, space = f"[\\x{{{ord(delimiter):x}}}\\n]", r"[\s\x0b\x1c-\x1f\x{85}\pZ]"
    return any(_matches(text.encoded(), f'(^|{end}) *"{space}|{space}" *({end}|$)'))


def _matches(blocks: Iterable[_Bytes], pattern: str) -> Iterator[bool]:
    for block in blocks:
        buffers = [None, pa.py_buffer(np.array([0, len(block)], np.int64)), pa.py_buffer(block)]
        text = pa.Array.from_buffers(pa.large_string(), 1, buffers)
        yield pc.match_substring_regex(text, pattern)[0].as_py()


def read_lines(
    block: _Bytes,
    first: int,
    lines_above_data: int,
    delimiter: str,
    has_quotes: bool,
    titles: list[str],
    make: _Make,
) -> Iterator[RawTable]:
    """Yield the tables of a block in which each line is a row, and the first has that number."""
    numbers = [str(number) for number in range(len(titles))]
    dialect = {"delimiter": delimiter, "quote_char": has_quotes and '"'}
    above, parsed = max(lines_above_data - first + 1, 0), None
    with suppress(ValueError):  # its rows differ in length
        if bytes(block[:3]) != codecs.BOM_UTF8:  # which Arrow would drop here, and nowhere else
            parsed = pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(block)),
                pyarrow.csv.ReadOptions(skip_rows=above, column_names=numbers, block_size=_CHUNK),
                pyarrow.csv.ParseOptions(**dialect, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
            )
    if parsed is None:
        found = records([str(block, "utf-8")], delimiter, has_quotes, first=first)
        yield from _read_patiently(islice(found, above, None), titles, make)
    else:
        yield make(parsed.columns, np.arange(len(parsed)) + first + above)


def _read_patiently(found: Iterator[Record], titles: list[str], make: _Make) -> Iterator[RawTable]:
    width, enough = len(titles), block_bytes()
    named = max(at + 1 for at, title in enumerate(titles) if title.strip())
    grid, rejected, size = Grid(width), [], 0
    for record in found:
        cells = record.cells
        if len(cells) == width:
            grid.add(record.line, cells)
        elif len(cells) >= named and not "".join(cells[width:]).strip():
            grid.add(record.line, [*cells, *[""] * width][:width])
        elif record.filled:
            reason = f"the header has {width} cells, but this line has {len(cells)}"
            rejected.append((record.line, reason))
        if (size := size + width + sum(map(len, cells))) > enough:
            yield _table_of(grid, rejected, make)
            grid, rejected, size = Grid(width), [], 0
    yield _table_of(grid, rejected, make)


def _table_of(grid: Grid, rejected: list[tuple[int, str]], make: _Make) -> RawTable:
    table = make(grid.columns(), np.array(grid.lines, np.int64))
    table.rejected = [(f"{table.name}, line {line}", reason) for line, reason in rejected]
    return table
