"""Find the lines of a table that sum up other lines, and so are no samples."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, some
from tensorprep.storage.keys import Array, Positions
from tensorprep.tasks.codecs.tables.formats.amounts import spelled_out
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    RawTable,
    as_mask,
    bytes_of,
    chunks_of,
    distinct,
    is_text,
)
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.sources.columns.spec import TableSpec

_TOTAL = (
    r"(sub-? ?)?tota(l|ls|le|al|les|ux)|sum|summe|suma|somma|(ins)?gesamt(summe|ergebnis)?|razem"
    r"|celkem|toplam|итого|всего|[合总總小][計计]|합계|총계"
)
_MEAN = "average|avg|mean|mittelwert|moyenne|promedio|среднее|平均"
_CAPTION_COLUMNS, _COLUMNS_COMPARED = 3, 32  # the first so many
_LAST_LINES, _SAMPLE = 3, 1000
_FEWEST_SUMMED, _FEWEST_UNCAPTIONED = 2, 10  # rows
_ROUNDING = 0.002  # a spreadsheet shows rounded numbers, and sums the exact ones


def remove_totals(table: RawTable, source: TableSpec) -> None:
    """Take out the lines whose numbers are the sums or means of others, and say so."""
    if len(table) <= _FEWEST_SUMMED or not len(totals := _totals(table, source)):
        return
    lines = some(str(table.lines[row]) for row in totals.tolist())
    table.notes.append(f"Not used, as a total of other rows: {table.name}, line {lines}.")
    table.skip("lines of totals", len(totals))
    table.remove(np.isin(np.arange(len(table)), totals))


def _totals(table: RawTable, source: TableSpec) -> Positions:
    columns, last = [*table.columns.values()][:_COLUMNS_COMPARED], len(table) - 1
    tail = max(len(table) - _LAST_LINES, _FEWEST_SUMMED)
    ends = [cells[tail:] for cells in columns if is_text(cells)]
    at_end, plain = (tail + _saying(_TOTAL, ends, alone=alone) for alone in (False, True))
    means = tail + _saying(_MEAN, ends, alone=True)
    if len(means) and _saying(_MEAN, columns, alone=True)[0] < tail:  # it is a category
        means = means[:0]
    anywhere = _saying(_TOTAL, columns[:_CAPTION_COLUMNS])
    # Total may be a firm's name. So lines inside the table count only if all of them add up.
    for totals in np.union1d(anywhere, at_end), at_end:
        found = _Comparison.of(table, source, lines := np.union1d(totals, means))
        is_named = (len(totals) > 1) | (found.sums > 1)
        is_total = (found.sums > 0) & ((1 + is_named) * found.sums >= found.filled)
        is_greatest = (found.greatest == found.filled) & (found.filled > 0)
        # If rows have been filtered out since, a total is still more than any that are left.
        is_total |= np.isin(lines, plain) & ((found.sums > 0) | is_greatest)
        is_total &= np.isin(lines, totals)
        if is_total.sum() == len(totals):
            is_mean = (found.means == found.filled) & (found.filled > (not len(totals)))
            if len(lines := lines[is_total | (is_mean & np.isin(lines, means))]):
                return np.asarray(lines)
    is_blank = any(cells.null_count == 1 and cells[last:].null_count for cells in columns)
    if is_blank and last >= _FEWEST_UNCAPTIONED:
        found = _Comparison.of(table, source, np.array([last]))
        return last + np.flatnonzero((found.sums > 0) & (found.sums == found.filled))
    return np.empty(0, np.int64)


def _saying(words: str, columns: list[Cells], *, alone: bool = False) -> Positions:
    """Return the rows that say "Total" or, unless the word must be `alone`, "North total"."""
    caption = rf"(grand )?({words}) ?:?" if alone else rf"(.{{0,40}} )?({words})([ :.(].{{0,20}})?"
    found = [_matching(c, f"(?i)^{caption}$") for c in columns if is_text(c) and _has_letters(c)]
    return np.flatnonzero(np.any(found, axis=0))


def _has_letters(cells: Cells) -> bool:
    contents = (bytes_of(chunk)[1].view(np.uint8) for chunk in chunks_of(cells))
    return any(content.max(initial=0) >= ord("A") for content in contents)


def _matching(cells: Cells, pattern: str) -> Array:
    """Return a mask of the cells that match. Each word of a category is tried once."""
    is_category = 2 * len(pc.unique(cells[:_SAMPLE])) < _SAMPLE
    words, positions = distinct(cells) if is_category else (cells, slice(None))
    return as_mask(pc.match_substring_regex(words, pattern))[positions]


class _Comparison(NamedTuple):
    """For each of some lines, how many of its numbers relate to the other rows in each way."""

    filled: Array
    sums: Array  # of all other rows, or of those just above or below
    means: Array
    greatest: Array  # by far, in their column

    @classmethod
    def of(cls, table: RawTable, source: TableSpec, lines: Positions) -> Self:
        counts = np.zeros((4, len(lines)), int)
        for values in _amounts(table, source) if len(lines) else ():
            stated, is_sample = values[lines], ~np.isnan(values)
            is_sample[lines] = False
            counts[0] += ~np.isnan(stated)
            if np.count_nonzero(samples := values[is_sample]) < _FEWEST_SUMMED:
                continue
            part = np.searchsorted(lines, np.flatnonzero(is_sample))
            sums, sizes = (np.bincount(part, each, len(lines) + 1) for each in (samples, None))
            sums = np.where(sizes < _FEWEST_SUMMED - (len(lines) > _LAST_LINES), np.nan, sums)
            is_sum = [
                np.isclose(stated, s, _ROUNDING, 0) for s in (sums[:-1], sums[1:], samples.sum())
            ]
            is_mean = np.isclose(stated, samples.mean(), _ROUNDING, 0.5 * (stated % 1 == 0))
            counts[1:] += [np.any(is_sum, 0) & (stated != 0), is_mean, stated > 2 * samples.max()]
        return cls(*counts)


def _amounts(table: RawTable, source: TableSpec) -> Iterator[Array]:
    """Yield the values of each column of numbers."""
    reader = NumberReader(Combined([table]), source)
    for name, cells in [*table.columns.items()][:_COLUMNS_COMPARED]:
        if is_text(cells) or pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
            with suppress(UsageError):  # it is raised again if the column is used
                numbers = reader.read(name, spelled_out(cells))
                if numbers.found > numbers.strays.sum():
                    yield numbers.values
