"""A column of a version, indexed like a tensor."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.format.table import TRAIN
from tensorprep.storage.format.version import Version
from tensorprep.storage.index.catalog import Entry
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.leases import OpenVersion
from tensorprep.storage.reader import StoredRows, read_state
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Batch, Values, standardise


class Column:
    """One step's output for every row. Indexing gives a fresh copy of those rows."""

    def __init__(self, store: Store, version: Version, name: str, claim: OpenVersion) -> None:
        if name not in version.columns:
            raise UsageError(f"There is no column '{name}'. {suggest(name, version.columns)}")
        info = stored = version.columns[name]
        if not info.kept:
            raise UsageError(
                f"The column '{name}' is not stored, because of `keep: false`. "
                "Read another column, or remove that setting and run again."
            )
        self.name, self.epochs = name, info.epochs
        self._claim = claim
        self._length, self._epoch = len(version.rows), 0
        self._scale: dict[str, Tensor] | None = None
        if info.view and info.input:
            self._scale = read_state(store, info.kind, info.key).tensors
            stored = version.columns[info.input]
        self._rows = StoredRows(store, stored.kind, stored.key, version.keys(stored))
        if self.epochs:
            # `Table.copies` lists the other rows, then the training rows epoch by epoch.
            is_train = version.rows.splits == TRAIN
            self._first_copy = np.argsort(np.argsort(is_train, kind="stable"))
            self._epoch_stride = is_train * is_train.sum()

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Column({self.name!r}, {len(self)} rows)"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            rows, *rest = index
            values = self[rows]
            is_one = not isinstance(rows, slice) and np.ndim(rows) == 0
            return values[tuple(rest) if is_one else (slice(None), *rest)]
        positions = self._positions(index)
        values = self._finish(self._take(positions.reshape(-1), self._epoch).values)
        return values if positions.ndim else values[0]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), 256):
            yield from self[start : start + 256]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    @property
    def shape(self) -> torch.Size:
        empty = self[:0]
        return torch.Size([len(self), *(empty.shape[1:] if isinstance(empty, Tensor) else ())])

    @property
    def dtype(self) -> torch.dtype | type[str]:
        empty = self[:0]
        return empty.dtype if isinstance(empty, Tensor) else str

    def numpy(self) -> Array:
        """All rows as an array. bfloat16, which NumPy lacks, becomes float32."""
        values = self[:]
        if not isinstance(values, Tensor):
            return np.array(values, object)
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()

    def at_epoch(self, epoch: int) -> "Column":
        """This column with the training rows of an epoch. Stored epochs wrap around."""
        other = copy.copy(self)
        other._epoch = epoch
        return other

    def _take(self, rows: Positions, epoch: int) -> Batch:
        """Rows as they are stored. Loaders call `_finish` later, on the device."""
        return self._rows.take(self._copies(rows, epoch))

    def _files(self, rows: Positions, epoch: int) -> tuple[Positions, list[Entry]]:
        """Which of these artifacts holds each row."""
        located = self._rows.located
        return located.files[self._copies(rows, epoch)], located.entries

    def _copies(self, rows: Positions, epoch: int) -> Positions:
        if not self.epochs:
            return rows
        return np.asarray(self._first_copy[rows] + self._epoch_stride[rows] * (epoch % self.epochs))

    def _finish(self, values: Values) -> Values:
        if self._scale is None or not isinstance(values, Tensor):
            return values
        return standardise(values, self._scale["mean"], self._scale["std"])

    def _positions(self, index: Any) -> Positions:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        positions = np.asarray(index.cpu() if isinstance(index, Tensor) else index)
        if positions.dtype == bool and positions.shape == (len(self),):
            return np.flatnonzero(positions)
        if positions.ndim > 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise TypeError(
                "Index a column by a number, a slice, a list or tensor of numbers, or a mask "
                f"of {len(self)} booleans. To find a row by its id, use `data.row(id)`."
            )
        positions = positions.astype(np.int64)
        if ((positions < -len(self)) | (positions >= len(self))).any():
            raise IndexError(f"The column '{self.name}' has only {len(self)} rows.")
        return np.asarray(positions % len(self))
