"""Arrays as a field: rows of one shape, or a .npy file for each row."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Values
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import Dense, as_dtype, dtype_name, to_array
from tensorprep.tasks.core.codec import Codec, require_batch
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.samples import Samples

# NumPy has no bfloat16, so its bits travel as integers that say what they are.
BFLOAT16 = np.dtype("int16", metadata={"torch": "bfloat16"})


class ArrayCodec(Codec):
    """Decodes samples that are the rows of one array. Images get their channels first."""

    name = description = "arrays"
    default_steps = ("load", "normalise")
    hashes_samples = False  # its scan's `read` checks them, many at a time

    @property
    def form(self) -> Form:
        shape, layout = self.schema["shape"], self.schema["layout"]
        if layout == "hwc":
            shape = [shape[2], *shape[:2]]
        return Form(self.schema["dtype"], [1, *shape] if layout == "hw" or not shape else shape)

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        if isinstance(given, list | tuple) and not self.is_from_old_release:
            given = [*map(self._shown, given)]
        rows, dtype, shape = as_array(as_rows(given)[:]), self.schema["dtype"], self.schema["shape"]
        if list(rows.shape[1:]) != shape:
            raise UsageError(f"Rows must have the shape {shape}, not {list(rows.shape[1:])}.")
        if dtype_of(rows) == dtype:
            return rows
        # uint8 is scaled to 0..1 and nothing else is, so it cannot be converted without a guess.
        if dtype in ("float32", "float64") and dtype_of(rows) not in ("uint8", "bfloat16"):
            return rows.astype(dtype)
        raise UsageError(f"Rows must be {dtype}, as the source's are, not {dtype_of(rows)}.")

    def _shown(self, sample: Any) -> Any:
        """Return a PIL image as a run would have stored it, and any other sample as it is."""
        from PIL import Image, ImageOps

        from tensorprep.tasks.codecs.images.decode import as_shown

        if not isinstance(sample, Image.Image):
            return sample
        if sample.mode != "L" and self.schema["shape"][-1:] != [3]:  # the source was no pictures
            return sample
        upright = ImageOps.exif_transpose(sample)
        return as_shown(upright, self.schema.get("bits"), profiles=self.profiles)

    def decode(self, samples: Samples) -> Dense:
        values, layout = cast(Array, samples), self.schema["layout"]
        if layout == "hwc":
            values = values.transpose(0, 3, 1, 2)
        elif layout == "hw" or values.ndim == 1:
            values = values[:, None]
        return as_dtype(values, self.schema["dtype"])


@dataclass
class LazyRows:
    """Stands for an array that would not fit in memory, and makes rows when they are asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[Positions], Array]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Positions) -> Array:
        return self.fetch(np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows)


def as_rows(value: Any) -> Array:
    """Return what `as_array` does, also for a sparse matrix and for numbers that are objects."""
    if isinstance(value, LazyRows):
        return cast(Array, value)
    if hasattr(value, "tocsr"):
        matrix = value.tocsr()
        return cast(Array, LazyRows(matrix.shape, matrix.dtype, lambda at: matrix[at].toarray()))
    array = as_array(value.to_dense() if hasattr(value, "is_sparse") else value)
    if array.dtype == object and array.size:
        with suppress(ValueError, TypeError):
            numbers = np.array(array.tolist())
            if numbers.dtype.kind not in "US":
                return numbers if numbers.dtype.kind in "biuf" else numbers.astype(float)
    return array


def as_array(value: Any) -> Array:
    """Return a tensor, an array or a list as an array, without a copy where possible."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    array = to_array(value.detach().cpu())
    return array.view(BFLOAT16) if dtype_name(value) == "bfloat16" else array


def dtype_of(array: Array) -> str:
    return "bfloat16" if array.dtype.metadata == BFLOAT16.metadata else str(array.dtype.name)


class NpyCodec(Codec):
    """Decodes a sample that is the content of a .npy file."""

    name, description = "npy", "arrays"
    default_steps = ("load",)

    @property
    def form(self) -> Form:
        return Form(self.schema["dtype"], self.schema["shape"])

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        arrays, (dtype, shape) = [*map(as_array, given)], (self.form.dtype, self.schema["shape"])
        for array in arrays:
            fits = array.ndim == len(shape) if VARIES in shape else list(array.shape) == shape
            if dtype_of(array) != dtype or not fits:
                raise UsageError(
                    f"Rows must be {self.form}, as the source's are, not "
                    f"{dtype_of(array)}{list(array.shape)}."
                )
        return [*map(as_npy, arrays)]

    def decode(self, samples: Samples) -> Values:
        rows = [np.load(io.BytesIO(file)) for file in cast(list[bytes], samples)]
        if VARIES in self.schema["shape"]:
            return Ragged.of([as_dtype(row, self.schema["dtype"]) for row in rows])
        return as_dtype(np.stack(rows), self.schema["dtype"])


def as_npy(array: Array) -> bytes:
    np.save(file := io.BytesIO(), array.view(array.dtype.str))  # without the dtype's metadata
    return file.getvalue()


def npy_schema(dtype: str, shapes: set[tuple[int, ...]]) -> dict[str, Any]:
    """Return the schema of arrays of one rank. If any shapes differ, all sides may vary."""
    shape = list(min(shapes, default=()))
    return {"dtype": dtype, "shape": shape if len(shapes) == 1 else [VARIES] * len(shape)}
