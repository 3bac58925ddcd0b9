"""A DataLoader that reads whole batches, and knows where it is in its epochs."""

from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, default_collate

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Positions, digest
from tensorprep.storage.tensor_files import File, load, save
from tensorprep.tasks.loaders.dataset import JoinedBatches, RowDataset, WholeBatches
from tensorprep.tasks.loaders.locality import fetched_ahead
from tensorprep.tasks.loaders.sampler import EpochSampler

_PASSED_ON = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context",
    "generator", "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order",
)  # fmt: skip


class _Draws:
    """Passes on a sampler's draws, less the first few, and notes them for the loader."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._sampler = sampler
        self.is_ours, self.skip = isinstance(sampler, _Slices), 0
        self.pending: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        for draw in islice(self._sampler, self.skip, None):
            self.pending.append(draw)
            yield draw


class _Slices:
    """The loader's own order in batches, without a Python number for each row."""

    def __init__(self, sampler: EpochSampler, size: int, count: int) -> None:
        self._sampler, self._size, self._count = sampler, size, count

    def __iter__(self) -> Iterator[Positions]:
        order, size = self._sampler.order(), self._size
        return (order[start : start + size] for start in range(0, self._count * size, size))


class Loader(DataLoader[Any]):
    """Its attributes are those of a stock loader over the same dataset, as libraries expect.

    The batches come from a second stock loader, which can skip the detour through samples.
    """

    def __init__(
        self,
        dataset: RowDataset,
        *arguments: Any,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dataset, *arguments, **options)
        self.device, self.dtype, self.epoch = device, dtype, 0
        self._rows = dataset
        self._batches_done = self._resume_at = 0
        self._last: tuple[Any, Any, int, int] | None = None  # batch, draw, epoch and index
        self._joined: JoinedBatches | None = None
        self._persistent: tuple[DataLoader[Any], _Draws] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Loops written for a DistributedSampler, Lightning's too, tell the sampler.
        asked = self.sampler.asked_epoch if isinstance(self.sampler, EpochSampler) else None
        self.set_epoch(self.epoch if asked is None else asked)
        engine, draws = self._persistent or self._engine()
        if self.persistent_workers:
            self._persistent = engine, draws
        draws.skip = self._batches_done = self._resume_at
        self._resume_at = 0
        is_unfinished = isinstance(engine.dataset, WholeBatches) and self.device is not None
        batches: Iterator[Any]
        if draws.is_ours and not (self.num_workers or self.pin_memory):  # torch has nothing to do
            if self._joined is None or self._joined._finish == is_unfinished:
                self._joined = JoinedBatches(self._rows, finish=not is_unfinished)
            batches = map(self._joined.__getitems__, draws)
        else:
            batches = iter(engine)
        if self._rows._store.catalog.is_remote and isinstance(self.sampler, EpochSampler):
            size = self.batch_size or 1
            order = self.sampler.order()[draws.skip * size :]
            batches = fetched_ahead(self._rows, order, size, self.epoch, batches)
        return self._one_pass(batches, draws, self.epoch, draws.skip, is_unfinished)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, and the augmented rows, of the next pass."""
        if epoch != self.epoch:
            self.epoch, self._batches_done, self._resume_at = epoch, 0, 0
        self._rows.set_epoch(epoch)
        if isinstance(self.sampler, EpochSampler):
            self.sampler.epoch, self.sampler.asked_epoch = epoch, None

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, for `load_state_dict` to go on from the next batch."""
        return {"epoch": self.epoch, "batches": self._batches_done, "order": self._order()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for setting, value in self._order().items():
            if state["order"][setting] != value:
                raise UsageError(
                    f"The state was saved with {setting} {state['order'][setting]}, but this "
                    f"loader has {value}. Match it, or start an epoch afresh with set_epoch()."
                )
        self.set_epoch(state["epoch"])
        self._batches_done = self._resume_at = state["batches"]

    def capture(self, file: File) -> None:
        """Save the batch that was given last, with its rows' ids and its place in the epoch."""
        if self._last is None or not self.in_order:
            raise UsageError("capture() needs a batch to have been taken, with in_order=True.")
        batch, draw, epoch, index = self._last
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2
        inputs, targets = batch if is_pair else (batch, None)
        ids = self._rows.ids
        content = {"inputs": inputs, "targets": targets, "ids": [ids[i] for i in np.ravel(draw)]}
        place = {"epoch": epoch, "batch_index": index, "time": datetime.now(UTC)}
        save(content | place, file, metadata={"version": self._rows.version})

    def replay(self, file: File) -> Any:
        """A captured batch as it was given, on this loader's device."""
        captured = load(file, self.device or "cpu")
        if not isinstance(captured, dict) or "batch_index" not in captured:
            raise UsageError(f"{file} is not a captured batch. Read it with tp.load().")
        inputs, targets = captured["inputs"], captured["targets"]
        return inputs if targets is None else [inputs, targets]

    def _order(self) -> dict[str, Any]:
        sampler = self.sampler
        if not isinstance(sampler, EpochSampler) or not self.in_order:
            raise UsageError(
                "Only the loader's own order can be resumed. Use `seed=` in place of `sampler`, "
                "`batch_sampler`, `generator` and `in_order=False`."
            )
        # A shard-aware order also depends on the cache's size, and on what gc has merged.
        shards = sampler.shuffle and sampler.locality and sampler.locality.shards(0)
        return {
            "version": self._rows.version,
            "shards": digest(shards[1], shards[0]) if shards else None,
            "balanced": sampler.classes is not None,
            "batch_size": self.batch_size,
        } | {name: getattr(sampler, name) for name in ("rows", "shuffle", "seed", "ranks")}

    def _engine(self) -> tuple[DataLoader[Any], _Draws]:
        options = {name: getattr(self, name) for name in _PASSED_ON if hasattr(self, name)}
        options["collate_fn"] = self.collate_fn
        if self.batch_sampler is None:
            draws = _Draws(self.sampler)
            return DataLoader(self._rows, None, sampler=draws, **options), draws
        draws = _Draws(self.batch_sampler)
        if self.collate_fn is not default_collate or self._rows.transform or self.worker_init_fn:
            return DataLoader(self._rows, batch_sampler=draws, **options), draws
        # With a device, uint8 travels there and is normalised on arrival.
        batches = WholeBatches(self._rows, finish=self.device is None)
        options["collate_fn"] = list
        if type(self.sampler) is EpochSampler and self.batch_size:
            draws = _Draws(_Slices(self.sampler, self.batch_size, len(self)))
        return DataLoader(batches, batch_sampler=draws, **options), draws

    def _one_pass(
        self, batches: Iterator[Any], draws: _Draws, epoch: int, done: int, is_unfinished: bool
    ) -> Iterator[Any]:
        # A loop that counts its steps never asks past the last batch; a peek asks for just one.
        last = len(self) if isinstance(self.sampler, EpochSampler) and len(self) > 1 else None
        for number, batch in enumerate(batches, done + 1):
            batch = self._deliver(batch, is_unfinished)
            self._last = batch, draws.pending.popleft(), epoch, number - 1
            self.epoch, self._batches_done = (epoch + 1, 0) if number == last else (epoch, number)
            yield batch
        if self.epoch == epoch:
            self.epoch, self._batches_done = epoch + 1, 0

    def _deliver(self, batch: Any, is_unfinished: bool) -> Any:
        if self.device is not None:
            batch = tree_map_only(Tensor, self._to_device, batch)
        if is_unfinished:
            batch[0] = self._rows._finish(batch[0])
        if self.dtype is None:
            return batch
        if isinstance(batch, list | tuple) and len(batch) == 2:  # targets keep their type
            return [tree_map_only(Tensor, self._to_dtype, batch[0]), batch[1]]
        return tree_map_only(
            Tensor, lambda t: self._to_dtype(t) if t.is_floating_point() else t, batch
        )

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.pin_memory)

    def _to_dtype(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype)
