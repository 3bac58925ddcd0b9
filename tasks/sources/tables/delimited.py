"""Read CSV and its relatives, in whatever dialect they were saved."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tensorprep.errors import UsageError
from tensorprep.tasks.sources.encodings import guess_warning, read_text
from tensorprep.tasks.sources.spec import SourceSpec
from tensorprep.tasks.sources.tables.header import ROWS_SAMPLED, Header, Record, find_header
from tensorprep.tasks.sources.tables.table import MAX_COLUMNS, Grid, Table, make_table, too_wide
from tensorprep.tasks.sources.walk import File

_DELIMITERS = ("\t", ";", ",", "|")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[^\w\n]*\n', re.IGNORECASE)
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


def read_delimited(file: File, source: SourceSpec) -> Table:
    text, guessed = read_text(file.path, source.encoding)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() - 1 :]
    delimiter = source.delimiter or (hint[1] if hint else _sniff(text, file, source))
    _require_narrow(text, delimiter, file.id)
    if source.quoted and '" ' in text:  # padding after a closing quote
        end = f"(?=[{re.escape(delimiter)}\n]|$)"
        text = re.sub(f'(?<![^{re.escape(delimiter)}\n])( *"(?:[^"]|"")*+") *{end}', r"\1", text)
    try:
        sample = list(islice(_records(text, delimiter, source.quoted), ROWS_SAMPLED))
        header = find_header(sample, file.id, source)
        has_quotes = source.quoted and '"' in text
        table = _read_quickly(text, delimiter, has_quotes, header, file.id)
        table = table or _read_patiently(_records(text, delimiter, source.quoted), header, file.id)
    except csv.Error as error:
        raise UsageError(
            f"{file.id}, {error}: a quotation mark is not closed, or stands inside a cell without "
            "being doubled. Repair it or, if quotes mean nothing here, set `quoted: false`."
        ) from None
    table.delimiter = delimiter
    table.notes += header.notes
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


def _records(text: str, delimiter: str, quoted: bool, *, strict: bool = True) -> Iterator[Record]:
    reader = csv.reader(
        (line[0] for line in _LINE.finditer(text)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(f"line {line}") from None


def _sniff(text: str, file: File, source: SourceSpec) -> str:
    """The delimiter that cuts the most lines into one number of cells."""
    scores = {}
    for delimiter in _DELIMITERS:
        records = _records(text[: 2**20], delimiter, source.quoted, strict=False)
        widths = [len(record.cells) for record in islice(records, ROWS_SAMPLED) if record.filled]
        width, lines = max(
            Counter(w for w in widths if w > 1).items(), key=lambda c: c[::-1], default=(0, 0)
        )
        if 2 * lines >= len(widths) > 0:
            scores[delimiter] = (lines, delimiter == "\t", width)
    best = sorted(scores, key=scores.__getitem__, reverse=True)
    if len(best) > 1 and scores[best[0]] == scores[best[1]]:
        raise UsageError(
            f"The cells of {file.id} may be parted by {best[0]!r} or by {best[1]!r}. "
            "Set the source's `delimiter:`."
        )
    return best[0] if best else "\t" if ".tsv" in file.id.lower() else ","


def _read_quickly(
    text: str, delimiter: str, has_quotes: bool, header: Header, name: str
) -> Table | None:
    """For a file where each line is a row. None if rows differ in length, or quotes are odd."""
    ends = f"\\x{{{ord(delimiter):x}}}\\n"
    cell = f'(?:"(?:[^"\\n]|"")*"|[^"{ends}]*)'
    content = text.encode()
    whole = pa.array([content if has_quotes else b""], pa.large_binary())
    if not pc.match_substring_regex(whole, f"^(?:{cell}[{ends}])*{cell}$")[0].as_py():
        return None
    del whole
    numbers = [str(number) for number in range(len(header.titles))]
    try:
        parsed = pyarrow.csv.read_csv(
            pa.BufferReader(content),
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


def _read_patiently(records: Iterator[Record], header: Header, name: str) -> Table:
    width = len(header.titles)
    named = max(at + 1 for at, title in enumerate(header.titles) if title.strip())
    grid, rejected = Grid(width), []
    for record in islice(records, header.records_above_data, None):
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
