"""Map artifacts into memory, and copy rows out of many of them at once."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tensorprep.storage.format.artifact import Layout
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.tensors import unpack_texts


def map_file(path: Path, size: int) -> Array:
    """Unlike Python's mmap, torch's holds no file open."""
    return torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8).numpy()


def arrays_in(content: Array, layout: Layout) -> dict[str, Array]:
    """The "data" and any "targets" in an artifact's bytes."""
    arrays = {
        name: np.ndarray(shape, "int16" if dtype == "bfloat16" else dtype, content, start)
        for name, (dtype, shape, start) in layout.items()
    }
    if "data" not in arrays:
        arrays["data"] = np.array(unpack_texts(arrays["data.utf8"], arrays["data.offsets"]), object)
    return {name: arrays[name] for name in ("data", "targets") if name in arrays}


class Scattered:
    """Arrays with rows of one form, by the number of their file."""

    def __init__(self, files: int) -> None:
        self._parts: dict[int, Array] = {}
        self._addresses = np.zeros(files, np.int64)
        self._window: tuple[Array, int] | None = None

    def add(self, file: int, part: Array) -> None:
        self._parts[file], self._addresses[file], self._window = part, part.ctypes.data, None

    def take(self, files: Positions, offsets: Positions) -> Array:
        """A copy of the rows, each of whose files must have been added."""
        first = next(iter(self._parts.values()))
        shape = (len(files), *first.shape[1:])
        if len(self._parts) == 1:
            return first.take(offsets, axis=0)
        if window := self._window or self._open_window(first):
            rows, start = window
            places = self._addresses[files] - start + offsets * rows.itemsize
            return np.asarray(rows[places]).view(first.dtype).reshape(shape)
        values = np.empty(shape, first.dtype)
        for file in np.unique(files).tolist():
            chosen = np.flatnonzero(files == file)
            values[chosen] = self._parts[file][offsets[chosen]]
        return values

    def _open_window(self, first: Array) -> tuple[Array, int] | None:
        """An array with a row at every byte from the lowest part to the highest.

        One indexing then reaches into all files, where a loop over them would take most of a
        loader's time. The gaps between the parts are not ours: only ever index it by `take`.
        """
        width = math.prod(first.shape[1:]) * first.itemsize
        start = min(part.ctypes.data for part in self._parts.values())
        span = max(part.ctypes.data + part.nbytes for part in self._parts.values()) - start
        if not first.dtype.hasobject and 0 < span * width < 2**62:
            form = {"shape": (span - width + 1,), "strides": (1,), "typestr": f"|V{width}"}
            interface = {"version": 3, "data": (start, True), **form}
            self._window = np.asarray(SimpleNamespace(__array_interface__=interface)), start
        return self._window
