"""Find the windows of some time series: where each starts among the rows in order of time."""

import warnings
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from tensorprep.errors import UsageError, counted
from tensorprep.storage.keys import Array, Positions, offsets_of

_TOLERANCE = 0.25  # of the usual step, which allows for months and for summer time
_MOST_REPEATED = 0.1
_LEAST_USED = 0.5


class NoWindowError(UsageError):
    """The chosen rows hold no whole window."""


@dataclass(frozen=True)
class Series:
    """The rows of a table in order of group and time, and where that order has a gap."""

    order: Positions
    splits: Array  # in that order, like all below
    groups: Positions
    runs: Positions  # a number that rows share if no gap lies between them
    step: float  # the usual seconds between rows

    @classmethod
    def of(cls, times: Array, groups: Positions, splits: Array, max_gap: int | None) -> "Series":
        """Without `max_gap`, any distance that is not about the usual one counts as a gap."""
        order = np.lexsort((times, groups))
        distances, is_one_group = np.diff(times[order]), np.diff(groups[order]) == 0
        is_repeated = is_one_group & (distances == 0)
        _check_repeats(int(is_repeated.sum()), len(order))
        forward = distances[is_one_group & ~is_repeated]
        step = float(np.quantile(forward, 0.5, method="lower")) if len(forward) else 0.0
        off = distances - max_gap if max_gap else abs(distances - step)
        is_near = off <= step * _TOLERANCE
        goes_on = is_one_group & is_near & ~is_repeated
        return cls(order, splits[order], groups[order], offsets_of(~goes_on), step)

    def starts(self, chosen: Positions, window: int, horizon: int, stride: int) -> Positions:
        """Return the place in `order` at which each window starts.

        Its horizon, or else its last row, lies among the `chosen` rows and within one split. None
        of its rows is of a later split.
        """
        length, own = window + horizon, horizon or 1
        is_chosen = np.zeros(len(self.order), bool)
        is_chosen[chosen] = True
        is_chosen = is_chosen[self.order]
        starts = np.arange(max(len(self.order) - length + 1, 0))
        starts = starts[self.runs[starts] == self.runs[starts + length - 1]]
        starts = starts[count_within(is_chosen, starts + length - own, own) == own]
        splits = self.splits[starts + length - 1]
        is_apart = np.zeros(len(starts), bool)
        for split in np.unique(splits).tolist():
            is_apart |= (
                (splits == split)
                & (count_within(self.splits == split, starts + length - own, own) == own)
                & (count_within(self.splits > split, starts, length) == 0)
            )
        starts, splits = starts[is_apart], splits[is_apart]
        self._check_use(starts, length, is_chosen)
        # Strides count from the first window of each run and split, which added rows leave alone.
        is_first = np.r_[True, (np.diff(self.runs[starts]) != 0) | (np.diff(splits) != 0)]
        firsts = starts[is_first][is_first.cumsum() - 1]
        return np.asarray(starts[(starts - firsts) % stride == 0])

    def _check_use(self, starts: Positions, length: int, is_chosen: Array) -> None:
        used, total = (
            int((is_chosen & covered(starts, length, len(is_chosen))).sum()),
            int(is_chosen.sum()),
        )
        groups, sizes = np.unique_counts(self.groups[is_chosen])
        unused = int((~np.isin(groups[sizes >= 2 * length], self.groups[starts])).sum())
        if used >= _LEAST_USED * total:
            if unused:
                warnings.warn(
                    f"{unused:,} of the series are long enough, but give no window. Their rows "
                    "are not as far apart as the others'. Set `max_gap` to use them too.",
                    stacklevel=2,
                )
            return
        longest, step = int(np.bincount(self.runs).max()), timedelta(seconds=min(self.step, 1e12))
        cause = (
            f"A window with its horizon takes {length:,} rows, {step} "
            f"apart, and the longest run without a gap has {longest:,}. Shorten it, or let it span "
            "gaps such as weekends, as with max_gap='4d'."
        )
        if longest >= length and (np.diff(self.splits.astype(int)) != 0).mean() > _MOST_REPEATED:
            cause = "The splits are not in order of time. Split by time."
        elif longest >= length:
            cause += " Its horizon must also fit into the split."
        if not used:
            raise NoWindowError(f"The {counted(total, 'chosen row')} hold no window. {cause}")
        warnings.warn(f"Windows use only {used:,} of the {total:,} rows. {cause}", stacklevel=2)


def covered(starts: Positions, length: int, rows: int) -> Array:
    """Mark which of so many rows lie in the stretch of this length at any start."""
    edges = np.bincount(starts, minlength=rows + 1) - np.bincount(
        starts + length, minlength=rows + 1
    )
    return np.asarray(edges.cumsum()[:-1] > 0)


def count_within(marks: Array, starts: Positions, length: int) -> Positions:
    """Return how many marks are set in the stretch of this length at each start."""
    totals = offsets_of(marks)
    return np.asarray(totals[starts + length] - totals[starts])


def _check_repeats(repeated: int, rows: int) -> None:
    found = f"{repeated:,} of the {rows:,} rows have the time of another row in their series"
    if repeated > _MOST_REPEATED * rows:
        raise UsageError(
            f"{found}. If the source holds several series, name the column that tells them apart "
            "in its `group:`."
        )
    if repeated:
        warnings.warn(f"{found}. Each counts as a gap.", stacklevel=2)
