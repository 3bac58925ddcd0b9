"""Parse the usual delimited file a block at a time: UTF-8, with a row on each line.

Each block then means the same wherever it stands. Any other file raises ValueError, and is
left to `read_delimited`.
"""

import codecs
import csv
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.dates import DATE_NAME
from tensorprep.tasks.codecs.tables.formats.delimited import (
    EXCEL_HINT,
    SNIFFED,
    has_plain_quotes,
    read_lines,
)
from tensorprep.tasks.codecs.tables.formats.dialects import BLANKS, records, sniff
from tensorprep.tasks.codecs.tables.formats.header import ROWS_SAMPLED, Header, find_header
from tensorprep.tasks.codecs.tables.formats.packed import stacked
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    MAX_COLUMNS,
    Cells,
    RawTable,
    make_table,
)
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name
from tensorprep.tasks.codecs.tables.numbers import MISSING_WORDS, has_leading_zeros, shows_a_point

LONGEST_LINE = MAX_COLUMNS  # in bytes, so that no line has too many cells
_BYTES_OF_A_CHARACTER = 4
_UNUSUAL = (b"\0", b"\x1a", b"\r")


@dataclass(frozen=True)
class PlainLines:
    """All that the start of a file says about how to parse its blocks."""

    name: str
    delimiter: str
    quoted: bool
    titles: list[str]
    amounts: list[str]  # the columns that start with decimal numbers

    def table(self, content: bytes) -> RawTable:
        """Return the cells of a block, whose first line has the number 1."""
        content = _checked(content)
        if self.quoted and b'"' in content and not has_plain_quotes([content], self.delimiter):
            raise ValueError("a cell may go on over several lines")
        make = partial(make_table, self.name, self.titles, drop_blank=True)
        return stacked(read_lines(content, 1, 0, self.delimiter, self.quoted, self.titles, make))

    def values(self, table: RawTable) -> Array:
        """Return the amounts in a block's table as a matrix, with NaN for a missing one."""
        columns = np.array([_values(table.columns[name]) for name in self.amounts])
        return np.asarray(np.add(columns.T, 0.0, order="C"))  # -0.0 + 0.0 is 0.0


def read_start(file: IO[bytes], name: str, source: Dialect) -> tuple[PlainLines, Header, int]:
    """Return how to parse a file's blocks, its header, and the place at which its rows start."""
    start = file.read(_BYTES_OF_A_CHARACTER * SNIFFED) + file.readline(LONGEST_LINE)
    lacking = ROWS_SAMPLED - start.count(b"\n")
    start += b"".join(file.readline(LONGEST_LINE) for _ in range(lacking))
    text = _checked(start).decode("utf-8-sig")
    delimiter = source.delimiter or sniff(text[:SNIFFED], name, source)
    if EXCEL_HINT.match(text) or text[:1] == "\ufeff" or delimiter == BLANKS or len(delimiter) > 1:
        raise ValueError("its text has to be rewritten first")
    lines, quoted = start.split(b"\n", ROWS_SAMPLED)[:ROWS_SAMPLED], source.quoted is not False
    head = _checked(b"\n".join([*lines, b""])).removeprefix(codecs.BOM_UTF8)
    if max(map(len, lines)) >= LONGEST_LINE or (quoted and not has_plain_quotes([head], delimiter)):
        raise ValueError("a line is too long, or is no row")
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    header = find_header([*islice(records([text], delimiter, quoted), ROWS_SAMPLED)], name, source)
    above, parser = header.records_above_data, partial(PlainLines, name, delimiter, quoted)
    sample = parser(header.titles, []).table(head.split(b"\n", above)[-1])
    amounts = _amounts(sample, source)
    mark = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)  # it is in no first cell
    first_row = sum(len(line) + 1 for line in lines[:above]) or mark
    return parser(header.titles, amounts), header, first_row


def _checked(content: bytes) -> bytes:
    """Return the lines with plain ends, if decoding their file would change nothing else."""
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n")
    if any(byte in content for byte in _UNUSUAL):
        raise ValueError("it has a control character")
    if not content.isascii():
        content.decode()
    return content


def _amounts(sample: RawTable, source: Dialect) -> list[str]:
    """Return the columns without a role that have a fraction, which no id or counter has."""
    found, named = [], {"label", "id", "split", "group", *map(column_name, source.all_columns())}
    for name, cells in sample.columns.items():
        with suppress(ValueError):
            has_fraction = _values(cells) % 1 > 0
            is_taken = name in named or DATE_NAME.fullmatch(name)
            found += [name] * (not is_taken and shows_a_point(cells.filter(has_fraction)))
    return found


def _values(cells: Cells) -> Array:
    if has_leading_zeros(cells):
        raise ValueError("it may be a column of codes")
    with suppress(pa.ArrowInvalid):
        return _finite(cells)
    is_missing = pc.is_in(pc.utf8_lower(cells), pa.array(MISSING_WORDS))
    return _finite(pc.if_else(is_missing, None, cells))


def _finite(cells: Cells) -> Array:
    numbers = cells.cast(pa.float64())
    values = np.asarray(numbers.fill_null(np.nan) if cells.null_count else numbers)
    if np.count_nonzero(np.isfinite(values)) + cells.null_count < len(cells):
        raise pa.ArrowInvalid("a word such as inf is no amount")
    return values
