"""Work on arrays a page at a time, and keep the large ones in temporary files.

The system can take a mapped file's memory back, so the number of rows is bounded by the disk.
"""

import io
import math
import operator
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from tensorprep.errors import explained
from tensorprep.storage.keys import Array, Positions, as_bytes

_ROW_BYTES = 256


def page_rows() -> int:
    """Return the rows in a page. Tests set a few, so that small data takes the paths of large."""
    return int(os.environ.get("TENSORPREP_PAGE_ROWS") or 2**16)


def block_bytes() -> int:
    """Return the size above which an array goes into a temporary file."""
    return page_rows() * _ROW_BYTES


def spans(count: int, size: int | None = None) -> Iterator[slice]:
    """Cut `count` rows into slices of `size`, by default a page.

    No rows give one empty slice, so that a result made from the slices still has its dtype.
    """
    size = size or page_rows()
    return (slice(start, min(start + size, count)) for start in range(0, count or 1, size))


class Pile:
    """Collects arrays with rows of one dtype and shape, and spills to a file when large."""

    def __init__(self, *parts: Array) -> None:
        self._held: list[Array] = []
        self._file: IO[bytes] | None = None
        self._rows = self._bytes = 0
        for part in parts:
            self.add(part)

    def __len__(self) -> int:
        return self._rows

    def __reduce__(self) -> Any:
        return Pile, (self.array(),) if self._held else ()

    def add(self, part: Array) -> None:
        self._held.append(part)
        self._rows, self._bytes = self._rows + len(part), self._bytes + part.nbytes
        if self._bytes > block_bytes():
            with _explained():
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.writelines(as_bytes(each).data for each in self._held)
                self._file.flush()
            self._held = [np.empty((0, *part.shape[1:]), part.dtype)]

    def array(self) -> Array:
        first = self._held[0]
        if self._file is None:
            return np.concatenate(self._held) if len(self._held) > 1 else first
        return np.asarray(np.memmap(self._file, first.dtype, "r", 0, (len(self), *first.shape[1:])))


class Sink(io.RawIOBase):
    """A file to write to, whose bytes go onto a pile."""

    def __init__(self) -> None:
        self.pile = Pile()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self.pile.add(np.frombuffer(bytes(content), np.uint8))
        return len(content)


def joined(parts: Iterable[Array]) -> Array:
    """Concatenate arrays, in a temporary file if the result is large."""
    pile = Pile()
    for part in parts:
        pile.add(part)
    return pile.array()


def by_page(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply a row-wise function to the arrays a page at a time, and join the results."""
    return joined(function(*(array[rows] for array in arrays)) for rows in spans(len(arrays[0])))


def empty(shape: tuple[int, ...], dtype: DTypeLike, order: Literal["C", "F"] = "C") -> Array:
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) <= block_bytes():
        return np.empty(shape, dtype, order)
    with _explained(), tempfile.TemporaryFile() as file:
        # Not a sparse file, since a full disk would then kill the process.
        file.writelines(bytes(part.stop - part.start) for part in spans(size, 2**20))
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+", 0, shape, order))


def filled(count: int, value: int) -> Positions:
    """Return `count` copies of a value. A large result takes no memory, and is read-only."""
    return np.full(count, value) if count <= page_rows() else np.broadcast_to(value, count)


def counting(count: int) -> Positions:
    return joined(np.arange(rows.start, rows.stop) for rows in spans(count))


def where(mask: Array) -> Positions:
    return joined(np.flatnonzero(mask[rows]) + rows.start for rows in spans(len(mask)))


def picked(array: Array, chosen: Array | slice) -> Array:
    """Return `array[chosen]`. Many consecutive rows come as a read-only view, not as a copy."""
    if isinstance(chosen, slice) or len(chosen) <= page_rows():
        return array[chosen]
    if chosen.dtype == bool:
        return _frozen(array[:]) if chosen.all() else by_page(operator.getitem, array, chosen)
    if not array.strides[0]:
        return np.broadcast_to(array[0], (len(chosen), *array.shape[1:]))
    if chosen[0] >= 0 and is_run(chosen):
        return _frozen(array[chosen[0] : chosen[-1] + 1])
    return by_page(array.__getitem__, chosen)


def is_run(positions: Positions) -> bool:
    """Whether the positions are consecutive, such as 4, 5, 6."""
    has_length = len(positions) and positions[-1] - positions[0] == len(positions) - 1
    return bool(has_length and (positions[1:] > positions[:-1]).all())


def _frozen(view: Array) -> Array:
    view.flags.writeable = False
    return view


def _explained() -> Any:
    return explained(f"write a temporary file in {tempfile.gettempdir()} (TMPDIR)")
