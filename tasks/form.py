"""What is known of a column's rows before they are computed."""

import math
from dataclasses import dataclass

import numpy as np

TEXT = "text"
_TYPICAL_TEXT_BYTES = 256


@dataclass(frozen=True)
class Form:
    """Of one row. None is unknown, and a side of 0 differs from row to row."""

    dtype: str | None = None  # a name of torch's, or TEXT
    shape: list[int] | None = None
    columns: list[list[str]] | None = None  # each name and type, if it holds a table's raw cells
    resized: bool = False  # whether `load` has given images their size

    @property
    def has_any_size(self) -> bool:
        return 0 in (self.shape or ())

    @property
    def nbytes(self) -> int:
        """About; 0 if unknown."""
        if self.dtype == TEXT:
            return _TYPICAL_TEXT_BYTES
        if self.dtype is None or self.shape is None:
            return 0
        return math.prod(self.shape) * np.dtype(self.dtype.replace("bfloat", "float")).itemsize
