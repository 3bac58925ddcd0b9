"""Size the batches of the user's code by the clock, so that a stop or a crash loses little."""

import math
import time
from collections.abc import Iterator

import numpy as np

from tensorprep.storage.keys import Positions

BATCH_SECONDS = 2.0
_SHARED_SECONDS = 0.5
_MOST_GROWTH = 64
_TRIAL_GROWTH = 3
_WORTHWHILE = 1.3  # times as many rows in a second


class Pace:
    """Cuts `count` rows into batches. With a `first` size, they grow up to `most` while quick.

    They go on growing while that pays, since some code takes long however few rows it gets.
    """

    def __init__(self, count: int, most: int, first: int | None) -> None:
        self._count, self._most, self._first, self._end = count, most, first, 0
        self._best: tuple[float, int] | None = None  # the rate and the size of a slow batch
        self._is_settled = False

    def __iter__(self) -> Iterator[Positions]:
        size = min(self._first or self._most, self._most)
        while (start := self._end) < self._count:
            began, self._end = time.monotonic(), min(start + size, self._count)
            yield np.arange(start, self._end)
            if self._first:
                seconds = time.monotonic() - began + 1e-9
                size = min(self._next(self._end - start, seconds, is_first=not start), self._most)

    def go_on_at(self, row: int) -> None:
        """Start the next batch at `row`, since the batch in hand has ended early."""
        self._end = row

    def note(self, rows: int, seconds: float) -> None:
        """Take in how long another process took for a batch. This pace goes by its own clock."""

    def _next(self, rows: int, seconds: float, *, is_first: bool) -> int:
        in_time = max(math.ceil(rows * min(BATCH_SECONDS / seconds, _MOST_GROWTH)), 1)
        # The first batch also loads what the code needs, and rows one by one share no cost.
        if seconds < BATCH_SECONDS or is_first or self._first == 1:
            return in_time
        if not self._is_settled and (
            not self._best or rows / seconds > _WORTHWHILE * self._best[0]
        ):
            self._best = rows / seconds, rows
            return rows * _TRIAL_GROWTH
        self._is_settled = True
        return max(in_time, self._best[1] if self._best else 1)


class SharedPace(Pace):
    """Cuts rows into batches for `processes` at once, which are to end at about the same time."""

    def __init__(self, count: int, most: int, first: int | None, processes: int) -> None:
        super().__init__(count, most, first)
        self._processes, self._size = processes, first or most

    def __iter__(self) -> Iterator[Positions]:
        while (start := self._end) < self._count:
            share = math.ceil((self._count - start) / (2 * self._processes))
            size = min(self._size, share, self._most) if self._first else self._most
            self._end = min(start + size, self._count)
            yield np.arange(start, self._end)

    def note(self, rows: int, seconds: float) -> None:
        self._size = math.ceil(rows * min(_SHARED_SECONDS / (seconds + 1e-9), _MOST_GROWTH))
