"""The part of a recording that each line of a manifest means."""

import re
from collections.abc import Container, Sequence

import numpy as np

from tensorprep.storage.keys import Array
from tensorprep.tasks.sources.columns.numbers import NumberReader
from tensorprep.tasks.sources.doubts import UnclearError
from tensorprep.tasks.sources.table_formats.combined import Combined

_UNIT = r"([ _]?time)?([ _](s|secs?|seconds|ms))?"
_OFFSET, _START, _END, _DURATION = (
    re.compile(f"({words}){_UNIT}") for words in ("offset", "start|begin", "end|stop", "duration")
)
_SLACK = 0.05  # seconds; manifests round their times
_MOST_OVER = 0.5


class Segments:
    """Columns that have another use, such as the label, are `taken`."""

    def __init__(
        self, rows: Combined, paths: Sequence[str], taken: Container[str], reader: NumberReader
    ) -> None:
        self._rows, self._reader = rows, reader
        self._names = [name for name in rows.names if name not in taken]
        self.column = self._find(_OFFSET) or self._find(_START)
        if not self.column:
            return
        self._starts = np.nan_to_num(self._seconds(self.column))
        self.columns = [self.column, self._find(_END), self._find(_DURATION)]
        ends, durations = map(self._seconds, self.columns[1:])
        self._lengths = np.where(np.isnan(durations), ends - self._starts, durations)
        self._are_shared = len({*zip(paths, self._starts.tolist(), strict=True)}) > len({*paths})
        # A start often tells where a clip was cut from, as in AudioSet and UrbanSound8K.
        if not (self._are_shared or _OFFSET.fullmatch(self.column)):
            self.column = None

    def require_none(self) -> None:
        """Stop if lines name parts of videos."""
        if self.column and self._starts.any():
            evidence = f"The column '{self.column}' names parts of videos. Cut the files to those."
            whole = {"columns": {self.column: "ignore"}}
            raise UnclearError((evidence, {"Each line means its whole file.": whole}))

    def spans(self, whole: Array) -> dict[int, dict[str, float | None]]:
        """The `start` and `seconds` of each row that is a part of its file's `whole` seconds."""
        starts, lengths = self._starts, self._lengths
        is_as_long = (whole > 0) & ~(np.abs(lengths - whole) > _SLACK)
        are_cut = not self._are_shared and is_as_long.all() and not np.isnan(lengths).any()
        is_part = ~(is_as_long & (starts == 0)) & (not are_cut)
        is_over = (whole > 0) & (starts + np.nan_to_num(lengths) > whole + _MOST_OVER)
        is_wrong = is_part & (is_over | (starts < 0) | (lengths <= 0))
        self._rows.reject(
            is_wrong,
            f"its '{self.column}' and length, in seconds, name no part of its file; if the column "
            f"means something else, set `columns: {{{self.column}: ignore}}`",
        )
        if len(parts := np.flatnonzero(is_part & ~is_wrong).tolist()):
            self._rows.notes.append(
                f"Each row is the part of its recording that starts at its '{self.column}'."
            )
        seconds = np.where(np.isnan(lengths), np.array(None), lengths.round(6))
        return {row: {"start": float(starts[row]), "seconds": seconds[row]} for row in parts}

    def _find(self, pattern: re.Pattern[str]) -> str | None:
        return next(filter(pattern.fullmatch, self._names), None)

    def _seconds(self, name: str | None) -> Array:
        if name is None:
            return np.full(len(self._rows), np.nan)
        cells = self._rows.cells(name, everywhere=False)
        numbers = self._reader.read(name, cells)
        self._reader.require_no_strays(name, cells, numbers, f"columns: {{{name}: ignore}}")
        return numbers.values / (1000 if name.endswith("ms") or numbers.unit == "ms" else 1)
