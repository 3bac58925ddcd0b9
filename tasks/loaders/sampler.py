"""The order of an epoch's rows: a pure function of the seed and the epoch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Sampler

from tensorprep.storage.keys import Positions, scramble


@dataclass(eq=False)
class EpochSampler(Sampler[int]):
    rows: int
    shuffle: bool
    seed: int
    classes: Positions | None = None  # each row's class, to draw all classes equally often
    rank: int = 0
    ranks: int = 1
    pad: bool = False  # repeat a few rows, so that every rank takes as many steps
    epoch: int = 0

    def __len__(self) -> int:
        return len(range(self.rank, self._total, self.ranks))

    def __iter__(self) -> Iterator[int]:
        own: list[int] = self.order().tolist()
        return iter(own)

    def order(self) -> Positions:
        order = np.arange(self.rows) if self.classes is None else self._balanced(self.classes)
        if self.shuffle:
            order = order[self._permutation(self.rows, "order")]
        return np.resize(order, self._total)[self.rank :: self.ranks]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @property
    def _total(self) -> int:
        return math.ceil(self.rows / self.ranks) * self.ranks if self.pad else self.rows

    def _permutation(self, length: int, purpose: str) -> Positions:
        numbers = np.arange(length, dtype=np.uint64)
        return np.argsort(scramble(numbers, purpose, self.seed, self.epoch))

    def _balanced(self, classes: Positions) -> Positions:
        """Classes take turns; a small one repeats its rows only after using them all."""
        shuffled = self._permutation(self.rows, "members")
        by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
        sizes = np.unique_counts(classes).counts
        rounds, turns = np.divmod(np.arange(self.rows), len(sizes))
        turns = self._permutation(len(sizes), "turns")[turns]
        return np.asarray(by_class[(np.cumsum(sizes) - sizes)[turns] + rounds % sizes[turns]])
