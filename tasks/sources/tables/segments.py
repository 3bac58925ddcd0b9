"""The part of a recording that each line of a manifest means."""

import re
from collections.abc import Container, Sequence

import numpy as np

from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import as_text
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.core.remarks import UnclearError

_UNIT = r"([ _]?time)?([ _]\(?(s|secs?|seconds|ms)\)?)?"
_OFFSET, _START, _END, _DURATION = (
    re.compile(f"({words}){_UNIT}")
    for words in ("offset", "start|begin|onset", "end|stop", "duration|dur|length")
)
_MOST = 0.8  # of the rows
_SLACK = 0.05  # seconds; manifests round their times
_MOST_OVER = 0.5


class Segments:
    """Finds the columns of starts and lengths, among those that no other role has `taken`."""

    def __init__(
        self, rows: Combined, paths: Sequence[str], taken: Container[str], reader: NumberReader
    ) -> None:
        self._rows, self._reader = rows, reader
        self._names = [name for name in rows.names if name not in taken]
        start, offset = self._find(_START), self._find(_OFFSET)
        if offset and self._find(_DURATION) and start != "onset":  # else the offset is the end
            start = None
        self.column, end = start or offset, self._find(_END) or (start and offset)
        if not self.column:
            return
        starts = as_text(rows.cells(self.column, everywhere=False)).to_pylist()
        self._are_shared = len({*zip(paths, starts, strict=True)}) > len({*paths})
        # A start often tells where a clip was cut from, as in AudioSet and UrbanSound8K.
        if start and not self._are_shared:
            self.column = None
            return
        self.columns = [self.column, end, self._find(_DURATION)]
        self._starts, ends, durations = map(self._seconds, self.columns)
        self._lengths = np.where(np.isnan(ends), durations, ends - self._starts)

    def require_none(self) -> None:
        """Stop if lines name parts of videos."""
        if self.column and (self._starts > 0).any():
            evidence = f"The column '{self.column}' names parts of videos. Cut the files to those."
            whole = {"columns": {self.column: "ignore"}}
            raise UnclearError((evidence, {"Each line means its whole file.": whole}))

    def spans(self, whole: Array) -> dict[int, dict[str, float | None]]:
        """Return the `start` and `seconds` of each row that is less than its `whole` file."""
        starts, lengths = np.nan_to_num(self._starts), self._lengths
        is_as_long = (whole > 0) & (np.abs(lengths - whole) <= _SLACK)
        is_over = (whole > 0) & (starts + np.nan_to_num(lengths) > whole + _MOST_OVER)
        is_whole = (starts == 0) & (is_as_long | np.isnan(lengths))
        if not self._are_shared:  # the files may have been cut already
            is_whole |= (is_as_long.mean() >= _MOST) | ((starts == 0) & (is_over | (lengths <= 0)))
        is_part = ~is_whole
        is_wrong = is_part & (is_over | ~(self._starts >= 0) | (lengths <= 0))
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
        return numbers.values / (
            1000 if name.endswith(("ms", "ms)")) or numbers.unit == "ms" else 1
        )
