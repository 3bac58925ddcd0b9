"""Which samples a dataset makes of its rows, and the random numbers that draw them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Batch
from tensorprep.storage.column import Column
from tensorprep.storage.keys import Positions, prefixes, scramble, text_keys

Bits = NDArray[np.uint64]


class SeededDraw(list[Any]):
    """A sampler's draw for one batch, with all else that its samples' random numbers depend on."""

    seed: int
    epoch: int
    turns: list[int]  # how often the epoch has drawn each sample before, as oversampling does


class Dice(NamedTuple):
    """Random numbers for the samples of a batch. Each depends on the seed, the epoch and its row.

    Outside a loader they come from torch's global generator, as those of a plain Dataset do.
    """

    names: Callable[[], list[str]]  # of the samples
    draw: Any
    is_fixed: bool = False  # the same in every epoch

    def bits(self, purpose: str) -> Bits:
        """Return 64 random bits for each sample."""
        if not isinstance(draw := self.draw, SeededDraw):
            numbers = torch.randint(2**62, (len(self.names()),)).numpy().astype(np.uint64)
            return scramble(numbers, purpose)
        numbers = prefixes(text_keys(self.names())) + np.array(draw.turns, np.uint64)
        return scramble(numbers, purpose, draw.seed, 0 if self.is_fixed else draw.epoch)


def below(bits: Bits, limits: Positions) -> Positions:
    """Turn random bits into whole numbers from 0 up to, but without, their limits."""
    return np.asarray(bits % limits.astype(np.uint64)).astype(np.int64)


class Drawn:
    """Reads the columns of one batch's samples, which here are whole rows."""

    def __init__(self, rows: Positions, epoch: int) -> None:
        self.rows, self._epoch = rows, epoch

    def inputs(self, column: Column) -> Batch:
        return column._take(self.rows, self._epoch)

    def targets(self, column: Column) -> Any:
        return column._finish(column._take(self.rows, self._epoch).values)

    def labels(self, labels: Tensor) -> Tensor:
        """Return the samples' labels, given those of their rows."""
        return labels


class Samples:
    """Makes one sample of each row. Subclasses draw a part of a row, or join several."""

    is_random = False  # whether each epoch draws others

    def __init__(self, rows: Positions) -> None:
        self.rows = rows  # the row of the table that stands for each sample
        self.settings: dict[str, Any] = {}  # that a saved place in an epoch holds for

    def draw(self, indices: Positions, epoch: int, dice: Dice) -> Drawn:
        return Drawn(self.rows[indices], epoch)

    def names(self, ids: list[str], indices: Positions) -> list[str]:
        """Return a name for each of some samples to seed its draws, given their rows' ids."""
        return ids

    def shape_of(self, column: Column) -> tuple[int, ...] | None:
        """Return the shape that a column's samples are cut to, or None if they are whole rows.

        Samples that are cut come finished, and stacked.
        """
        return None

    def is_chosen_anew(self, column: Column) -> bool:
        """Whether a sample has another of a column's rows in each epoch."""
        return False

    def largest(self, shapes_at: Callable[[Positions], Positions]) -> Positions:
        """Return the largest shape that each sample can have. `shapes_at` looks up rows'."""
        return shapes_at(self.rows)


class OneChild(Samples):
    """Makes one sample of each parent, from one of its children."""

    is_random = True

    def __init__(self, table: str, children: Positions, parents: Positions, own: set[str]) -> None:
        """`parents` has the parent of each of the `children`, and `own` names their columns."""
        if not own:
            raise UsageError(
                f"`one_of` draws a row of '{table}', but the loader reads no column of that table. "
                f"Add '{table}' or a step below it to the columns, or drop `one_of`."
            )
        is_first = np.r_[True, (np.diff(parents) != 0) | (np.diff(children) <= 0)]
        self._children, self._starts, self._own = children, np.flatnonzero(is_first), own
        self._counts = np.diff(self._starts, append=len(children))
        super().__init__(children[self._starts])
        self.settings = {"one_of": table}

    def draw(self, indices: Positions, epoch: int, dice: Dice) -> Drawn:
        numbers = below(dice.bits("one_of"), self._counts[indices])
        return Drawn(self._children[self._starts[indices] + numbers], epoch)

    def is_chosen_anew(self, column: Column) -> bool:
        return column.name in self._own

    def largest(self, shapes_at: Callable[[Positions], Positions]) -> Positions:
        return np.maximum.reduceat(shapes_at(self._children), self._starts)
