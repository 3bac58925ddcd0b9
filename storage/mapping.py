"""Map artifacts into memory, and copy rows out of many of them at once."""

import ctypes
import math
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import numpy as np

from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.format.artifact import Layout
from tensorprep.storage.format.outputs import (
    IMAGE_FILES,
    TARGETS,
    group_of,
    holds_records,
    output_names,
    outputs_of,
    path_of,
)
from tensorprep.storage.images import ImageFile
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.records import Record
from tensorprep.storage.tensors import Dense, as_dtype, to_tensor

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Mapping:
    """Read-only memory that is unmapped once no array views it."""

    def __init__(self, address: int, size: int) -> None:
        form = {"shape": (size,), "typestr": "|u1", "data": (address, True)}
        self.__array_interface__ = {"version": 3, **form}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_file(path: Path, size: int) -> Array:
    """Map a file into memory. Python's mmap would hold it open, and a column may have thousands."""
    with path.open("rb", buffering=0) as file:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)
    if address == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return np.asarray(_Mapping(address, size))


def arrays_in(content: Array, layout: Layout) -> dict[str, Array]:
    """Return views of the tensors in an artifact's bytes, by their paths."""
    return {
        name: np.ndarray(shape, "int16" if dtype == "bfloat16" else dtype, content, start)
        for name, (dtype, shape, start) in layout.items()
    }


class Gatherer:
    """Copies rows out of some artifacts of one step: all their values, or one `output`."""

    def __init__(self, layout: Layout, files: int, output: str | None = None) -> None:
        outputs = outputs_of(layout)
        self._part = output if holds_records(layout) else None  # of each record
        output = None if self._part else output
        self._chosen, group = path_of(output), group_of(output, output_names(layout))
        self._group = {name: path_of(full) for name, full in group.items()}
        wanted = {self._chosen, TARGETS, *self._group.values()}
        self._outputs = {path: form for path, form in outputs.items() if path in wanted}
        self._is_encoded = IMAGE_FILES in layout
        self._fixed: dict[str, Scattered] = defaultdict(lambda: Scattered(files))
        self._flat: dict[str, dict[int, Array]] = defaultdict(dict)

    def add(self, file: int, arrays: Mapping[str, Array]) -> None:
        for path, output in self._outputs.items():
            if output.kind == "tensor":
                self._fixed[path].add(file, arrays[path])
                continue
            offsets = arrays[f"{path}.offsets"]
            self._flat[path][file] = arrays[
                IMAGE_FILES if self._is_encoded else f"{path}.{output.kind}"
            ]
            self._fixed[f"{path}.starts"].add(file, offsets[:-1])
            self._fixed[f"{path}.ends"].add(file, offsets[1:])
            if output.kind == "values":
                self._fixed[f"{path}.shapes"].add(file, arrays[f"{path}.shapes"])

    def take(self, files: Positions, rows: Positions, spans: Positions | None = None) -> Batch:
        """Copy the rows at those offsets of those files.

        `spans` has a start and an end within each ragged row, if only that part is wanted.
        """
        found = {path: self._values(path, files, rows, spans) for path in self._outputs}
        targets = to_tensor(cast(Dense, found.pop(TARGETS))) if TARGETS in found else None
        if self._chosen in found:
            return Batch(found[self._chosen], targets)
        return Batch({name: found[path] for name, path in self._group.items()}, targets)

    def view(self, file: int, row: int) -> Array | None:
        """Return one row as a read-only view of its artifact, or None if it is stored encoded."""
        path = self._chosen
        if self._outputs[path].kind == "tensor":
            return self._fixed[path].view(file, row)
        if self._is_encoded:
            return None
        start, end, shape = (
            self._fixed[f"{path}.{part}"].view(file, row) for part in ("starts", "ends", "shapes")
        )
        return self._flat[path][file][start:end].reshape(shape)

    def _values(
        self, path: str, files: Positions, rows: Positions, spans: Positions | None
    ) -> Values:
        def part(name: str) -> Array:
            return self._fixed[f"{path}{name}"].take(files, rows)

        output = self._outputs[path]
        if output.kind == "tensor":
            return as_dtype(part(""), output.dtype)
        flat, starts = self._flat[path], part(".starts")
        bounds = (starts, part(".ends")) if spans is None else starts + spans.T
        places = zip(files.tolist(), bounds[0].tolist(), bounds[1].tolist(), strict=True)
        pieces = [flat[file][start:end] for file, start, end in places]
        if output.kind == "utf8":
            return [str(piece.data, "utf-8") for piece in pieces]
        if output.kind == "bytes":
            return [piece.tobytes() for piece in pieces]
        if output.kind == "json":
            records = [Record(piece.tobytes()) for piece in pieces]
            return cast(Values, [r.part(self._part) for r in records] if self._part else records)
        if self._is_encoded and pieces:
            sized = zip(pieces, part(".shapes").tolist(), strict=True)
            return list[bytes](ImageFile.of(p.tobytes(), tuple(shape)) for p, shape in sized)
        wide = np.int64 if output.dtype == "int64" else None  # each file may have narrowed them
        values = np.concatenate(pieces or [next(iter(flat.values()))[:0]], dtype=wide)
        shapes = part(".shapes") if spans is None else np.diff(spans)
        return Ragged(to_tensor(as_dtype(values, output.dtype)), shapes)


class Scattered:
    """One array for each file, all with rows of one form, which can be indexed together."""

    def __init__(self, files: int) -> None:
        self._parts: dict[int, Array] = {}
        self._addresses = np.zeros(files, np.int64)
        self._window: tuple[Array, int] | None = None

    def add(self, file: int, part: Array) -> None:
        self._parts[file], self._addresses[file], self._window = part, part.ctypes.data, None

    def view(self, file: int, offset: int) -> Array:
        return cast(Array, self._parts[file][offset])

    def take(self, files: Positions, offsets: Positions) -> Array:
        """Copy the rows at those offsets. Each of their files must have been added."""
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
        """Return an array with a row at every byte from the lowest part to the highest.

        One indexing then reaches into all files, where a loop over them would take most of a
        loader's time. The gaps between the parts are not ours: only ever index it by `take`.
        """
        width = math.prod(first.shape[1:]) * first.itemsize
        start = min(part.ctypes.data for part in self._parts.values())
        span = max(part.ctypes.data + part.nbytes for part in self._parts.values()) - start
        if 0 < span * width < 2**62:
            form = {"shape": (span - width + 1,), "strides": (1,), "typestr": f"|V{width}"}
            interface = {"version": 3, "data": (start, True), **form}
            self._window = np.asarray(SimpleNamespace(__array_interface__=interface)), start
        return self._window
