"""A field with an array of its own for each row, so that their shapes may differ."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.keys import as_keys
from tensorprep.tasks.codecs.arrays import NpyCodec, npy_schema
from tensorprep.tasks.core.files.listing import File, mean_size
from tensorprep.tasks.core.files.opening import file_key, on_disk, open_file
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec

if TYPE_CHECKING:
    pass


def read_arrays(files: Sequence[File], source: SourceSpec, cache: PartCache) -> Scan:
    """Return a row for each .npy file."""
    examined = dict(zip(files, cache.read(_examine, files), strict=True))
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
    with suppress(ValueError, EOFError), on_disk(path) as local:
        is_plain = os.path.isfile(local)
        array = np.lib.format.open_memmap(local, "r") if is_plain else np.load(open_file(path))
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
            return file_key(path), array.dtype.name, array.shape
    return None
