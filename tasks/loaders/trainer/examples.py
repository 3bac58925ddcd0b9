"""A loader's rows or packed sequences, as the dicts that transformers' `Trainer` takes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils.data import Dataset

from tensorprep.tasks.loaders.frameworks import accelerated_epoch
from tensorprep.tasks.loaders.order.sampler import EpochSampler

Example: TypeAlias = dict[str, Any]


class Examples(Dataset[Example]):
    """One epoch of a sampler's draws, by position. The trainer shuffles and shards those itself.

    Each epoch has as many, but packs and mixes them anew.
    """

    def __init__(self, sampler: EpochSampler, as_example: Callable[[Any, Any], Example]) -> None:
        self._sampler, self._as_example = sampler, as_example
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._draws: tuple[int, Any, Callable[[int], Any]] | None = None

    def __len__(self) -> int:
        # With several ranks Accelerate tells the epoch only to its sampler, which then asks this.
        if (epoch := accelerated_epoch()) is not None:
            self.set_epoch(epoch)
        return self._sampler.rows

    def __getitem__(self, index: int) -> Example:
        if isinstance(index, str | slice):
            raise TypeError("Index the examples by one number. Columns are in data[name].")
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        sampler, epoch = self._sampler, int(self._epoch)
        if self._draws is None or self._draws[0] != epoch:
            sampler.set_epoch(epoch)
            self._draws = epoch, sampler.order(), sampler.drawer()
        _, order, draw = self._draws
        (drawn,) = sampler.dataset.seeded([[draw(int(order[index])) for index in indices]], epoch)
        samples = sampler.dataset.__getitems__(drawn)
        return [self._as_example(*sample) for sample in samples]

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_draws": None}

    def __repr__(self) -> str:
        return f"<{len(self):,} examples of {', '.join(self[0])}>"

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose packing, mix and augmented rows are read from now on."""
        if self._sampler.pad:  # only training rows change
            self._epoch.fill_(epoch)  # in shared memory, so that workers see it
            self._sampler.dataset.set_epoch(epoch)
