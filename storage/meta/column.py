"""A column of metadata, which is indexed and loaded like a step's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tensorprep.storage.backend.scratch import spans
from tensorprep.storage.batch import Batch
from tensorprep.storage.column import Column
from tensorprep.storage.format.outputs import Output
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.meta.rows import as_seconds
from tensorprep.storage.meta.table import Cells


class MetaColumn(Column):
    """Metadata as tensors, texts or lists.

    Fractions are float32, like labels, and dates are seconds since 1970. An empty cell is NaN, ""
    or an empty list.
    """

    _has_artifacts = False

    def __init__(self, name: str, cells: Cells, table: str) -> None:
        self.name, self.epochs, self._epoch = name, 0, 0
        self._table, self._length, self._cells = table, len(cells), cells.combine_chunks()
        self._numbers = as_numbers(self._cells)
        if self._numbers is not None and pa.types.is_floating(cells.type):
            self._numbers = self._numbers.astype(np.float32)

    def __iter__(self) -> Iterator[Any]:
        return (value for rows in spans(len(self)) for value in self[rows])

    @property
    def dtype(self) -> torch.dtype | type:
        """The torch dtype of its numbers, or else `str` or, for lists, `object`."""
        if self._numbers is None:
            return object if pa.types.is_nested(self._cells.type) else str
        return torch.from_numpy(self._numbers[:0].copy()).dtype

    def _count_empty(self, rows: Positions) -> int:
        return int(self._cells.take(rows).null_count) if self._cells.null_count else 0

    @property
    def _form(self) -> Output:
        return Output("utf8" if self._numbers is None else "tensor", str(self.dtype), ())

    def _take(self, rows: Positions, epoch: int, spans: Positions | None = None) -> Batch:
        if self._numbers is not None:
            return Batch(torch.from_numpy(self._numbers[rows]))
        empty: Any = str if self.dtype is str else list
        return Batch([value or empty() for value in self._cells.take(rows).to_pylist()])

    def _finish(self, values: Any) -> Any:
        return values


def as_numbers(cells: Cells) -> Array | None:
    """Return numbers, dates or truth values as an array, which is float64 if any is missing."""
    if pa.types.is_nested(cells.type) or pa.types.is_large_string(cells.type):
        return None
    if pa.types.is_timestamp(cells.type):
        return as_seconds(cells)
    return np.array(cells.cast(pa.float64(), safe=False) if cells.null_count else cells)
