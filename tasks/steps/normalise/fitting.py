"""Fit statistics to tensors, or to a table's columns."""

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.storage.tensors import Dense, to_numbers

EMPTY = -1.0  # no word's hash; an empty cell is a category of its own


def as_channels(values: Dense) -> Dense:
    """Reshape sounds like images: a sound has one channel, and a spectrogram one for each band."""
    return values.reshape(len(values), -1, values.shape[-1], 1)


def codes_of(cells: Array) -> Array:
    """Return the codes of some cells of categories, with a code for the empty ones too."""
    return np.where(np.isnan(cells), EMPTY, cells)


class Moments:
    """Running mean and variance of the finite values, per channel or feature, in float64."""

    def __init__(self, *, is_timed: bool = False) -> None:
        self._is_timed = is_timed
        self.count = self.mean = self._squares = np.zeros(())

    @np.errstate(all="ignore")
    def add(self, given: Dense) -> None:
        values = to_numbers(as_channels(given) if self._is_timed else given)
        values = values[:, None] if values.ndim == 1 else values
        # Rows of three or more axes are channels first; others end in their features.
        axis = 1 if values.ndim > 3 else values.ndim - 1
        others = tuple(other for other in range(values.ndim) if other != axis)
        values = values / 255 if values.dtype == np.uint8 else values.real.astype(np.float64)
        values[is_gap := ~np.isfinite(values)] = 0
        count = (~is_gap).sum(others, np.float64, keepdims=True)
        mean = values.sum(others, keepdims=True) / count.clip(min=1)
        values -= mean
        values[is_gap] = 0
        self._include(count, mean, np.square(values, out=values).sum(others, keepdims=True))

    def merge(self, other: "Moments") -> None:
        self._include(other.count, other.mean, other._squares)

    @np.errstate(all="ignore")
    def _include(self, count: Array, mean: Array, squares: Array) -> None:
        if self.count.ndim and self.count.shape != count.shape:
            raise UsageError(
                "A normalise step cannot be fitted on rows that differ in their channels or "
                "features. Give them one number of those, or set `stats: {mean: M, std: S}`."
            )
        share, step = count / (self.count + count).clip(min=1), mean - self.mean
        self._squares = self._squares + squares + step**2 * self.count * share
        self.mean, self.count = self.mean + step * share, self.count + count

    def state(self) -> State:
        std = np.sqrt(self._squares / self.count.clip(min=1))
        # Rounding leaves a constant a tiny spread, which would blow up any other value.
        std = np.where(std > 1e-13 * np.abs(self.mean), std, 1)
        shape = std.shape[1:] if std.ndim > 3 else (-1,)
        return State({"mean": self.mean.reshape(shape), "std": std.reshape(shape)}, {})


class TableFit:
    """Fits a table: the moments of its numbers, which of them have gaps, and its categories."""

    def __init__(self, columns: list[list[str]], words: dict[float, str]) -> None:
        self._names = [name for name, _ in columns]
        self._numbers = [at for at, (_, kind) in enumerate(columns) if kind != "category"]
        self._words = words | {EMPTY: ""}
        self._seen: dict[int, set[float]] = {
            at: set() for at in range(len(columns)) if at not in self._numbers
        }
        self._moments, self._rows = Moments(), 0

    def add(self, given: Dense) -> None:
        self._moments.add((values := to_numbers(given))[:, self._numbers])
        self._rows += len(values)
        for at, seen in self._seen.items():
            seen.update(np.unique(codes_of(values[:, at])).tolist())

    def merge(self, other: "TableFit") -> None:
        self._moments.merge(other._moments)
        self._rows += other._rows
        for at, seen in self._seen.items():
            seen |= other._seen[at]

    def state(self) -> State:
        names, flagged, hot = self._names, self._flagged(), self._one_hot()
        arrays = self._moments.state().arrays | {
            "numbers": np.array(self._numbers, np.int64),
            "flagged": np.array(flagged, np.int64),
            "hot_columns": np.array([at for at, _ in hot], np.int64),
            "hot_codes": np.array([code for _, code in hot], np.float64),
        }
        features = [names[at] for at in self._numbers]
        features += [f"{names[at]} is missing" for at in flagged]
        features += [f"{names[at]}={self._words[code]}" for at, code in hot]
        return State(arrays, {"features": features})

    def _flagged(self) -> list[int]:
        counts = self._moments.count.flatten().tolist()
        return [at for at, count in zip(self._numbers, counts, strict=True) if count < self._rows]

    def _one_hot(self) -> list[tuple[int, float]]:
        ordered = (
            (at, sorted(seen, key=self._words.__getitem__)) for at, seen in self._seen.items()
        )
        return [(at, code) for at, codes in ordered for code in codes]
