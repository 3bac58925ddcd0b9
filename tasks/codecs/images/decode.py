"""Turn an image file's bytes into the 8-bit RGB picture that a viewer would show."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from tensorprep.errors import Reject
from tensorprep.storage.images.profiles import in_srgb, transform_of
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.images.depth import PNG_BIT_DEPTH_AT, deep_png_values, is_deep_png
from tensorprep.tasks.codecs.images.formats import BAD_CONTENT, open_image, sniff
from tensorprep.tasks.codecs.images.tiffs import tiff_bands, tiff_header
from tensorprep.tasks.codecs.images.traits import DEEP, MANY_BANDS, NOT_COLOURS, PLAIN_BANDS

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_JPEG_END = b"\xff\xd9"


class BadImageError(Reject):
    """An image file's content cannot be decoded. The message says why."""


def decode(
    content: bytes,
    name: str,
    enough: int,
    *,
    bands: list[int] | None = None,
    bits: int | None = None,
    profiles: bool = False,
) -> tuple[Image.Image, tuple[int, int]]:
    """Return the first frame, upright, and its full size.

    A large JPEG is decoded at a reduced scale that leaves each side at least `enough` pixels.
    """
    image_format = sniff(content[:64])
    if image_format is None:
        raise BadImageError("it is not an image in a supported format")
    try:
        with truncation_is_an_error():
            if image_format == "TIFF" and (chosen := _bands_to_read(content, bands, bits)):
                upright, turn = _of_bands(content, name, chosen, bits)
                width, height = upright.size
            else:
                image, full_size = _loaded(content, image_format, name, enough)
                turn = orientation(image)
                if bands and (image_format, image.mode) == ("PNG", "RGBA"):
                    image = Image.merge("RGB", [image.getchannel(b - 1) for b in (bands * 3)[:3]])
                upright = to_rgb(image, content, bits)
                upright = in_srgb(image, upright) if profiles else upright
                width, height = full_size if image_format == "JPEG" else upright.size
    except BAD_CONTENT as error:
        if "truncated" in str(error).lower():
            raise BadImageError(f"the {image_format} is truncated") from error
        raise BadImageError(f"the {image_format} cannot be decoded: {error}") from error
    if turn in _TURNS:
        upright = upright.transpose(_TURNS[turn])
    return upright, (height, width) if turn in (5, 6, 7, 8) else (width, height)


def _loaded(
    content: bytes, image_format: str, name: str, enough: int
) -> tuple[Image.Image, tuple[int, int]]:
    image = open_image(io.BytesIO(content), image_format, name)
    full_size, profile = image.size, image.info.get("icc_profile")
    if image_format == "JPEG":
        image.draft(None, (enough, enough))
    try:
        image.load()
    except OSError:
        if image_format != "JPEG" or content.endswith(_JPEG_END) or not _lacks_only_end(content):
            raise
        return _loaded(content + _JPEG_END, image_format, name, enough)
    image.info["icc_profile"] = profile  # the row's key knows of none that follows the pixels
    return image, full_size


def _lacks_only_end(jpeg: bytes) -> bool:
    """Return whether a JPEG has all its pixels, so that no padding before its end changes any."""
    padded = (jpeg.removesuffix(b"\xff") + pad * 64 + _JPEG_END for pad in (b"", b"\x55", b"\xaa"))
    try:
        return len({open_image(io.BytesIO(one), "JPEG", "").tobytes() for one in padded}) == 1
    except BAD_CONTENT:
        return False


def _bands_to_read(tiff: bytes, bands: list[int] | None, bits: int | None) -> list[int] | None:
    """Return the bands to show as colours, or None if Pillow gives the right picture."""
    header = tiff_header(io.BytesIO(tiff))
    if bands and header.bands > 1:
        return bands
    if MANY_BANDS in header.traits:
        raise BadImageError(f"it has {header.bands} {NOT_COLOURS}")
    is_rescaled = bits and DEEP in header.traits and header.bands > 2
    return [1, 2, 3] if PLAIN_BANDS in header.traits or is_rescaled else None


def _of_bands(
    tiff: bytes, name: str, bands: list[int], bits: int | None
) -> tuple[Image.Image, int]:
    values, depth, turn = tiff_bands(io.BytesIO(tiff), name)
    chosen = np.stack([values[band - 1] for band in (bands * 3)[:3]], axis=-1)
    return Image.fromarray(_to_8_bits(chosen, depth, bits)), turn


def orientation(image: Image.Image) -> Any:
    """Return a loaded image's EXIF orientation, or None."""
    # Read after loading: the TIFF and HEIC decoders turn the picture and clear the tag.
    with suppress(*BAD_CONTENT):  # broken metadata is no reason to lose a photo
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def to_rgb(image: Image.Image, content: bytes = b"", bits: int | None = None) -> Image.Image:
    """Return an image as 8-bit RGB on white. Its file's `content` tells what Pillow has lost."""
    clear = image.info.get("transparency")
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        values, tags = np.asarray(image), getattr(image, "tag_v2", {})
        grey = _to_8_bits(values, tags.get(ExifTags.Base.BitsPerSample, (16,))[0], bits)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero
            grey = 255 - grey
        return Image.fromarray(np.where(values == clear, np.uint8(255), grey)).convert("RGB")
    if bits and is_deep_png(content):
        return Image.fromarray(_to_8_bits(deep_png_values(content), 16, bits))
    if content and image.format == "PNG" and clear is not None and image.mode in ("L", "RGB"):
        return _whiten_colour(image, clear, content)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def as_shown(image: Image.Image, bits: int | None, *, profiles: bool) -> Image.Image:
    """Return a PIL image in the colours that its file would give, unturned. Grey stays grey."""
    shown = image if image.mode == "L" else to_rgb(image, bits=bits)
    if profiles and transform_of(image):
        return in_srgb(image, shown.convert("RGB")).convert(shown.mode)
    return shown


def _to_8_bits(values: Array, depth: int, bits: int | None) -> Array:
    """Scale values of `depth` bits, of which `bits` are in use. Pillow would clip them at 255."""
    top = 1 if values.dtype.kind == "f" else 2 ** min(depth, bits or 16) - 1
    if not (values.min() >= 0 and values.max() <= top):
        raise BadImageError(
            f"its values run from {values.min():g} to {values.max():g}, outside 0 to {top}, "
            "so their scale is unknown"
        )
    return np.asarray(np.rint(values * np.float32(255 / top)), np.uint8)


def _whiten_colour(image: Image.Image, clear: Any, content: bytes) -> Image.Image:
    """Paint a PNG's transparent colour white. The file names that at its own bit depth."""
    if (depth := content[PNG_BIT_DEPTH_AT]) == 16:
        is_clear = deep_png_values(content) == clear
    else:
        is_clear = np.atleast_3d(np.asarray(image)) // (255 // (2**depth - 1)) == clear
    rgb = np.array(image.convert("RGB"))
    rgb[is_clear.all(axis=2)] = 255
    return Image.fromarray(rgb)


_lock = threading.Lock()
_suspended_settings: list[bool] = []


@contextmanager
def truncation_is_an_error() -> Iterator[None]:
    """Keep Pillow from filling in truncated files, as many training scripts tell it to."""
    with _lock:
        _suspended_settings.append(ImageFile.LOAD_TRUNCATED_IMAGES)
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        yield
    finally:
        with _lock:
            ImageFile.LOAD_TRUNCATED_IMAGES = _suspended_settings.pop()
