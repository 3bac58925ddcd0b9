"""Turn an image file's bytes into the 8-bit RGB picture that a viewer would show."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from tensorprep.tasks.sources.image_files import BAD_CONTENT, open_image, sniff

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_BIT_DEPTH_AT = 24


class BadImageError(Exception):
    """The content is at fault; the message says how."""


def decode(content: bytes, name: str, enough: int) -> tuple[Image.Image, tuple[int, int]]:
    """The first frame, upright, and its full size.

    A large JPEG is decoded at a reduced scale that leaves each side at least `enough` pixels.
    """
    image_format = sniff(content[:64])
    if image_format is None:
        raise BadImageError("it is not an image in a supported format")
    try:
        image = open_image(io.BytesIO(content), image_format, name)
        full_size = image.size
        is_reduced = image_format == "JPEG" and image.draft(None, (enough, enough))
        with _truncation_is_an_error():
            image.load()
            upright = to_rgb(image, content)
        width, height = full_size if is_reduced else upright.size
        turn = _orientation(image)
    except BAD_CONTENT as error:
        if "truncated" in str(error).lower():
            raise BadImageError(f"the {image_format} is truncated") from error
        raise BadImageError(f"the {image_format} cannot be decoded: {error}") from error
    if turn in _TURNS:
        upright = upright.transpose(_TURNS[turn])
    return upright, (height, width) if turn in (5, 6, 7, 8) else (width, height)


def _orientation(image: Image.Image) -> Any:
    # Read after loading: the TIFF and HEIC decoders turn the picture and clear the tag.
    with suppress(*BAD_CONTENT):  # broken metadata is no reason to lose a photo
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def to_rgb(image: Image.Image, content: bytes = b"") -> Image.Image:
    clear = image.info.get("transparency")
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        values = np.asarray(image)
        grey = _to_8_bits(values, image)
        return Image.fromarray(np.where(values == clear, np.uint8(255), grey)).convert("RGB")
    if content and image.format == "PNG" and clear is not None and image.mode in ("L", "RGB"):
        return _whiten_colour(image, clear, content)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(values: np.ndarray[Any, Any], image: Image.Image) -> np.ndarray[Any, Any]:
    """Pillow's own conversion would clip at 255."""
    tags = getattr(image, "tag_v2", {})
    bits = min(tags.get(ExifTags.Base.BitsPerSample, (16,))[0], 16)
    top = 1 if image.mode == "F" else 2**bits - 1
    if not (values.min() >= 0 and values.max() <= top):
        raise BadImageError(
            f"its values run from {values.min():g} to {values.max():g}, outside 0 to {top}, "
            "so their scale is unknown"
        )
    grey = np.rint(values * np.float32(255 / top)).astype(np.uint8)
    white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return np.asarray(255 - grey if white_is_zero else grey)


def _whiten_colour(image: Image.Image, clear: Any, content: bytes) -> Image.Image:
    """A PNG names its transparent colour at the file's bit depth, not at the decoded one."""
    depth = content[_PNG_BIT_DEPTH_AT]
    values = np.atleast_3d(np.asarray(image))
    if depth == 16:
        low_bytes = open_image(io.BytesIO(content), "PNG", "")
        low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
        is_clear = values.astype(np.uint16) << 8 | np.asarray(low_bytes) == clear
    else:
        is_clear = values // (255 // (2**depth - 1)) == clear
    rgb = np.array(image.convert("RGB"))
    rgb[is_clear.all(axis=2)] = 255
    return Image.fromarray(rgb)


_lock = threading.Lock()
_suspended_settings: list[bool] = []


@contextmanager
def _truncation_is_an_error() -> Iterator[None]:
    """Many training scripts tell Pillow, process-wide, to fill in truncated files."""
    with _lock:
        _suspended_settings.append(ImageFile.LOAD_TRUNCATED_IMAGES)
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        yield
    finally:
        with _lock:
            ImageFile.LOAD_TRUNCATED_IMAGES = _suspended_settings.pop()
