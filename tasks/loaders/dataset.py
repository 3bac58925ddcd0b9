"""A torch Dataset of (input, target) over some rows of a version."""

import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from tensorprep.storage.column import Column
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Values

Inputs: TypeAlias = Values | dict[str, Values]

JOINED_BYTES = 256 * 2**20


class RowDataset(Dataset[tuple[Any, Tensor]]):
    """Holds flat arrays and no data, so that it is cheap to send to a worker."""

    def __init__(
        self,
        columns: Column | list[Column],
        rows: Positions,
        labels: Array,
        store: Store,
        version: str,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        self.version, self._store = version, store
        self._is_dict = isinstance(columns, list)
        self._columns = columns if isinstance(columns, list) else [columns]
        self._rows, self._labels, self.transform = rows, labels[rows], transform
        self._own_epoch()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, Tensor]]:
        """Read as one batch, but returned as samples, which is what any collate_fn expects."""
        stored, targets = self._read(np.asarray(indices, np.int64))
        inputs = self._finish(stored)
        samples: Iterable[Any] = inputs
        if isinstance(inputs, dict):
            rows = zip(*inputs.values(), strict=True)
            samples = (dict(zip(inputs, row, strict=True)) for row in rows)
        if self.transform:
            samples = map(self.transform, samples)
        return list(zip(samples, targets, strict=True))

    @property
    def targets(self) -> Tensor:
        """The source's label for each row, as torchvision's datasets have it."""
        return torch.tensor(self._labels)

    @property
    def ids(self) -> list[str]:
        everything = self._store.version(self.version).rows.ids
        return [everything[row] for row in self._rows.tolist()]

    def set_epoch(self, epoch: int) -> None:
        if self._owner != os.getpid():  # or ranks that one process started would share it
            self._own_epoch()
        self._epoch.fill_(epoch)

    def _own_epoch(self) -> None:
        self._epoch, self._owner = torch.zeros((), dtype=torch.int64), os.getpid()
        if any(column.epochs for column in self._columns):
            self._epoch.share_memory_()  # so that persistent workers see each new epoch

    def _read(self, indices: Positions) -> tuple[Inputs, Tensor]:
        """A whole batch as it is stored; `_finish` completes its inputs."""
        rows, epoch = self._rows[indices], int(self._epoch)
        batches = {column.name: column._take(rows, epoch) for column in self._columns}
        replaced = (batch.targets for batch in batches.values() if batch.targets is not None)
        targets = next(replaced, torch.from_numpy(self._labels[indices]))
        inputs = {name: batch.values for name, batch in batches.items()}
        return inputs if self._is_dict else inputs[self._columns[0].name], targets

    def _finish(self, inputs: Inputs) -> Inputs:
        if isinstance(inputs, dict):
            return {column.name: column._finish(inputs[column.name]) for column in self._columns}
        return self._columns[0]._finish(inputs)


class WholeBatches(Dataset[tuple[Any, Tensor]]):
    """The same rows, for a loader that needs no samples and so can skip splitting and stacking."""

    def __init__(self, dataset: RowDataset, *, finish: bool) -> None:
        self._dataset, self._finish = dataset, finish

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: Sequence[int] | Positions) -> list[Any]:
        inputs, targets = self._read(np.asarray(indices, np.int64))
        return [self._dataset._finish(inputs) if self._finish else inputs, targets]

    def _read(self, indices: Positions) -> tuple[Inputs, Tensor]:
        return self._dataset._read(indices)


class JoinedBatches(WholeBatches):
    """For a loader without workers: a small column is copied into one tensor, and read there."""

    _reads = 0
    _joined: tuple[Tensor, Tensor] | None = None

    def _read(self, indices: Positions) -> tuple[Inputs, Tensor]:
        if self._joined:
            rows, (inputs, targets) = torch.from_numpy(np.ascontiguousarray(indices)), self._joined
            return inputs.index_select(0, rows), targets.index_select(0, rows)
        batch = self._dataset._read(indices)
        self._reads += 1
        if self._reads == 2 and self._is_small(batch[0]):  # a peek should not pay for it
            self._joined = cast(tuple[Tensor, Tensor], self._dataset._read(np.arange(len(self))))
        return batch

    def _is_small(self, inputs: Inputs) -> bool:
        dataset = self._dataset
        if not isinstance(inputs, Tensor) or dataset._columns[0].epochs:
            return False
        return inputs[0].nbytes * len(self) <= JOINED_BYTES and not dataset._store.catalog.is_remote
