"""Rows as a person can look at them: pictures, texts or a few values."""

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array, Positions
from tensorprep.tasks.data.cells import clipped
from tensorprep.tasks.data.data import Data
from tensorprep.tasks.data.pictures import are_pictures, as_pixels, data_url, painter

_MAX_VALUES = 8
_BYTES_AT_ONCE = 2**24


class Samples:
    """Shows rows by their first stored column, which is the nearest to the source."""

    def __init__(self, data: Data) -> None:
        if not data.columns:
            raise UsageError(
                "A report is about the source's rows, and no column of theirs is stored."
            )
        self._data, self._column = data, data[data.columns[0]]
        self.are_texts, self.are_pictures = self._column.dtype is str, are_pictures(self._column)
        self.paint = painter(data)
        self._columns = data._step(self._column.name.partition(".")[0]).form.columns

    def texts(self, rows: Positions) -> list[str]:
        return list(self._column[rows])

    def small_pictures(self, side: int) -> Array:
        """Return every row as a grey picture, at most `side` pixels wide and high."""
        shape = self._column.shape
        if self._column._reads_as_list:
            each = (as_pixels(image[None]).float().mean(1) for image in self._column)
            return (
                torch.cat([adaptive_avg_pool2d(grey, (side, side)) for grey in each])
                .round()
                .byte()
                .numpy()
            )
        size, step = (
            (min(side, shape[2]), min(side, shape[3])),
            max(_BYTES_AT_ONCE // shape[1:].numel(), 1),
        )
        small = np.empty((shape[0], *size), np.uint8)
        for start in range(0, len(small), step):
            grey = as_pixels(self._column[start : start + step]).float().mean(1)
            small[start : start + step] = adaptive_avg_pool2d(grey, size).round().byte().numpy()
        return small

    def shown(self, row: int, side: int) -> dict[str, str]:
        if self.paint:
            return {"picture": data_url(self.paint(row, side))}
        value = self._column[row]
        if self._columns:  # a category is stored as a hash
            cells = zip(self._columns, value.tolist(), strict=True)
            numbers = [f"{name} {cell:g}" for (name, kind), cell in cells if kind == "number"]
            value = ", ".join(numbers[:_MAX_VALUES])
        return {"text": clipped(value)} if isinstance(value, str) else {}
