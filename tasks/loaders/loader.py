"""A DataLoader that reads whole batches, and knows where it is in its epochs."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import BatchSampler, DataLoader

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Positions, digest
from tensorprep.storage.tensor_files.saving import File, load, save
from tensorprep.tasks.loaders.accelerated import AdaptedInPrepare, batches_to_deal
from tensorprep.tasks.loaders.casting import cast, casting
from tensorprep.tasks.loaders.dataset import JoinedBatches, RowDataset, WholeBatches
from tensorprep.tasks.loaders.frameworks import rank_and_ranks, running_trainer, tell_trainer
from tensorprep.tasks.loaders.order.locality import fetched_ahead
from tensorprep.tasks.loaders.order.own_order import (
    GlobalOrder,
    catch_up,
    has_global_order,
    is_unseeded,
    sampler_of,
    would_start_over,
)
from tensorprep.tasks.loaders.order.place import Place, read_state, require_same_order
from tensorprep.tasks.loaders.order.sampler import EpochSampler
from tensorprep.tasks.loaders.ragged.shaping import as_plain, from_plain
from tensorprep.tasks.loaders.ragged.units import rows_of

_PASSED_ON = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context",
    "generator", "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order",
)  # fmt: skip
_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}  # it lacks the former


class _Draws:
    """Passes on a sampler's draws after skipping `skip` of them, and queues them for the loader."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._sampler = sampler
        self.is_ours, self.skip = isinstance(sampler, _Slices), 0
        self.pending: deque[Any] = deque()
        self.catch_up: Callable[[Iterable[Any]], None] | None = None
        self.order: GlobalOrder | None = None
        self.seeded: Callable[[Iterable[Any]], Iterable[Any]] = iter

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        if self.catch_up:
            self.catch_up(self._sampler)
            self.catch_up = None
        draws = (
            self.order.draws(self._sampler, again=self.skip > 0) if self.order else self._sampler
        )
        for draw in islice(self.seeded(draws), self.skip, None):
            self.pending.append(draw)
            yield draw


class _Slices:
    """Cuts the loader's own order into batches, without making a Python number for each row."""

    def __init__(self, sampler: EpochSampler, size: int, drop_last: bool) -> None:
        self._sampler, self._size, self._drop_last = sampler, size, drop_last

    def __iter__(self) -> Iterator[Positions]:
        order, size = self._sampler.order(), self._size
        end = len(order) - (len(order) % size if self._drop_last else 0)
        return (order[start : start + size] for start in range(0, end, size))


