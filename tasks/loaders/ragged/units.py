"""What a sampler draws in place of rows: whole batches of like rows, or packed sequences.

Every epoch has the same number of them, so that ranks, checkpoints and frameworks can count on it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorprep.storage.keys import Positions, groups_of, offsets_of

Permutation: TypeAlias = Callable[[int, str], Positions]  # of that many, for some purpose


class Unit(NamedTuple):
    """The rows of one bucketed batch, or of one packed sequence."""

    rows: Positions
    spans: Positions | None = None  # the start and the end of each row's share


class Pieces(NamedTuple):
    """The tokens of an epoch, as stretches of rows in the order in which they are packed."""

    rows: Positions
    starts: Positions
    sizes: Positions


class Units(ABC):
    """Divides a dataset's rows into units, anew for each epoch."""

    settings: dict[str, Any]  # that a saved place in an epoch holds for
    turns: Positions | None  # each unit's, if data that outgrows the cache is read in turns
    is_shuffled_already = False  # then they are drawn in order

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def of_epoch(self, permutation: Permutation, epoch: int) -> Callable[[int], Unit]: ...


def rows_of(draw: Any) -> Positions:
    """Return the positions of the rows in a sampler's draw: one row, several, or some units."""
    if isinstance(draw, list) and draw and isinstance(draw[0], Unit):
        return np.concatenate([unit.rows for unit in draw])
    return np.asarray(draw, np.int64).reshape(-1)


class Buckets(Units):
    """Batches of rows of one shape, or else of like sizes. `shapes` has each column's shapes."""

    def __init__(
        self,
        shapes: list[Positions],
        row_turns: Positions | None,
        *,
        one_shape: bool,
        batch_size: int | None,
        budget: int | None,
        drop_last: bool,
    ) -> None:
        self.settings = {"one_shape": one_shape, "size": batch_size, "budget": budget}
        turns = np.zeros(len(shapes[0]), np.int64) if row_turns is None else row_turns
        traits = np.column_stack([turns, sum(column.prod(1) for column in shapes), *shapes])
        self._ranks = np.unique(traits, axis=0, return_inverse=True)[1].ravel()
        order = np.argsort(self._ranks)
        self._sizes: list[list[int]] = []  # of the batches in each run of rows that may share one
        for run in groups_of((self._ranks if one_shape else turns)[order]):
            if budget:
                self._sizes.append(
                    _within(budget, batch_size, [column[order[run]] for column in shapes])
                )
            elif batch_size:
                whole, rest = divmod(len(run), batch_size)
                self._sizes.append([batch_size] * whole + [rest] * bool(rest))
        self._is_even, self._least = not budget, batch_size if drop_last and not budget else 0
        starts, _ = self._bounds(lambda count, _: np.arange(count))
        self._length, self.turns = len(starts), None if row_turns is None else turns[order[starts]]

    def __len__(self) -> int:
        return self._length

    def of_epoch(self, permutation: Permutation, epoch: int) -> Callable[[int], Unit]:
        order = permutation(len(self._ranks), "ties")
        order = order[np.argsort(self._ranks[order], kind="stable")]
        starts, ends = self._bounds(permutation)
        return lambda number: Unit(order[starts[number] : ends[number]])

    def _bounds(self, permutation: Permutation) -> tuple[Positions, Positions]:
        """Return where each batch starts and ends among the sorted rows.

        A short batch may stand anywhere, so that those around it get other rows in each epoch.
        """
        shuffled = (np.array(run)[permutation(len(run), "short")] for run in self._sizes)
        sizes = np.concatenate(list(shuffled) if self._is_even else self._sizes)
        offsets, is_used = offsets_of(sizes), sizes >= (self._least or 0)
        return offsets[:-1][is_used], offsets[1:][is_used]


def _within(budget: int, batch_size: int | None, shapes: list[Positions]) -> list[int]:
    """Return the sizes of batches that stay within the budget, for rows sorted by size.

    A row that exceeds the budget gets a batch to itself.
    """
    sizes, start = [], 0
    while start < len(shapes[0]):
        least = max(sum(int(column[start].prod()) for column in shapes), 1)
        end = start + max(min(budget // least, batch_size or budget), 1)
        padded = sum(np.maximum.accumulate(column[start:end]).prod(1) for column in shapes)
        sizes.append(max(int((padded * np.arange(1, np.size(padded) + 1) <= budget).sum()), 1))
        start += sizes[-1]
    return sizes


class Sequences(Units):
    """All rows end to end, cut into sequences of one length. Only the last is not full."""

    def __init__(self, lengths: Positions, row_turns: Positions | None, length: int) -> None:
        self._lengths, self._row_turns, self._length = lengths, row_turns, length
        self.settings, self.turns = {"pack": length}, None
        self._count = -(-int(lengths.sum()) // length)
        if row_turns is not None:
            ends = np.cumsum(np.bincount(row_turns, lengths))
            self.turns = np.searchsorted(ends, np.arange(len(self)) * length, "right")

    def __len__(self) -> int:
        return self._count

    def of_epoch(self, permutation: Permutation, epoch: int) -> Callable[[int], Unit]:
        rows, starts, sizes = self._pieces(permutation, epoch)
        offsets = offsets_of(sizes)

        def sequence(number: int) -> Unit:
            bounds = np.array([number, number + 1]) * self._length
            first = offsets.searchsorted(bounds[0], "right") - 1
            own = slice(first, min(offsets.searchsorted(bounds[1]), len(rows)))
            spans = (bounds - offsets[own, None]).clip(0, sizes[own, None])
            return Unit(rows[own], starts[own, None] + spans)

        return sequence

    def _pieces(self, permutation: Permutation, epoch: int) -> Pieces:
        order = permutation(len(self._lengths), "rows")
        if self._row_turns is not None:
            order = order[np.argsort(self._row_turns[order], kind="stable")]
        return Pieces(order, np.zeros_like(order), self._lengths[order])
