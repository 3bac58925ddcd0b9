"""Find the lines of a table that sum up other lines, and so are no samples."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, some
from tensorprep.storage.keys import Array, Positions
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.columns.numbers import NumberReader
from tensorprep.tasks.sources.table_formats.combined import Combined
from tensorprep.tasks.sources.table_formats.raw_table import Cells, RawTable, as_mask, is_text

_TOTAL = (
    r"(sub-? ?)?tota(l|ls|le|al|les|ux)|sum|summe|suma|somma|(ins)?gesamt(summe|ergebnis)?|razem"
    r"|celkem|toplam|итого|всего|[合总總小][計计]|합계|총계"
)
_MEAN = "average|avg|mean|mittelwert|moyenne|promedio|среднее|平均"
_CAPTION_COLUMNS, _COLUMNS_COMPARED = 3, 32  # the first so many
_LAST_LINES = 3
_FEWEST_SUMMED, _FEWEST_UNCAPTIONED = 2, 10  # rows
_ROUNDING = 0.002  # a spreadsheet shows rounded numbers, and sums the exact ones


def remove_totals(table: RawTable, source: SourceSpec) -> None:
    """Take out the lines whose numbers are the sums or means of others, and say so."""
    if len(table) <= _FEWEST_SUMMED or not len(totals := _totals(table, source)):
        return
    lines = some(str(table.lines[row]) for row in totals.tolist())
    table.notes.append(f"Not used, as a total of other rows: {table.name}, line {lines}.")
    table.remove(np.isin(np.arange(len(table)), totals))


def _totals(table: RawTable, source: SourceSpec) -> Positions:
    columns, last = [*table.columns.values()][:_COLUMNS_COMPARED], len(table) - 1
    tail = max(len(table) - _LAST_LINES, _FEWEST_SUMMED)
    at_end = tail + _saying(f"{_TOTAL}|{_MEAN}", [cells[tail:] for cells in columns])
    averages = _saying(_MEAN, columns) if len(at_end) else at_end
    means = len(averages) > 0 and averages[0] >= tail  # elsewhere the word is a category
    anywhere = _saying(_TOTAL, columns[:_CAPTION_COLUMNS])
    # Total may be a firm's name. So lines inside the table count only if all of them add up.
    for lines in np.union1d(anywhere, at_end), at_end, at_end[-1:]:
        fits, filled = _fitting(table, source, lines, means=means)
        if len(lines) and ((fits > 0) & (2 * fits >= filled)).all():
            return lines
    only = np.array([last])
    if anywhere.tolist() == [last] and len(_saying(_TOTAL, columns[:1], alone=True)):
        return only[_fitting(table, source, only)[1] > 0]  # rows may have been filtered out since
    is_blank = any(cells.null_count == 1 and not cells[last].is_valid for cells in columns)
    if is_blank and last >= _FEWEST_UNCAPTIONED:
        fits, filled = _fitting(table, source, only)
        return np.asarray(only[(fits > 0) & (fits == filled)])
    return only[:0]


def _saying(words: str, columns: list[Cells], *, alone: bool = False) -> Positions:
    """The rows with a cell such as "Total" or, unless the word must be `alone`, "North total"."""
    caption = rf"(grand )?({words}) ?:?" if alone else rf"(.{{0,40}} )?({words})([ :.(].{{0,20}})?"
    found = (pc.match_substring_regex(c, f"(?i)^{caption}$") for c in columns if is_text(c))
    return np.flatnonzero(np.any([*map(as_mask, found)], axis=0))


def _fitting(
    table: RawTable, source: SourceSpec, lines: Positions, *, means: bool = False
) -> tuple[Array, Array]:
    """For each line, how many of its numbers sum up other rows, and how many it has."""
    fits, filled = np.zeros((2, len(lines)), int)
    for values in _amounts(table, source) if len(lines) else ():
        stated, is_sample = values[lines], ~np.isnan(values)
        is_sample[lines] = False
        part, samples = np.searchsorted(lines, np.flatnonzero(is_sample)), values[is_sample]
        filled += ~np.isnan(stated)
        if np.count_nonzero(samples) < _FEWEST_SUMMED:
            continue
        sums, counts = (np.bincount(part, weights, len(lines) + 1) for weights in (samples, None))
        sums = np.where(counts < _FEWEST_SUMMED - (len(lines) > _LAST_LINES), np.nan, sums)
        expected: list[Any] = [sums[:-1], sums[1:]]  # of the rows just above, and just below
        expected += [samples.sum(), samples.mean() if means and np.ptp(samples) else np.nan]
        is_equal = [np.isclose(stated, value, rtol=_ROUNDING, atol=0) for value in expected]
        fits += np.any(is_equal, axis=0) & (stated != 0)
    return fits, filled


def _amounts(table: RawTable, source: SourceSpec) -> Iterator[Array]:
    """Each column of numbers."""
    reader = NumberReader(Combined([table]), source)
    for name, cells in [*table.columns.items()][:_COLUMNS_COMPARED]:
        if is_text(cells) or pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
            with suppress(UsageError):  # it is raised again if the column is used
                numbers = reader.read(name, cells)
                if numbers.found > numbers.strays.sum():
                    yield numbers.values
