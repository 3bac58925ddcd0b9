"""Rows of one dtype and rank that differ in shape, held without padding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from tensorprep.storage.keys import Positions, groups_of, offsets_of
from tensorprep.storage.tensors import Dense, concatenated, to_tensor

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Ragged:
    """Rows that differ in shape: their values end to end, and the shape of each."""

    values: Tensor  # those of all rows, in one axis
    shapes: Positions  # [rows, rank]

    @classmethod
    def of(cls, rows: Sequence[Dense]) -> Self:
        shapes = np.array([row.shape for row in rows], np.int64)
        return cls(_joined([row.reshape(-1) for row in rows]), shapes)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(_joined([p.values for p in parts]), np.concatenate([p.shapes for p in parts]))

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def sizes(self) -> Positions:
        return np.asarray(self.shapes.prod(1))

    @property
    def offsets(self) -> Positions:
        return offsets_of(self.sizes)

    def rows(self) -> list[Tensor]:
        """Return each row as a view of `values`."""
        flat = self.values.split_with_sizes(self.sizes.tolist()) if len(self) else ()
        if self.shapes.shape[1] == 1:
            return list(flat)
        return [row.view(shape) for row, shape in zip(flat, self.shapes.tolist(), strict=True)]

    def take(self, rows: Positions) -> Ragged:
        offsets = self.offsets
        spans = zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
        values = _joined([self.values[:0], *(self.values[start:end] for start, end in spans)])
        return Ragged(values, self.shapes[rows])

    def stacked(self) -> Tensor:
        """Return the rows as one tensor. They must all have the same shape."""
        return self.values.view(len(self), *self.shapes[0].tolist())

    def by_shape(self) -> Iterator[tuple[Positions, Tensor]]:
        """For each distinct shape, yield the positions of its rows and those rows as one tensor."""
        for rows in groups_of(np.unique(self.shapes, axis=0, return_inverse=True)[1].ravel()):
            yield rows, self.take(rows).stacked()

    def map(self, function: Callable[[Tensor, Positions], Dense]) -> Ragged:
        """Call `function(rows, positions)` for each shape, and join the results in order."""
        done: dict[int, Dense] = {}
        for rows, values in self.by_shape():
            done.update(zip(rows.tolist(), function(values, rows), strict=True))
        return Ragged.of([done[row] for row in range(len(self))]) if done else self


def _joined(parts: Sequence[Dense]) -> Tensor:
    return to_tensor(concatenated(parts))
