"""The order of an epoch's rows: a pure function of the seed and the epoch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, Sampler

from tensorprep.storage.keys import Positions, scramble
from tensorprep.tasks.loaders.callers import is_under_fabric, rank_and_ranks, running_trainer
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.order.locality import Locality
from tensorprep.tasks.loaders.ragged.units import Units


@dataclass(eq=False)
class EpochSampler(Sampler[int]):
    """Gives all rows. Lightning and Accelerate share them out as they do any sampler's."""

    dataset: RowDataset
    shuffle: bool
    seed: int
    classes: Positions | None = None  # each row's class, to draw all classes equally often
    pad: bool = False  # repeat a few rows, so that every rank takes as many steps
    units: Units | None = None  # then it draws these, and all that it says of rows is of them
    epoch: int = 0
    asked_epoch: int | None = None  # by someone other than its loader
    _localities: dict[int, Locality] = field(default_factory=dict, repr=False)  # by number of ranks

    def __len__(self) -> int:
        return len(range(self.rank, self._total, self.ranks))

    def __iter__(self) -> Iterator[Any]:
        return self.drawn(self.order())

    @property
    def rows(self) -> int:
        return len(self.dataset if self.units is None else self.units)

    @property
    def rank(self) -> int:
        return 0

    @property
    def ranks(self) -> int:
        return 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.asked_epoch = epoch

    def order(self) -> Positions:
        """This rank's rows."""
        owners = np.arange(self._total) % self.ranks
        return self._shares(owners, self.ranks, [self.rank])[0]

    def drawn(self, order: Positions) -> Iterator[Any]:
        """As the dataset takes them."""
        numbers: list[int] = order.tolist()
        if self.units is None:
            return iter(numbers)
        permutation = self._permutation if self.shuffle else lambda count, _: np.arange(count)
        return map(self.units.of_epoch(permutation), numbers)

    def order_of_all(self, batch_size: int) -> Positions:
        """The rows of all ranks, for a framework that deals out batches to them in turn."""
        ranks = rank_and_ranks()[1]
        owners = np.arange(self.rows) // batch_size % ranks
        order = np.empty(self.rows, np.int64)
        order[np.argsort(owners, kind="stable")] = np.hstack(
            self._shares(owners, ranks, list(range(ranks)))
        )
        return order

    def window(self, epoch: int, ranks: int) -> tuple[Positions, int] | None:
        """What `Locality` tells, if the order depends on it."""
        if not self.shuffle:
            return None
        if self.units is not None:
            return None if self.units.turns is None else (self.units.turns, 1)
        if ranks not in self._localities:
            self._localities[ranks] = Locality(self.dataset, ranks)
        return self._localities[ranks].window(epoch)

    @property
    def _total(self) -> int:
        return math.ceil(self.rows / self.ranks) * self.ranks if self.pad else self.rows

    def _shares(self, owners: Positions, ranks: int, wanted: list[int]) -> list[Positions]:
        """The rows of the wanted ranks, given the rank that takes each draw of the epoch."""
        draws = np.arange(self.rows) if self.classes is None else self._balanced(self.classes)
        if window := self.window(self.epoch, ranks):
            if ranks > 1:  # a stretch of rows each, whatever layout each rank has seen
                shift = int(self._permutation(self.rows, "stretch")[0])
                draws = np.resize(np.roll(np.sort(draws), shift), len(owners))
                owners = np.sort(owners)
            return [self._by_artifact(draws[owners == rank], *window) for rank in wanted]
        if self.shuffle:
            draws = draws[self._permutation(self.rows, "order")]
        draws = np.resize(draws, len(owners))
        return [draws[owners == rank] for rank in wanted]

    def _permutation(self, length: int, purpose: str) -> Positions:
        numbers = np.arange(length, dtype=np.uint64)
        return np.argsort(scramble(numbers, purpose, self.seed, self.epoch))

    def _by_artifact(self, draws: Positions, files: Positions, at_once: int) -> Positions:
        """Shuffle the artifacts, and then the rows of a few at a time."""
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


class RankSampler(EpochSampler, DistributedSampler[int]):  # type: ignore[misc]
    """Gives this rank's rows. Lightning shares out again all but a DistributedSampler's.

    The ranks are those of the group that it was made in, or Lightning's while that is using it.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._made_in = rank_and_ranks()

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._share[0]

    @property
    def ranks(self) -> int:
        return self._share[1]

    @property
    def _share(self) -> tuple[int, int]:
        return rank_and_ranks() if running_trainer() or is_under_fabric() else self._made_in

    # What libraries read of a DistributedSampler.
    num_replicas = ranks
    num_samples = property(len)
    total_size = EpochSampler._total
    drop_last = False
