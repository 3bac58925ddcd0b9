"""Find the row that names the columns, below any titles and blank rows."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tensorprep.errors import UsageError
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name
from tensorprep.tasks.core.remarks import Doubt, Remarks

ROWS_SAMPLED = 200
_MAX_TITLE_ROWS = 30
_CELLS_FOR_A_WORD = 10
NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# A number, a date or a file's name.
_VALUE = re.compile(r"[-+]?\d[\d.,/: -]*|.*\.(jpe?g|png|tiff?|bmp|webp)", re.IGNORECASE)
_NO_VALUE = ("na", "n/a", "nan", "null", "none")
_READINGS = {
    "It names the columns.": {"header": True},
    "It is a row; the columns are then called 1, 2, ...": {"header": False},
}


class Record(NamedTuple):
    line: int  # where it starts
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Header(NamedTuple):
    titles: list[str]
    records_above_data: int
    remarks: Remarks


def find_header(sample: Sequence[Record], name: str, source: Dialect) -> Header:
    """Return the titles of the columns, given the first records of a file."""
    filled = [at for at, record in enumerate(sample) if record.filled]
    if not filled:
        raise UsageError(f"{name} is empty. Give it a header and some rows.")
    if source.header is False:
        return _numbered(sample, filled[0], Remarks())
    remarks = Remarks()
    if source.header is None or source.header is True:
        at = _likeliest(sample, filled, source)
        if source.header is None and not _names_the_settings(sample[at], source):
            columns = _columns(sample[at], sample[at + 1 :])
            if at == filled[0] and not _counts_up(sample[at]) and _is_data(columns):
                remarks.notes.append(
                    f"The first line of {name} is like its other rows, so the columns are called "
                    "1, 2, ... `header: true` would take it for their names."
                )
                return _numbered(sample, at, remarks)
            remarks.doubts += _doubts(sample[at], columns, name)
        if source.header is None:
            _require_names(sample[at], name)
    elif (at := next((a for a in filled if sample[a].line == source.header), -1)) < 0:
        raise UsageError(f"Line {source.header} of {name} cannot be its header. Check `header:`.")
    if at > filled[0]:
        remarks.notes.append(
            f"The header of {name} is line {sample[at].line}; the lines above it are not used."
        )
    titles = sample[at].cells
    if _have_row_names(sample[at + 1 : at + 20], len(titles)):
        titles = ["", *titles]
    return Header(titles, at + 1, remarks)


def _have_row_names(rows: Sequence[Record], width: int) -> bool:
    """Return whether the rows start with distinct names, which R writes without a title."""
    if not rows or not all(len(row.cells) == width + 1 and row.cells[-1] for row in rows):
        return False
    names = {row.cells[0] for row in rows}
    return len(names) == len(rows) and not any("." in n and NUMBER.fullmatch(n) for n in names)


def _numbered(sample: Sequence[Record], at: int, remarks: Remarks) -> Header:
    return Header([str(n + 1) for n in range(len(sample[at].cells))], at, remarks)


def _names_the_settings(record: Record, source: Dialect) -> bool:
    """Return whether a line has all titles that the settings name, numbers apart."""
    named = {column_name(name) for name in source.named_columns() if not name.isdigit()}
    return bool(named) and named <= {*map(column_name, record.cells)}


def _columns(first: Record, below: Sequence[Record]) -> list[tuple[str, list[str]]]:
    """Return each cell of a line, with the filled cells under it."""
    rows = [record.cells for record in below if len(record.cells) == len(first.cells)]
    # Files that were joined end to end repeat their header.
    rows = [row for row in rows if _folded(row) != _folded(first.cells)]
    return [
        (top.strip(), [cell.strip() for cell in cells if cell.strip()])
        for top, *cells in zip(first.cells, *rows, strict=True)
    ]


def _is_data(columns: list[tuple[str, list[str]]]) -> bool:
    """Return whether the top cells are like those below. A word above numbers is a title."""
    votes = 0
    for top, cells in columns:
        numbers = [float(cell) for cell in cells if _PLAIN.fullmatch(cell)]
        if not top or not cells:
            continue
        if top in cells:
            votes += 2 if NUMBER.fullmatch(top) or len(columns) < 3 else 1
        elif 2 * len(numbers) <= len(cells):
            votes -= 2 * len(set(cells)) <= len(cells)  # one of a few words would come again
        elif not NUMBER.fullmatch(top):
            return False
        elif "." in top and _PLAIN.fullmatch(top):
            least, most = min(numbers), max(numbers)
            votes += 2 * least - most <= float(top) <= 2 * most - least
    return votes > 1


def _doubts(header: Record, columns: list[tuple[str, list[str]]], name: str) -> list[Doubt]:
    """Return the doubt about a header that holds a value, unless it plainly has a title."""
    odd = [top for top, _ in columns if _VALUE.fullmatch(top)]
    if not odd or _counts_up(header) or any(_is_title(*column) for column in columns):
        return []
    return [
        (f"Line {header.line} of {name} may be its header, but has {odd[0][:40]!r}.", _READINGS)
    ]


def _is_title(top: str, cells: list[str]) -> bool:
    is_word = any(map(str.isalpha, top)) and top.lower() not in _NO_VALUE and top not in cells
    are_values = 2 * sum(bool(_VALUE.fullmatch(cell)) for cell in cells) > len(cells)
    are_few_words = len(cells) >= _CELLS_FOR_A_WORD * max(len(set(cells)), 2)  # it would come again
    return is_word and not _VALUE.fullmatch(top) and (are_values or are_few_words)


def _likeliest(sample: Sequence[Record], filled: list[int], source: Dialect) -> int:
    usual = Counter(sample[at].filled for at in filled).most_common(1)[0][0]
    candidates = filled[:_MAX_TITLE_ROWS]
    # A title leaves more cells empty than a header does, which may leave one for row numbers.
    full = [at for at in candidates if sample[at].filled >= max(usual - 1, min(usual, 2))]
    naming = [at for at in candidates if _names_the_settings(sample[at], source)]
    fullest = max(
        full[:3], key=lambda at: _is_all_names(sample[at]) * sample[at].filled, default=None
    )
    if naming and (sample[naming[0]].filled > 1 or usual == 1):
        return naming[0]
    if (
        full
        and sample[full[0]].filled < usual
        and fullest is not None
        and sample[full[0]].cells[0].strip()
    ):
        return fullest if any(map(_numbers, sample[fullest + 1 :])) else full[0]
    return (full or filled)[0]


def _is_all_names(record: Record) -> bool:
    return not _numbers(record)


def _numbers(record: Record) -> list[str]:
    return [cell.strip() for cell in record.cells if NUMBER.fullmatch(cell.strip())]


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _counts_up(record: Record) -> bool:
    """Return whether a line counts 0, 1, 2, as the header of a frame without names does."""
    numbers = _numbers(record)
    return len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]


def _require_names(record: Record, name: str) -> None:
    if 2 * len(_numbers(record)) >= record.filled and not _counts_up(record):
        raise UsageError(
            f"Line {record.line} of {name} holds numbers, not column names. If the file has no "
            "header, set the source's `header: false` (columns are then 1, 2, ...); otherwise "
            "set `header:` to the header's line number."
        )
