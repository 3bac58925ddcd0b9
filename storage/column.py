"""A column of a version, indexed like a tensor."""

import copy
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorprep.storage.batch import Batch
from tensorprep.storage.class_names import numbered
from tensorprep.storage.format.outputs import (
    TARGETS,
    Output,
    holds_records,
    output_names,
    outputs_of,
    path_of,
)
from tensorprep.storage.format.table import TRAIN
from tensorprep.storage.format.version import Version
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.leases import OpenVersion
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.reader import StoredRows, read_state
from tensorprep.storage.records import parsed
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import standardise

_BYTES_AT_ONCE = 2**26


class Column:
    """One step's values for every row of a version. `data[name]` returns it.

    Index it like a tensor: by a number, a slice, a list or tensor of numbers, or a mask. The result
    is a fresh copy. Texts, bytes and rows that differ in shape come as a list. In a table of
    children, a parent's column has the parent's value for each child.

    `name` is `step` or `step.output`, and `epochs` is its number of augmented copies, or 0.

    Example:
        column = data["embed"]
        column[0], column[:8], column[data.labels == 1]
    """

    _has_artifacts = True

    def __init__(
        self, store: Store, version: Version, name: str, claim: OpenVersion, table: str
    ) -> None:
        step, _, output = name.partition(".")
        info = stored = version.columns[step]
        self.name, self.epochs, self._claim, self._epoch = name, info.epochs, claim, 0
        self._scale: dict[str, Tensor] | None = None
        if info.view and info.input:
            self._scale = read_state(store, info.kind, info.key).tensors
            stored = version.columns[info.input]
            output = info.inputs[0].partition(".")[2] if info.inputs else ""
        self._classes = version.rows.classes if output in stored.named else None
        self._table, self._is_listed = table, info.listed
        step_table, keys = version.table(info.table), version.keys(stored)
        self._length, self._output = len(version.table(self._table)), output or None
        self._rows = StoredRows(store, stored.kind, stored.key, keys, self._output)
        if self.epochs:
            # `copies_of` lists the other rows, then the training rows epoch by epoch.
            is_train = step_table.splits == TRAIN
            self._first_copy = np.argsort(np.argsort(is_train, kind="stable"))
            self._epoch_stride = is_train * is_train.sum()
        is_inherited = self._table != info.table
        self._ancestors = version.ancestors(self._table, info.table) if is_inherited else None

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Column({self.name!r}, {len(self)} rows)"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            rows, *rest = index
            values = self[rows]
            if not isinstance(rows, slice) and np.ndim(rows) == 0:
                return values[tuple(rest)]
            if isinstance(values, list):
                return [row[tuple(rest)] for row in values]
            return values[(slice(None), *rest)]
        positions = self._positions(index)
        values = self._finish(self._take(positions.reshape(-1), self._epoch).values)
        values = self._shown(values)
        return values if positions.ndim else values[0]

    def __iter__(self) -> Iterator[Any]:
        size = min(max(_BYTES_AT_ONCE // self._rows.row_bytes, 1), 256)
        for start in range(0, len(self), size):
            yield from self[start : start + size]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    @property
    def shape(self) -> torch.Size:
        """The number of rows, and then a row's shape. A side that differs between rows is -1."""
        if not self._is_ragged:
            empty = self[:0]
            return torch.Size([len(self), *(empty.shape[1:] if isinstance(empty, Tensor) else ())])
        first = self[0].shape
        return torch.Size([len(self), *np.where(self._varies, -1, first).tolist()])

    @property
    def dtype(self) -> torch.dtype | type:
        """The rows' torch dtype, or else `str`, `bytes` or, for records, `object`."""
        if self._form.kind == "json":
            return object
        if self._form.kind in ("utf8", "bytes"):
            return str if self._form.kind == "utf8" else bytes
        return torch.float32 if self._scale else getattr(torch, self._form.dtype)

    def numpy(self) -> Array:
        """Return all rows as a NumPy array.

        Texts, bytes and ragged rows give an array of objects. bfloat16, which NumPy lacks, becomes
        float32.

        Example:
            LogisticRegression().fit(data["embed"].numpy(), data.labels)
        """

        def array(values: Any) -> Any:
            if not isinstance(values, Tensor):
                return values
            return (values.float() if values.dtype == torch.bfloat16 else values).numpy()

        values = self[:]
        rows: Array = (
            np.fromiter(map(array, values), object) if type(values) is list else array(values)
        )
        return rows

    def at_epoch(self, epoch: int) -> "Column":
        """Return this column with the augmented training rows of another epoch.

        Args:
            epoch: Counts from 0, and wraps around after the last stored epoch.

        Example:
            data["augment"].at_epoch(1)[0]
        """
        other = copy.copy(self)
        other._epoch = epoch
        return other

    @property
    def _form(self) -> Output:
        if self._classes is not None:
            return Output("values", "int64", (-1,))
        layout = self._rows.layout
        return outputs_of(layout)[path_of(None if holds_records(layout) else self._output)]

    @property
    def _siblings(self) -> list[str]:
        """The names of all columns that its step gives."""
        outputs = output_names(self._rows.layout) if self._has_artifacts else ()
        return [f"{self.name.partition('.')[0]}.{output}" for output in outputs]

    @cached_property
    def _is_ragged(self) -> bool:
        """Whether the rows are stored with a shape each, even if those are all equal."""
        return self._form.kind == "values"

    @cached_property
    def _stored_shapes(self) -> Positions:
        if self._classes is None:
            return self._rows.about("shapes")
        return numbered(
            cast(Any, self._rows.take(np.arange(len(self._rows))).values), self._classes
        ).shapes

    @cached_property
    def _varies(self) -> NDArray[np.bool_]:
        """For each axis of ragged rows, whether its length differs between them."""
        return np.asarray((self._stored_shapes != self._stored_shapes[0]).any(0))

    @cached_property
    def _reads_as_list(self) -> bool:
        """Whether users get the rows as a list of tensors, and not stacked."""
        return self._is_ragged and (self._is_listed or bool(self._varies.any()))

    def _take(self, rows: Positions, epoch: int, spans: Positions | None = None) -> Batch:
        """Return rows as they are stored. Loaders call `_finish` on them later, on the device."""
        batch = self._rows.take(self._copies(rows, epoch), spans)
        if self._classes is None:
            return batch
        return replace(batch, values=numbered(cast(Any, batch.values), self._classes))

    def _view(self, row: int, epoch: int) -> Array:
        """Return one row as it is stored, and read-only, to copy a part of."""
        return self._rows.view(int(self._copies(np.array([row]), epoch)[0]))

    @cached_property
    def _replaces_labels(self) -> bool:
        return self._has_artifacts and TARGETS in outputs_of(self._rows.layout)

    def _files(self, rows: Positions, epoch: int) -> tuple[Positions, list[Entry]]:
        """Return the number of the artifact that holds each row, and the list of artifacts."""
        located = self._rows.located
        return located.files[self._copies(rows, epoch)].astype(np.int64), located.entries

    def _copies(self, rows: Positions, epoch: int) -> Positions:
        rows = rows if self._ancestors is None else self._ancestors[rows]
        if not self.epochs:
            return rows
        return np.asarray(self._first_copy[rows] + self._epoch_stride[rows] * (epoch % self.epochs))

    def _finish(self, values: Any) -> Any:
        if not (scale := self._scale):
            return parsed(values)
        if isinstance(values, Ragged):
            return values.map(lambda rows, _: standardise(rows, scale["mean"], scale["std"]))
        return standardise(values, scale["mean"], scale["std"])

    def _shown(self, values: Any) -> Any:
        if not isinstance(values, Ragged):
            return values
        if self._reads_as_list:
            return values.rows()
        shape = values.shapes[0] if len(values) else self._stored_shapes[0]
        return values.values.view(len(values), *shape.tolist())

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


class RecordColumn(Column):
    """A column of records. They are stored as JSON, and come as plain lists and dicts."""

    @property
    def dtype(self) -> type:
        """`object`, since a record may be any value of JSON."""
        return object

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            raise TypeError("Index the rows first, and then a record, as in data['load'][0]['id'].")
        return super().__getitem__(index)

    def _finish(self, values: Any) -> Any:
        return [*map(json.loads, values)]


class Outputs:
    """The columns of a step that returns a dict. Indexing it gives a dict of their rows.

    Example:
        data["objects"][0]["boxes"]
    """

    def __init__(self, name: str, columns: dict[str, Column]) -> None:
        self.name, self._columns = name, columns
        self.epochs = next(iter(columns.values())).epochs

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __repr__(self) -> str:
        return f"Outputs({self.name!r}, {len(self)} rows of {', '.join(self._columns)})"

    def __getitem__(self, index: Any) -> dict[str, Any]:
        return {name: column[index] for name, column in self._columns.items()}

    def at_epoch(self, epoch: int) -> "Outputs":
        """Return these columns with the augmented training rows of another epoch."""
        return Outputs(self.name, {n: c.at_epoch(epoch) for n, c in self._columns.items()})
