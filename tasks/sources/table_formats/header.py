"""Find the row that names the columns, below any titles and blank rows."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tensorprep.errors import UsageError
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.table_formats.raw_table import column_name

ROWS_SAMPLED = 200
_MAX_TITLE_ROWS = 30
NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# A number, a date or a file's name.
_VALUE = re.compile(r"[-+]?\d[\d.,/: -]*|.*\.(jpe?g|png|tiff?|bmp|webp)", re.IGNORECASE)
_HEADERLESS = (
    "The first line of {} looks like a row, so the columns are called 1, 2, ... Set the source's "
    "`header: false` to confirm that, or `header: true`."
)


class Record(NamedTuple):
    line: int  # where it starts
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Header(NamedTuple):
    titles: list[str]
    records_above_data: int
    notes: list[str]
    warnings: Sequence[str] = ()


def find_header(sample: Sequence[Record], name: str, source: SourceSpec) -> Header:
    filled = [at for at, record in enumerate(sample) if record.filled]
    if not filled:
        raise UsageError(f"{name} is empty. Give it a header and some rows.")
    if source.header is False:
        return _numbered(sample, filled[0])
    warnings = []
    if source.header is None or source.header is True:
        at = _likeliest(sample, filled, source)
        if source.header is None and not _names_the_settings(sample[at], source):
            if at == filled[0] and _is_data(sample[at], sample[at + 1 :]):
                return _numbered(sample, at)._replace(warnings=[_HEADERLESS.format(name)])
            warnings = _doubts(sample[at], name)
        if source.header is None:
            _require_names(sample[at], name)
    elif (at := next((a for a in filled if sample[a].line == source.header), -1)) < 0:
        raise UsageError(f"Line {source.header} of {name} cannot be its header. Check `header:`.")
    note = f"The header of {name} is line {sample[at].line}; the lines above it are not used."
    titles = sample[at].cells
    if _have_row_names(sample[at + 1 : at + 20], len(titles)):
        titles = ["", *titles]
    return Header(titles, at + 1, [note] if at > filled[0] else [], warnings)


def _have_row_names(rows: Sequence[Record], width: int) -> bool:
    """R writes them with no title. They are distinct, and no measurements."""
    if not rows or not all(len(row.cells) == width + 1 and row.cells[-1] for row in rows):
        return False
    names = {row.cells[0] for row in rows}
    return len(names) == len(rows) and not any("." in n and NUMBER.fullmatch(n) for n in names)


def _numbered(sample: Sequence[Record], at: int) -> Header:
    return Header([str(n + 1) for n in range(len(sample[at].cells))], at, [])


def _names_the_settings(record: Record, source: SourceSpec) -> bool:
    """A number is likelier the place of a column, and may stand in any row."""
    named = {column_name(name) for name in source.named_columns() if not name.isdigit()}
    return bool(named) and named <= {*map(column_name, record.cells)}


def _is_data(first: Record, below: Sequence[Record]) -> bool:
    """Whether its cells are like those under them. A word above numbers settles that it is not."""
    rows = [record.cells for record in below if len(record.cells) == len(first.cells)]
    # Files that were joined end to end repeat their header.
    rows = [row for row in rows if _folded(row) != _folded(first.cells)]
    if _counts_up(first):
        return False
    votes = 0
    for top, *cells in zip(first.cells, *rows, strict=True):
        top, cells = top.strip(), [cell.strip() for cell in cells if cell.strip()]
        numbers = [float(cell) for cell in cells if _PLAIN.fullmatch(cell)]
        if not top or not cells:
            continue
        if top in cells:
            votes += 2 if NUMBER.fullmatch(top) or len(first.cells) < 3 else 1
        elif 2 * len(numbers) <= len(cells):
            votes -= 2 * len(set(cells)) <= len(cells)  # one of a few words would come again
        elif not NUMBER.fullmatch(top):
            return False
        elif "." in top and _PLAIN.fullmatch(top):
            least, most = min(numbers), max(numbers)
            votes += 2 * least - most <= float(top) <= 2 * most - least
    return votes > 1


def _doubts(header: Record, name: str) -> list[str]:
    cells = [cell.strip() for cell in header.cells]
    odd = [cell for cell in cells if _VALUE.fullmatch(cell)]
    if not odd or _counts_up(header):
        return []
    return [
        f"Line {header.line} of {name} is taken for its header, though it has {odd[0][:40]!r}. Set "
        "the source's `header: false` if it is a row, or `header: true`."
    ]


def _likeliest(sample: Sequence[Record], filled: list[int], source: SourceSpec) -> int:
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
    """As the columns of a frame that has no names for them do."""
    numbers = _numbers(record)
    return len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]


def _require_names(record: Record, name: str) -> None:
    if 2 * len(_numbers(record)) >= record.filled and not _counts_up(record):
        raise UsageError(
            f"Line {record.line} of {name} holds numbers, not column names. If the file has no "
            "header, set the source's `header: false` (columns are then 1, 2, ...); otherwise "
            "set `header:` to the header's line number."
        )
