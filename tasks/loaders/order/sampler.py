"""The order of an epoch's rows: a pure function of the seed and the epoch."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, Sampler

from tensorprep.storage.backend.scratch import counting, joined, spans
from tensorprep.storage.keys import Positions, scramble
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.frameworks import is_under_fabric, rank_and_ranks, running_trainer
from tensorprep.tasks.loaders.order.locality import Locality
from tensorprep.tasks.loaders.order.mixing import Mix
from tensorprep.tasks.loaders.ragged.units import Units


@dataclass(eq=False)
class EpochSampler(Sampler[int]):
    """Draws all rows of an epoch. Lightning and Accelerate share them out as with any sampler."""

    dataset: RowDataset
    shuffle: bool
    seed: int
    classes: Positions | None = None  # each row's class, to draw all classes equally often
    pad: bool = False  # repeat a few rows, so that every rank takes as many steps
    units: Units | None = None  # if set, it draws these, and "rows" below means units
    mix: Mix | None = None  # without units, "rows" below then means the draws of its epoch
    epoch: int = 0
    asked_epoch: int | None = None  # the epoch that someone other than its loader has set
    # By epoch: the jobs that it was begun in, each as its number of ranks and the draws of each.
    earlier: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    _localities: dict[int, Locality] = field(default_factory=dict, repr=False)  # by number of ranks

    def __len__(self) -> int:
        return len(range(self.rank, self._total, self.ranks))

    def __iter__(self) -> Iterator[Any]:
        return self.drawn(self.order())

    @property
    def rows(self) -> int:
        return len(self.units if self.units is not None else self.mix or self.dataset)

    @property
    def rank(self) -> int:
        return 0

    @property
    def ranks(self) -> int:
        return 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.asked_epoch = epoch

    def order(self) -> Positions:
        """Return the positions of this rank's rows, in the order of this epoch."""
        left = None
        for ranks, taken in self.earlier.get(self.epoch, ()):
            left = self._left(self._dealt(left, ranks, range(ranks)), taken)
        return self._as_rows(self._dealt(left, self.ranks, [self.rank])[0])

    def drawn(self, order: Positions) -> Iterator[Any]:
        """Turn an order into what the dataset takes: Python numbers, or units."""
        numbers = (number for rows in spans(len(order)) for number in order[rows].tolist())
        return numbers if self.units is None else map(self.drawer(), numbers)

    def drawer(self) -> Callable[[int], Any]:
        """Return what turns one number of this epoch's order into what the dataset takes."""
        permutation = self._permutation if self.shuffle else lambda count, _: np.arange(count)
        return int if self.units is None else self.units.of_epoch(permutation, self.epoch)

    def order_of_all(self, batch_size: int) -> Positions:
        """Return the rows of all ranks, for a framework that deals batches to them in turn."""
        ranks = rank_and_ranks()[1]
        owners = np.arange(self.rows) // batch_size % ranks
        order = np.empty(self.rows, np.int64)
        order[np.argsort(owners, kind="stable")] = np.hstack(
            self._shares(owners, ranks, list(range(ranks)))
        )
        return self._as_rows(order)

    def window(self, epoch: int, ranks: int) -> tuple[Positions, int] | None:
        """Return each row's artifact and how many to mix at once, if the order needs that."""
        if not self.shuffle:
            return None
        if self.units is not None:
            return None if self.units.turns is None else (self.units.turns, 1)
        if self.mix:  # it keeps to a few artifacts of each part itself
            return None
        if ranks not in self._localities:
            self._localities[ranks] = Locality(self.dataset, ranks)
        return self._localities[ranks].window(epoch)

    @property
    def _total(self) -> int:
        return self._padded(self.rows, self.ranks)

    def _as_rows(self, draws: Positions) -> Positions:
        return self.mix.rows(self.epoch)[draws] if self.mix and self.units is None else draws

    def _padded(self, rows: int, ranks: int) -> int:
        return math.ceil(rows / ranks) * ranks if self.pad else rows

    def _dealt(self, left: Positions | None, ranks: int, wanted: Iterable[int]) -> list[Positions]:
        """Return the rows of each wanted rank, in a whole epoch or in what is `left` of one."""
        total = self._padded(self.rows if left is None else len(left), ranks)
        if left is not None:  # a stretch each, so that rows of one artifact stay together
            return [np.array_split(np.resize(left, total), ranks)[rank] for rank in wanted]
        if self.window(self.epoch, ranks):
            return self._shares(np.arange(total) % ranks, ranks, [*wanted])
        draws = self._mixed() if total == self.rows else np.resize(self._mixed(), total)
        if self.mix:  # its parts take turns, so every other draw could be of one part
            return [np.array_split(draws, ranks)[rank] for rank in wanted]
        return [draws[rank::ranks] for rank in wanted]

    def _left(self, shares: list[Positions], taken: int) -> Positions:
        """Return the rows that no rank has had, once each has `taken` so many of its share."""
        left = np.concatenate([share[taken:] for share in shares])
        if self.classes is not None:  # then rows are meant to repeat
            return left
        left = left[~np.isin(left, np.concatenate([share[:taken] for share in shares]))]
        return np.asarray(left[np.sort(np.unique(left, return_index=True)[1])])

    def _draws(self) -> Positions:
        return counting(self.rows) if self.classes is None else self._balanced(self.classes)

    def _mixed(self) -> Positions:
        is_in_order = bool(self.mix) if self.units is None else self.units.is_shuffled_already
        if is_in_order or not self.shuffle:
            return self._draws()
        order = self._permutation(self.rows, "order")
        return order if self.classes is None else self._draws()[order]

    def _shares(self, owners: Positions, ranks: int, wanted: list[int]) -> list[Positions]:
        """Return the rows of each wanted rank, given the rank that takes each draw of the epoch."""
        if window := self.window(self.epoch, ranks):
            draws = self._draws()
            if ranks > 1:  # a stretch of rows each, whatever layout each rank has seen
                shift = int(self._permutation(self.rows, "stretch")[0])
                draws = np.resize(np.roll(np.sort(draws), shift), len(owners))
                owners = np.sort(owners)
            return [self._by_artifact(draws[owners == rank], *window) for rank in wanted]
        draws = np.resize(self._mixed(), len(owners))
        return [draws[owners == rank] for rank in wanted]

    def _permutation(self, length: int, purpose: str) -> Positions:
        pages = (np.arange(rows.start, rows.stop, dtype=np.uint64) for rows in spans(length))
        return np.argsort(joined(scramble(page, purpose, self.seed, self.epoch) for page in pages))

    def _by_artifact(self, draws: Positions, files: Positions, at_once: int) -> Positions:
        """Shuffle the artifacts, and then the rows of a few at a time."""
        draws = draws[self._permutation(len(draws), "order")]
        used, numbers = np.unique(files[draws], return_inverse=True)
        turns = self._permutation(len(used), "shards") // at_once
        return draws[np.argsort(turns[numbers], kind="stable")]

    def _balanced(self, classes: Positions) -> Positions:
        """Draw the classes in turn. A small class repeats its rows only after using them all."""
        shuffled = self._permutation(self.rows, "members")
        by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
        sizes = np.unique_counts(classes).counts
        rounds, turns = np.divmod(np.arange(self.rows), len(sizes))
        turns = self._permutation(len(sizes), "turns")[turns]
        return np.asarray(by_class[(np.cumsum(sizes) - sizes)[turns] + rounds % sizes[turns]])


class RankSampler(EpochSampler, DistributedSampler[int]):  # type: ignore[misc]
    """Draws this rank's rows. As a DistributedSampler, Lightning does not share it out again.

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
