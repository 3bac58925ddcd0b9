"""Find the row that names the columns, below any titles and blank rows."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tensorprep.errors import UsageError
from tensorprep.tasks.sources.spec import SourceSpec
from tensorprep.tasks.sources.tables.table import column_name

ROWS_SAMPLED = 200
_MAX_TITLE_ROWS = 30
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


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


def find_header(sample: Sequence[Record], name: str, source: SourceSpec) -> Header:
    filled = [at for at, record in enumerate(sample) if record.filled]
    if not filled:
        raise UsageError(f"{name} is empty. Give it a header and some rows.")
    if source.header is False:
        return Header([str(n + 1) for n in range(len(sample[filled[0]].cells))], filled[0], [])
    if source.header is None or source.header is True:
        at = _likeliest(sample, filled, source)
        if source.header is None:
            _require_names(sample[at], name)
    elif (at := next((a for a in filled if sample[a].line == source.header), -1)) < 0:
        raise UsageError(f"Line {source.header} of {name} cannot be its header. Check `header:`.")
    note = f"The header of {name} is line {sample[at].line}; the lines above it are not used."
    return Header(sample[at].cells, at + 1, [note] if at > filled[0] else [])


def _likeliest(sample: Sequence[Record], filled: list[int], source: SourceSpec) -> int:
    named = {column_name(name) for name in source.named_columns()}
    usual = Counter(sample[at].filled for at in filled).most_common(1)[0][0]
    candidates = filled[:_MAX_TITLE_ROWS]
    # A title leaves more cells empty than a header does, which may leave one for row numbers.
    full = [at for at in candidates if sample[at].filled >= max(usual - 1, min(usual, 2))]
    naming = [at for at in candidates if named and named <= {*map(column_name, sample[at].cells)}]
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
        return fullest if any(map(_has_numbers, sample[fullest + 1 :])) else full[0]
    return (full or filled)[0]


def _is_all_names(record: Record) -> bool:
    return not _has_numbers(record)


def _has_numbers(record: Record) -> bool:
    return any(_NUMBER.fullmatch(cell.strip()) for cell in record.cells)


def _require_names(record: Record, name: str) -> None:
    numbers = [cell.strip() for cell in record.cells if _NUMBER.fullmatch(cell.strip())]
    counts_up = len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]
    if 2 * len(numbers) >= record.filled and not counts_up:
        raise UsageError(
            f"Line {record.line} of {name} holds numbers, not column names. If the file has no "
            "header, set the source's `header: false` (columns are then 1, 2, ...); otherwise "
            "set `header:` to the header's line number."
        )
