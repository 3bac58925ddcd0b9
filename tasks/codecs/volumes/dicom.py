"""Read DICOM slices, and stack a series of them. Nothing here returns a patient's name or id."""

import re
import struct
import zlib
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array, content_key
from tensorprep.tasks.codecs.library import volume_library
from tensorprep.tasks.codecs.volumes.grid import Grid, require_small

DICOM_SUFFIXES = frozenset({".dcm", ".dicom", ".ima"})
SEVERAL_FRAMES = "its file holds several frames; convert it to NIfTI, as dcm2niix does"
_MARK, _MARK_AT = b"DICM", 128
_MOST_OFFSET = 0.1  # of a slice from where even steps would put it, in steps
_PSEUDONYM_BYTES = 2  # so short that very many ids give each, and none can be worked out
_SHORTEST_NAME = 4
_BROKEN = (ValueError, TypeError, EOFError, AttributeError, RuntimeError, struct.error, zlib.error)


class Slice(NamedTuple):
    """What a DICOM file's header says of its place in a series."""

    series: bytes  # a hash of its UID
    patient: bytes  # a pseudonym, or empty
    is_named_in_path: bool  # whether the file's path holds the patient's name or id
    compression: str  # the transfer syntax, if its pixels are compressed
    size: tuple[int, ...]  # columns and rows
    spacing: tuple[float, ...]  # along a row, and along a column
    directions: tuple[float, ...]  # of a row and of a column, in LPS
    position: tuple[float, ...]
    problem: str


def is_dicom(start: bytes) -> bool:
    """Return whether a file's first 132 bytes are those of DICOM."""
    return start[_MARK_AT:][: len(_MARK)] == _MARK


def slice_of(file: IO[bytes], path: str) -> Slice | None:
    """Read a file's header. Return None for what is no slice: a report, a scout, a DICOMDIR."""
    pydicom = volume_library("pydicom")
    try:
        header = pydicom.dcmread(file, stop_before_pixels=True)
        if "LOCALIZER" in (header.get("ImageType") or ()):
            return None
        if "Rows" in header:
            return _slice(header, path)
        kind = header.file_meta.get("MediaStorageSOPClassUID")
        if kind is None or "Image Storage" in kind.name:
            raise Reject("the file is cut short")
    except pydicom.errors.InvalidDicomError:
        raise Reject("the file is no DICOM file") from None
    except (*_BROKEN, OSError, pydicom.errors.BytesLengthException) as error:
        if getattr(error, "errno", None):  # the disk's fault, and not the file's
            raise
        raise Reject("its header is damaged") from None  # the error may quote the header
    return None


def _slice(header: Any, path: str) -> Slice:
    def numbers(name: str) -> tuple[float, ...]:
        return tuple(np.array(header.get(name) or (), float).ravel().tolist())

    patient, name = (str(header.get(tag) or "").strip() for tag in ("PatientID", "PatientName"))
    words = (word for word in (patient, *re.split(r"[\^ _]", name)) if len(word) >= _SHORTEST_NAME)
    spacing, directions = numbers("PixelSpacing")[::-1], numbers("ImageOrientationPatient")
    position, syntax, problem = (
        numbers("ImagePositionPatient"),
        header.file_meta.TransferSyntaxUID,
        "",
    )
    if int(header.get("NumberOfFrames") or 1) > 1:
        problem = SEVERAL_FRAMES
    elif header.get("SamplesPerPixel", 1) != 1:
        problem = "it is in colour, and so no scan's volume"
    elif [*map(len, (spacing, directions, position))] != [2, 6, 3]:
        problem = "its slices do not say where they lie, and so make no volume"
    return Slice(
        content_key(str(header.get("SeriesInstanceUID", "")).encode()),
        content_key((patient or name).encode())[:_PSEUDONYM_BYTES] if patient or name else b"",
        any(word.casefold() in path.casefold() for word in words),
        str(syntax) if syntax.is_compressed else "",
        (int(header.Columns), int(header.Rows)),
        spacing,
        directions,
        position,
        problem,
    )


def stack(slices: Sequence[Slice]) -> tuple[list[int], Grid]:
    """Return the order of a series' slices and its grid. Reject it unless it has even steps."""
    first = slices[0]
    if problem := next((each.problem for each in slices if each.problem), None):
        raise Reject(problem)
    if len(slices) < 2:
        raise Reject("its series has a single slice, which is no volume")
    forms = np.array([(*each.size, *each.spacing, *each.directions) for each in slices])
    if not np.allclose(forms, forms[0], 0, 1e-3):
        raise Reject("its slices differ in size or direction; take out any localiser")
    require_small(len(slices), first.size, "cut it into parts")
    _require_decoders({each.compression for each in slices} - {""})
    directions = np.reshape(first.directions, (2, 3))
    positions = np.array([each.position for each in slices])
    order = np.argsort(depths := positions @ np.cross(*directions))
    steps, step = (
        np.diff(depths[order]),
        (positions[order[-1]] - positions[order[0]]) / (len(order) - 1),
    )
    if steps.min() < 1e-3:
        raise Reject("several slices lie in one place, as echoes or times do; put each in a folder")
    even = positions[order[0]] + np.arange(len(order))[:, None] * step
    if np.linalg.norm(positions[order] - even, axis=1).max() > _MOST_OFFSET * np.linalg.norm(step):
        raise Reject(
            f"its slices are unevenly spaced, {steps.min():.3g} to {steps.max():.3g} mm apart; "
            "add any that are missing"
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack([*(directions * np.c_[[*first.spacing]]), step, even[0]])
    return order.tolist(), Grid.of([*first.size, len(order)], np.diag([-1, -1, 1, 1]) @ affine)


def _require_decoders(syntaxes: set[str]) -> None:
    for syntax in sorted(syntaxes):
        pydicom = volume_library("pydicom")
        try:
            is_known = pydicom.pixels.get_decoder(syntax).is_available
        except NotImplementedError:
            is_known = False
        if not is_known:
            raise Reject(
                f"its pixels are compressed as {pydicom.uid.UID(syntax).name}; to read that, "
                "pip install python-gdcm"
            )


def read_slice(file: IO[bytes]) -> Array:
    """Return a slice as [columns, rows], with its own rescale slope and intercept applied."""
    pydicom = volume_library("pydicom")
    try:
        content = pydicom.dcmread(file)
        return np.asarray(pydicom.pixels.apply_modality_lut(content.pixel_array, content).T)
    except _BROKEN as error:
        raise Reject(f"a slice's pixels cannot be decoded: {str(error).splitlines()[0]}") from None
