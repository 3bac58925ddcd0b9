"""Read NIfTI files, in both versions, plain or compressed with gzip."""

import gzip
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.library import volume_library
from tensorprep.tasks.codecs.volumes.grid import Grid, require_small

NIFTI_SUFFIXES = frozenset({".nii", ".nii.gz"})
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and in a micron, by the header's code
_GZIP = b"\x1f\x8b"


def nifti_outline(file: IO[bytes]) -> tuple[Grid, int]:
    """Return a file's grid and its number of channels, from its header."""
    with _image(file) as (image, _):
        return _outline(image)


def read_nifti(file: IO[bytes]) -> Array:
    """Return a file's values as [C, X, Y, Z], scaled as its header says."""
    with _image(file) as (image, stream):
        grid, channels = _outline(image)
        values = np.asarray(image.dataobj).copy("K")  # nibabel may only have mapped it
        stream.read(1)  # at its end, gzip compares the checksum
    return np.moveaxis(values.reshape((*grid.shape, channels), order="F"), -1, 0)


@contextmanager
def _image(file: IO[bytes]) -> Iterator[tuple[Any, IO[bytes]]]:
    nibabel, is_packed = volume_library("nibabel"), file.read(2) == _GZIP
    file.seek(0)
    stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file
    errors = nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError
    try:
        start = stream.read(540)
        kinds = nibabel.Nifti1Image, nibabel.Nifti2Image
        if not (kind := next((k for k in kinds if k.header_class.may_contain_header(start)), None)):
            raise Reject("the file is no NIfTI volume")
        stream.seek(0)
        yield kind.from_stream(stream), stream
    except (*errors, EOFError, ValueError, OSError, zlib.error) as error:
        if getattr(error, "errno", None):  # the disk's fault, and not the file's
            raise
        raise Reject(f"the file is damaged or cut short: {str(error).splitlines()[0]}") from error


def _outline(image: Any) -> tuple[Grid, int]:
    if image.get_data_dtype().kind not in "iuf":
        raise Reject("its voxels are colours or complex numbers; save each part as a channel")
    if min(image.shape) < 1:
        raise Reject("it has no voxels")
    shape, channels = (*image.shape, 1, 1)[:3], math.prod(image.shape[3:])
    require_small(channels, shape, "cut it into parts")
    unit = _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1.0)
    return Grid.of(shape, np.diag([unit, unit, unit, 1]) @ image.affine), channels
