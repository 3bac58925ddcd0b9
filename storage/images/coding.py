"""Turn pixels into a file that gives just those pixels back, and decode such a file."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin

from tensorprep.storage.images import ImageFile
from tensorprep.storage.images.profiles import in_srgb
from tensorprep.storage.keys import Array

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_START_OF_SCAN, _COMMENT = 0xDA, 0xFE
# Of a JPEG's application segments, only these say how to decode it.
_COLOUR_SEGMENTS = (b"JFIF\0", b"Adobe")
_PROFILE_SEGMENT = b"ICC_PROFILE\0"


def encoded(pixels: Array, original: bytes) -> ImageFile:
    """Return the original JPEG if that gives these very pixels, and otherwise a PNG of them."""
    with suppress(
        OSError, SyntaxError, ValueError, IndexError, struct.error
    ):  # the file needs a repair to open
        for jpeg in _bare_jpegs(original):
            if np.array_equal(decoded(jpeg), pixels):
                return ImageFile.of(jpeg, pixels.shape)
    Image.fromarray(pixels.transpose(1, 2, 0)).save(png := io.BytesIO(), "PNG", compress_level=1)
    return ImageFile.of(png.getvalue(), pixels.shape)


def decoded(content: bytes) -> Array:
    """Return a stored file's pixels, upright and in sRGB, as uint8 [3, H, W]."""
    # `Image.open` would refuse a large picture that `load` has accepted.
    is_jpeg = content.startswith(_JPEG_START)
    kind = JpegImagePlugin.JpegImageFile if is_jpeg else PngImagePlugin.PngImageFile
    ImageOps.exif_transpose(image := kind(io.BytesIO(content)), in_place=True)
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(in_srgb(image, rgb)).transpose(2, 0, 1)


def _bare_jpegs(content: bytes) -> Iterator[bytes]:
    """Yield a JPEG with its colour profile, and then without.

    Of its other metadata, which may tell where it was taken, only the orientation stays.
    """
    if not content.startswith(_JPEG_START):
        return
    segments, at = [], len(_JPEG_START)
    while content[at + 1] != _START_OF_SCAN:
        end = at + 2 + int.from_bytes(content[at + 2 : at + 4])
        segments.append(content[at:end])
        at = end
    scan = content[at : content.index(_JPEG_END, at) + 2]  # a phone may append a video
    start = _JPEG_START + _orientation_segment(content)
    for kept in ((*_COLOUR_SEGMENTS, _PROFILE_SEGMENT), _COLOUR_SEGMENTS):
        needed = (s for s in segments if not _is_metadata(s[1]) or s[4:].startswith(kept))
        yield b"".join([start, *needed, scan])


def _is_metadata(marker: int) -> bool:
    return marker >> 4 == 0xE or marker == _COMMENT


def _orientation_segment(jpeg: bytes) -> bytes:
    tag, exif = ExifTags.Base.Orientation, Image.Exif()
    if (turn := JpegImagePlugin.JpegImageFile(io.BytesIO(jpeg)).getexif().get(tag)) not in range(
        2, 9
    ):
        return b""
    exif[tag] = round(float(turn or 0))  # a camera may write a fraction
    return b"\xff\xe1" + (len(tags := exif.tobytes()) + 2).to_bytes(2) + tags
