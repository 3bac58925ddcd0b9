"""A field with an array of its own for each row, so that their shapes may differ."""

import io
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tensorprep.errors import UsageError, explained
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.keys import Array, as_keys
from tensorprep.tasks.form import VARIES, Form
from tensorprep.tasks.sources.archives.opening import file_key, open_file
from tensorprep.tasks.sources.arrays.rows import as_array, dtype_of
from tensorprep.tasks.sources.base.codec import Codec, require_batch
from tensorprep.tasks.sources.base.scan import Samples, Scan, mean_size
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.images.reader import FileBytes
from tensorprep.tasks.sources.paths.files import File

if TYPE_CHECKING:
    from tensorprep.storage.batch import Values


class NpyCodec(Codec):
    """A sample is the content of a .npy file."""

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

    def decode(self, samples: Samples) -> "Values":
        import torch

        from tensorprep.storage.ragged import Ragged
        from tensorprep.storage.tensors import to_tensor

        rows = [to_tensor(np.load(io.BytesIO(file))) for file in cast(list[bytes], samples)]
        if self.schema["dtype"] == "bfloat16":
            rows = [row.view(torch.bfloat16) for row in rows]
        return Ragged.of(rows) if VARIES in self.schema["shape"] else torch.stack(rows)


def as_npy(array: Array) -> bytes:
    np.save(file := io.BytesIO(), array.view(array.dtype.str))  # without the dtype's metadata
    return file.getvalue()


def npy_schema(dtype: str, shapes: set[tuple[int, ...]]) -> dict[str, Any]:
    shape = list(min(shapes, default=()))
    return {"dtype": dtype, "shape": shape if len(shapes) == 1 else [VARIES] * len(shape)}


def read_arrays(files: list[File], source: SourceSpec, index: Index) -> Scan:
    with (
        explained(f"read {source.path}"),
        FileMemo(index, "array headers", source.memo_name, _examine) as examine,
    ):
        examined = {file: examine(file.path, file.status) for file in files}
    found = {file: known for file, known in examined.items() if known}
    forms = {f"{dtype} of rank {len(shape)}": f.id for f, (_, dtype, shape) in found.items()}
    if len(forms) > 1:
        (one, first), (other, second), *_ = forms.items()
        raise UsageError(
            f"{first} is {one}, but {second} is {other}. Give them one dtype and rank."
        )
    dtype = next((dtype for _, dtype, _ in found.values()), "uint8")
    return Scan(
        NpyCodec.name,
        [file.id for file in found],
        as_keys(key for key, _, _ in found.values()),
        FileBytes([file.path for file in found]),
        schema=npy_schema(dtype, {shape for _, _, shape in found.values()}),
        typical_bytes=mean_size(found),
        rejected=[(f.id, "it is no whole .npy file of numbers") for f in files if f not in found],
    )


def _examine(path: str) -> tuple[bytes, str, tuple[int, ...]] | None:
    with suppress(ValueError, EOFError):
        is_member = not os.path.isfile(path)
        array = np.load(open_file(path)) if is_member else np.lib.format.open_memmap(path, "r")
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
            return file_key(path), array.dtype.name, array.shape
    return None