class Loader(DataLoader[Any]):
    """The DataLoader that `data.loader()` returns. It counts its epochs, and can resume.

    Each complete pass moves it on to the next epoch, with a new order. Its attributes are those of
    a stock DataLoader over the same dataset, as libraries expect. The batches come from a second
    stock loader, which can read them whole instead of sample by sample.

    Example:
        loader = data.loader("train", batch_size=32)
        for epoch in range(10):
            for inputs, labels in loader:
                ...
    """

    dtype: torch.dtype | None
    batch_sampler = AdaptedInPrepare(batches_to_deal)
    collate_fn = AdaptedInPrepare(lambda loader, collate: casting(collate, loader.dtype))

    def __init__(
        self,
        dataset: RowDataset,
        *arguments: Any,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dataset, *arguments, **options)
        self.device, self.dtype = device, dtype
        self._rows, self._row_sampler = dataset, sampler_of(self.sampler, self.batch_sampler)
        self._place, self._global_order = Place(self._row_sampler), GlobalOrder()
        self._last: tuple[Any, Any, int, int] | None = None  # batch, draw, epoch and index
        self._joined: JoinedBatches | None = None
        self._persistent: tuple[DataLoader[Any], _Draws] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._place.rewind()
        return self._one_pass()

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next one."""
        return self._place.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, and the augmented rows, of the next pass.

        Args:
            epoch: Counts from 0. Without this call, each pass takes the next one.

        Example:
            loader.set_epoch(3)
        """
        self._place.move_to(epoch)
        self._rows.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place in its epochs, as plain values for a checkpoint.

        Example:
            tp.save({"model": model.state_dict(), "loader": loader.state_dict()}, "last.pt")
        """
        epoch, batches, earlier = self.epoch, self._place.own_batches, self._place.earlier
        with suppress(TypeError):  # a user's sampler need have no length
            if 0 < self._place.batches_done == len(self):
                epoch, batches, earlier = epoch + 1, 0, []
        state = {"epoch": epoch, "batches": batches, "order": self._order(earlier)}
        if batches and self._global_order.start:
            state["generator"] = self._global_order.start
        return state | ({"earlier": [*map(list, earlier)]} if earlier else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved place, so that the next pass starts with the next batch.

        If the number of ranks has changed, they share out the rows that the epoch has not had.

        Args:
            state: What `state_dict` returned, for a loader with the same version and options.

        Example:
            loader.load_state_dict(tp.load("last.pt")["loader"])
        """
        is_reshared = state["order"]["ranks"] != self._order([])["ranks"]
        batches, earlier, free = read_state(
            state, is_reshared, isinstance(self.sampler, EpochSampler)
        )
        require_same_order(state["order"], self._order(earlier), free)
        self._global_order.start = state.get("generator") if self._has_global_order else None
        is_lost = is_unseeded(self._row_sampler) and not self._global_order.start
        if state["batches"] and (is_lost or not self.in_order):
            warnings.warn(
                "The order of the interrupted epoch cannot be had again, so the rest of it repeats "
                "some rows and misses others. Give the sampler a seeded `generator`, and keep "
                "`in_order=True`.",
                stacklevel=2,
            )
        self._place.restore(state["epoch"], batches, earlier)
        self._rows.set_epoch(self.epoch)
        if earlier and isinstance(self.sampler, EpochSampler):
            left = range(len(self.sampler.order()))
            self._place.skip(
                len(self) - len(BatchSampler(left, self.batch_size or 1, self.drop_last))
            )
        if is_reshared:
            tell_trainer(self._place.batches_done if earlier else len(self))

    def capture(self, file: File) -> None:
        """Save the batch that was given last, with its rows' ids and its place in the epoch.

        Args:
            file: A path or a binary file, for `replay` or `tp.load` to read.

        Example:
            if loss.isnan():
                loader.capture("bad_batch.pt")
        """
        if self._last is None or not self.in_order:
            raise UsageError("capture() needs a batch to have been taken, with in_order=True.")
        batch, draw, epoch, index = self._last
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2
        inputs, targets = batch if is_pair else (batch, None)
        content = {
            "inputs": as_plain(inputs),
            "targets": as_plain(targets),
            "ids": self._rows.ids_drawn(draw),
        }
        place = {"epoch": epoch, "batch_index": index, "time": datetime.now(UTC)}
        save(content | place, file, metadata={"version": self._rows.version})

    def replay(self, file: File) -> Any:
        """Return a captured batch as it was given, on this loader's device.

        Args:
            file: What `capture` wrote.

        Example:
            inputs, labels = loader.replay("bad_batch.pt")
        """
        captured = load(file)
        if not isinstance(captured, dict) or "batch_index" not in captured:
            raise UsageError(f"{file} is not a captured batch. Read it with tp.load().")
        inputs, targets = (from_plain(captured[part]) for part in ("inputs", "targets"))
        return self._on_device(inputs if targets is None else [inputs, targets])

    @property
    def _has_global_order(self) -> bool:
        """Whether the order can be resumed from the state of torch's global generator.

        With several ranks it cannot: each may have another, and a checkpoint holds just one.
        """
        return rank_and_ranks()[1] == 1 and has_global_order(self._row_sampler, self.batch_sampler)

    def _order(self, earlier: list[tuple[int, int]]) -> dict[str, Any]:
        """Return the settings that a saved place in an epoch is valid for."""
        sampler = self.sampler
        settings: dict[str, Any] = {"version": self._rows.version, "batch_size": self.batch_size}
        settings |= {"chosen rows": self._rows._selection} if self._rows._selection else {}
        settings |= {"draws": draws} if (draws := self._rows._samples.settings) else {}
        if not isinstance(sampler, EpochSampler):
            return settings | {"seed": None, "rows": len(self._rows), "ranks": rank_and_ranks()[1]}
        # An order by artifact also depends on the cache's size, and on what gc has merged.
        window = sampler.window(0, earlier[0][0] if earlier else sampler.ranks)
        return (
            settings
            | {name: getattr(sampler, name) for name in ("seed", "rows", "ranks", "shuffle")}
            | {"balanced": sampler.classes is not None}
            | ({} if sampler.units is None else {"units": sampler.units.settings})
            | ({"mix": sampler.mix.settings} if sampler.mix else {})
            | {"shards": digest(window[1], window[0]) if window else None}
        )

    def _engine(self) -> tuple[DataLoader[Any], _Draws]:
        options = {name: getattr(self, name) for name in _PASSED_ON if hasattr(self, name)}
        options["collate_fn"] = self.collate_fn
        if self.batch_sampler is None:
            draws = _Draws(self.sampler)
            return DataLoader(self._rows, None, sampler=draws, **options), draws
        draws = _Draws(self.batch_sampler)
        if self.collate_fn != self._rows.collate or self._rows.transform or self.worker_init_fn:
            return DataLoader(self._rows, batch_sampler=draws, **options), draws
        # With a device, uint8 travels there and is normalised on arrival.
        batches = WholeBatches(self._rows, finish=self.device is None or bool(self._rows._shapers))
        options["collate_fn"] = list
        if (
            isinstance(self.sampler, EpochSampler)
            and self.batch_size
            and self.sampler.units is None
        ):
            draws = _Draws(_Slices(self.sampler, self.batch_size, self.drop_last))
        return DataLoader(batches, batch_sampler=draws, **options), draws

    def _start(self) -> tuple[Iterator[Any], _Draws, bool]:
        """Begin a pass. Return its batches, its draws, and whether its inputs need `_finish`."""
        self._place.start_pass()
        self._rows.set_epoch(self.epoch)
        engine, draws = (self._iterator is not None and self._persistent) or self._engine()
        if self.persistent_workers:
            self._persistent = engine, draws
        if (self._place.is_restored or running_trainer()) and would_start_over(self._row_sampler):
            draws.catch_up = partial(catch_up, self, epochs=self.epoch)
        draws.skip = self._place.own_batches
        draws.seeded = partial(self._rows.seeded, epoch=self.epoch)
        draws.order = self._global_order if self._has_global_order else None
        is_unfinished = isinstance(engine.dataset, WholeBatches) and not engine.dataset._finish
        batches: Iterator[Any]
        if draws.is_ours and not (self.num_workers or self.pin_memory):  # torch has nothing to do
            if self._joined is None or self._joined._finish == is_unfinished:
                self._joined = JoinedBatches(self._rows, finish=not is_unfinished)
            batches = map(self._joined.__getitems__, draws)
        else:
            batches = iter(engine)
            self._iterator = engine._iterator  # where Lightning looks for workers to stop
        if self._rows._store.catalog.is_remote and isinstance(self.sampler, EpochSampler):
            size = self.batch_size or 1
            order = self.sampler.order()[draws.skip * size :]
            numbers = np.arange(len(order)) // size
            if self.sampler.units is not None and (units := list(self.sampler.drawn(order))):
                order, numbers = rows_of(units), np.repeat(numbers, [len(u.rows) for u in units])
            batches = fetched_ahead(self._rows, order, numbers, self.epoch, batches)
        return batches, draws, is_unfinished

    def _one_pass(self) -> Iterator[Any]:
        # Not before the first batch is asked for: Lightning tells the epoch after `iter()`.
        batches, draws, is_unfinished = self._start()
        place, epoch = self._place, self.epoch
        # A loop that counts its steps never asks past the last batch; a peek asks for just one.
        last = len(self) if isinstance(self.sampler, EpochSampler) and len(self) > 1 else None
        for number, batch in enumerate(batches, place.batches_done + 1):
            batch = self._deliver(batch, is_unfinished)
            self._last = batch, draws.pending.popleft(), epoch, number - 1
            place.epoch, place.batches_done = (epoch + 1, 0) if number == last else (epoch, number)
            yield batch
        if place.epoch == epoch:
            place.epoch, place.batches_done = epoch + 1, 0

    def _deliver(self, batch: Any, is_unfinished: bool) -> Any:
        batch = self._on_device(batch)
        if is_unfinished:
            batch[0] = self._rows._finish(batch[0])
        return cast(batch, self.dtype)

    def _on_device(self, batch: Any) -> Any:
        if self.device is None:
            return batch
        narrowed = _ON_MPS if torch.device(self.device).type == "mps" else {}

        def sent(tensor: Tensor) -> Tensor:
            tensor = tensor.to(narrowed[tensor.dtype]) if tensor.dtype in narrowed else tensor
            return tensor.to(self.device, non_blocking=self.pin_memory)

        return tree_map_only(Tensor, sent, batch)
