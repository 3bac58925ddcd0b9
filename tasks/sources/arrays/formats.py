"""Open an array file of any format by its content, mapping it instead of reading it."""

import io
import math
import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from tensorprep.errors import UsageError, explained
from tensorprep.storage.backend.files import uncompressed
from tensorprep.storage.format.ptfile import data_start
from tensorprep.storage.keys import Array, as_keys
from tensorprep.tasks.codecs.arrays import NpyCodec, npy_schema
from tensorprep.tasks.core.files.listing import File, mean_size
from tensorprep.tasks.core.files.opening import file_key, on_disk, open_file, read_file, reading
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec

if TYPE_CHECKING:
    pass


_IDX_DTYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_arrays(path: str, *, trust: bool) -> Any:
    """Return an array, or whatever nesting of arrays the file holds."""
    with explained(f"read {path}"), reading(path), open_file(path) as file:
        content = uncompressed(file)
        start = content.read(6)
        content.seek(0)
        if start == b"\x93NUMPY":
            return _npy(file if content is file else _spooled(content), path, trust)
        if len(start) == 6 and start[:2] == b"\0\0" and start[2] in _IDX_DTYPES:
            return _idx(file if content is file else _spooled(content))
        if start[:2] == b"PK" and content is file:
            with zipfile.ZipFile(file) as archive:
                if all(name.endswith(".npy") for name in archive.namelist()):
                    return _sparse(path, _npz(archive, file, path, trust))
        if start == b"MATLAB" and content is file:
            return _matlab(file, path)
        if start[:4] in _TIFF_STARTS:
            from tensorprep.tasks.codecs.images.tiffs import tiff_bands

            return tiff_bands(content, path)[0]
        if start[:2] != b"PK" and start[:1] != b"\x80":
            raise ValueError("it is not a .pt, .npy, .npz, .mat, TIFF or IDX file")
    from tensorprep.storage.tensor_files.saving import load

    with on_disk(path) as local:
        if os.path.isfile(local):
            return load(local, trust=trust, mmap=True)
    return load(io.BytesIO(read_file(path)), trust=trust)


def _sparse(path: str, arrays: dict[str, Any]) -> Any:
    """Return the sparse matrix whose parts these arrays are, or else the arrays."""
    if not {"format", "shape", "data"} <= arrays.keys():
        return arrays
    import scipy.sparse

    return scipy.sparse.load_npz(io.BytesIO(read_file(path)))


def _matlab(file: IO[bytes], path: str) -> dict[str, Any]:
    import scipy.io

    try:
        variables = scipy.io.loadmat(file, simplify_cells=True)
    except NotImplementedError:
        raise UsageError(
            f"{path} is in MATLAB's format 7.3, which is HDF5. Save it with `-v7`, or as .npz."
        ) from None
    except (OSError, TypeError, IndexError, scipy.io.matlab.MatReadError) as error:
        raise ValueError(f"it is not a whole MATLAB file ({error})") from error
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _spooled(content: IO[bytes]) -> IO[bytes]:
    spool = tempfile.TemporaryFile()  # noqa: SIM115  (a mapping outlives it)
    shutil.copyfileobj(content, spool)
    spool.seek(0)
    return spool


def _mapped(file: IO[bytes], dtype: Any, shape: tuple[int, ...], fortran: bool = False) -> Array:
    start, size = file.tell(), math.prod(shape) * np.dtype(dtype).itemsize
    if start + size > file.seek(0, 2):
        raise ValueError(f"it is cut short of the {list(shape)} values that it announces")
    if not size:
        return np.empty(shape, dtype)
    order: Any = "F" if fortran else "C"
    try:
        return np.asarray(np.memmap(file, dtype, "r", start, shape, order))
    except io.UnsupportedOperation:  # a member of an archive
        file.seek(start)
        return np.frombuffer(file.read(size), dtype).reshape(shape, order=order)


def _idx(file: IO[bytes]) -> Array:
    _, code, axes = struct.unpack(">HBB", file.read(4))
    return _mapped(file, _IDX_DTYPES[code], struct.unpack(f">{axes}I", file.read(4 * axes)))


def _npy(file: IO[bytes], path: str, trust: bool) -> Any:
    formats, start = np.lib.format, file.tell()
    is_old = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if is_old else formats.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if not dtype.hasobject:
        return _mapped(file, dtype, shape, fortran)
    if not trust:
        raise UsageError(
            f"{path} holds Python objects, and loading them could run code. Save plain arrays "
            "or, if you trust the file, set `trust: true` on the source."
        )
    file.seek(start)
    objects = formats.read_array(file, allow_pickle=True)
    return objects if objects.ndim else objects.item()


def _npz(archive: zipfile.ZipFile, file: IO[bytes], path: str, trust: bool) -> dict[str, Any]:
    arrays = {}
    for member in archive.infolist():
        if member.compress_type == zipfile.ZIP_STORED:
            file.seek(data_start(file, member))
            content = file
        else:
            content = _spooled(archive.open(member))
        arrays[member.filename.removesuffix(".npy")] = _npy(content, path, trust)
    return arrays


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
