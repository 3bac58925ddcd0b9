"""The order of an epoch's rows: a pure function of the seed and the epoch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Sampler

from tensorprep.storage.keys import Positions, scramble
from tensorprep.tasks.loaders.locality import Locality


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
    locality: Locality | None = None
    asked_epoch: int | None = None  # by someone other than its loader

    def __len__(self) -> int:
        return len(range(self.rank, self._total, self.ranks))

    def __iter__(self) -> Iterator[int]:
        own: list[int] = self.order().tolist()
        return iter(own)

    def order(self) -> Positions:
        order = np.arange(self.rows) if self.classes is None else self._balanced(self.classes)
        if self.shuffle and self.locality and (shards := self.locality.shards(self.epoch)):
            return self._by_shard(order, *shards)
        if self.shuffle:
            order = order[self._permutation(self.rows, "order")]
        return np.resize(order, self._total)[self.rank :: self.ranks]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.asked_epoch = epoch

    @property
    def _total(self) -> int:
        return math.ceil(self.rows / self.ranks) * self.ranks if self.pad else self.rows

    def _permutation(self, length: int, purpose: str) -> Positions:
        numbers = np.arange(length, dtype=np.uint64)
        return np.argsort(scramble(numbers, purpose, self.seed, self.epoch))

    def _by_shard(self, draws: Positions, files: Positions, at_once: int) -> Positions:
        """Shuffle the artifacts, and then the rows of a few at a time."""
        if self.ranks > 1:  # a stretch of rows each, whatever layout each rank has seen
            shift = int(self._permutation(self.rows, "stretch")[0])
            start = sum(len(range(rank, self._total, self.ranks)) for rank in range(self.rank))
            draws = np.resize(np.roll(np.sort(draws), shift), self._total)[
                start : start + len(self)
            ]
        draws = draws[self._permutation(len(draws), "order")]
        used, own = np.unique(files[draws], return_inverse=True)
        turns = self._permutation(len(used), "shards") // at_once
        return draws[np.argsort(turns[own], kind="stable")]

    def _balanced(self, classes: Positions) -> Positions:
        """Classes take turns; a small one repeats its rows only after using them all."""
        shuffled = self._permutation(self.rows, "members")
        by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
        sizes = np.unique_counts(classes).counts
        rounds, turns = np.divmod(np.arange(self.rows), len(sizes))
        turns = self._permutation(len(sizes), "turns")[turns]
        return np.asarray(by_class[(np.cumsum(sizes) - sizes)[turns] + rounds % sizes[turns]])
