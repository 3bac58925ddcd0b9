"""Keep a loader right under Accelerate.

`prepare` drops the loader. It builds one of its own from the dataset, the batch sampler and the
collate function, deals the batches out to the ranks, and counts epochs from 0 in every process.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, cast
from weakref import WeakSet, ref

import torch
from torch.utils.data import BatchSampler, DataLoader

from tensorprep.errors import UsageError
from tensorprep.tasks.loaders.frameworks import is_being_prepared, running_accelerator
from tensorprep.tasks.loaders.order.own_order import catch_up, tell_epoch, would_start_over
from tensorprep.tasks.loaders.order.sampler import EpochSampler

_EPOCHS_FILE = "tensorprep_epochs.pt"

_hooked: WeakSet[Any] = WeakSet()


class Loader(Protocol):
    """The part of tensorprep's loader that this module uses."""

    dataset: Any
    sampler: Any
    dtype: Any

    @property
    def epoch(self) -> int: ...
    @property
    def _row_sampler(self) -> Any: ...
    def set_epoch(self, epoch: int) -> None: ...


class AdaptedInPrepare:
    """A loader's attribute, which Accelerate's `prepare` reads as `adapt(loader, value)`.

    To any other reader it is a plain attribute.
    """

    def __init__(self, adapt: Callable[[Loader, Any], Any]) -> None:
        self._adapt = adapt

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, loader: Loader, value: Any) -> None:
        vars(loader)[self._name] = value

    def __get__(self, loader: Loader | None, owner: type) -> Any:
        if loader is None:
            return self
        value = vars(loader)[self._name]
        return self._adapt(loader, value) if is_being_prepared() else value


def batches_to_deal(loader: Loader, batches: Any) -> "_AllBatches | None":
    """Return the batch sampler for `prepare`, and have checkpoints keep the loader's epoch."""
    if batches is None:
        if isinstance(loader.sampler, EpochSampler) and not loader.sampler.shuffle:
            return None
        raise UsageError("Accelerate drops the order where batch_size is None. Use batch_size=1.")
    accelerator = running_accelerator()
    if accelerator and accelerator not in _hooked:
        _hooked.add(accelerator)
        accelerator.register_save_state_pre_hook(_save_epochs)
        accelerator.register_load_state_pre_hook(_load_epochs)
    return _AllBatches(loader, batches)


class _AllBatches:
    """The batches of all ranks, in the epoch that the prepared loader has reached."""

    def __init__(self, loader: Loader, batches: Any) -> None:
        self._loader, self._batches = loader, batches
        self._is_behind = would_start_over(loader._row_sampler)
        self.start_at(0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    @property
    def sampler(self) -> Any:
        return self._batches.sampler

    @sampler.setter
    def sampler(self, sampler: Any) -> None:  # for `use_seedable_sampler`
        self._batches.sampler, self._is_behind = sampler, False

    def __len__(self) -> int:
        if isinstance(sampler := self._loader.sampler, EpochSampler):
            return len(BatchSampler(range(sampler.rows), self.batch_size, self.drop_last))
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        from accelerate.state import GradientState

        if _all_batches_of(GradientState().active_dataloader) is self:
            self._follow(GradientState().active_dataloader)
        yield from self._loader.dataset.seeded(self._of_all_ranks(), self._loader.epoch)

    def next_epoch(self, prepared: Any) -> int:
        """Return the epoch that the prepared loader's next batch belongs to."""
        if self._running and (running := self._running()) is not None:
            return self._loader.epoch + bool(running.end_of_dataloader)
        return self._uncounted.get(prepared.iteration) or int(prepared.iteration)

    def start_at(self, epoch: int) -> None:
        self._first_epoch = epoch
        # Weakly, since workers that are freed as part of a cycle take seconds to stop.
        self._running: ref[Any] | None = None
        # The prepared loader does not count a pass by the copy that `skip_first_batches` makes.
        self._uncounted: dict[int, int] = {}  # its count, and the epoch that this stands for

    def _follow(self, running: Any) -> None:
        """Pass the running loader's epoch to both sampler and dataset.

        Accelerate tells only one.
        """
        is_copy = hasattr(running.batch_sampler, "skip_batches")
        # In older versions of Accelerate, a copy counts from 0 again.
        count = running.iteration or (self._first_epoch if is_copy else 0)
        epoch = self._uncounted.get(count, count)
        self._running = ref(running)
        self._uncounted = {count: epoch + 1} if is_copy and len(running) else {}
        running.set_epoch(epoch)
        self._loader.set_epoch(epoch)
        tell_epoch(getattr(self._batches, "sampler", self._batches), epoch)
        if self._is_behind:
            self._is_behind = False
            catch_up(cast(DataLoader[Any], self._loader), self._batches, epoch)

    def _of_all_ranks(self) -> Any:
        if isinstance(sampler := self._loader.sampler, EpochSampler):
            order = sampler.drawn(sampler.order_of_all(self.batch_size))
            return BatchSampler(order, self.batch_size, self.drop_last)
        return self._batches


def _all_batches_of(prepared: Any) -> _AllBatches | None:
    """Find our batch sampler inside Accelerate's wrappers, or return None for another loader."""
    while not (prepared is None or isinstance(prepared, _AllBatches)):
        prepared = getattr(prepared, "batch_sampler", None)
    return prepared


def _ours(accelerator: Any) -> Iterator[tuple[int, Any, _AllBatches]]:
    """Yield the number, the prepared loader and the batch sampler of each of our loaders."""
    for number, prepared in enumerate(accelerator._dataloaders):  # it has no public list
        if (batches := _all_batches_of(prepared)) is not None:
            yield number, prepared, batches


def _save_epochs(models: Any, weights: Any, folder: str) -> None:
    accelerator = running_accelerator()
    epochs = {n: batches.next_epoch(prepared) for n, prepared, batches in _ours(accelerator)}
    accelerator.save(epochs, Path(folder, _EPOCHS_FILE))


def _load_epochs(models: Any, folder: str) -> None:
    file = Path(folder, _EPOCHS_FILE)
    epochs = torch.load(file, weights_only=True) if file.exists() else {}
    for number, prepared, batches in _ours(running_accelerator()):
        if number in epochs:
            prepared.set_epoch(epochs[number])
            batches.start_at(epochs[number])
