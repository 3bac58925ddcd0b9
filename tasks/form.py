"""What is known of a column's rows before they are computed."""

import math
from dataclasses import dataclass

import numpy as np

TEXT, BYTES = "text", "bytes"
VARIES = -1
_TYPICAL_TEXT_BYTES = 256


@dataclass(frozen=True)
class Form:
    """Of one row. None is unknown. A side may be VARIES, or 0 in an image yet to be sized."""

    dtype: str | None = None  # a name of torch's, TEXT or BYTES
    shape: list[int] | None = None
    columns: list[list[str]] | None = None  # each name and type, if it holds a table's raw cells
    resized: bool = False  # whether `load` has given images their size
    listed: bool = False  # users get a list, even where all rows have one shape
    typical_bytes: int = 0  # if the shape does not tell

    @property
    def has_any_size(self) -> bool:
        return 0 in (self.shape or ())

    @property
    def nbytes(self) -> int:
        """About; 0 if unknown."""
        if self.dtype == TEXT:
            return max(self.typical_bytes, _TYPICAL_TEXT_BYTES)
        if self.dtype in (None, BYTES) or self.shape is None or VARIES in self.shape:
            return self.typical_bytes
        return math.prod(self.shape) * np.dtype(str(self.dtype).replace("bfloat", "float")).itemsize

    def __str__(self) -> str:
        if self.dtype in (TEXT, BYTES):
            return "a text" if self.dtype == TEXT else "bytes"
        sides = ", ".join("?" if side == VARIES else str(side) for side in self.shape or ())
        return f"{self.dtype}[{sides.replace(', 0, 0', ', H, W')}]"
