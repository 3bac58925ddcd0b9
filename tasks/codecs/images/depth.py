"""The full values of 16-bit images. Of colour ones, Pillow keeps only the upper 8 bits."""

import io
from contextlib import suppress

import numpy as np

from tensorprep.errors import TensorprepError
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.images.formats import BAD_CONTENT, open_image, sniff
from tensorprep.tasks.codecs.images.tiffs import tiff_bands, tiff_header

PNG_BIT_DEPTH_AT = 24
_OPAQUE_SHARE = 0.01  # of the pixels; a measurement hardly ever reaches its top
_DEEP_GREY_OR_RGB = (b"\x10\0", b"\x10\2")


def is_deep_png(start: bytes) -> bool:
    """Return whether a file begins like a grey or RGB PNG of 16 bits."""
    kind = start[PNG_BIT_DEPTH_AT : PNG_BIT_DEPTH_AT + 2]
    return sniff(start[:64]) == "PNG" and kind in _DEEP_GREY_OR_RGB


def deep_png_values(content: bytes) -> Array:
    """Return a PNG's 16-bit values. For colours, it is decoded once for each of their bytes."""
    high, low = (open_image(io.BytesIO(content), "PNG", "") for _ in range(2))
    if high.mode != "RGB":
        return np.asarray(high)
    low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
    return np.asarray(np.asarray(high, np.uint16) << 8 | np.asarray(low))


def bits_in_use(content: bytes) -> int:
    """Return the bits of a 16-bit PNG's or TIFF's highest value, or 0 if it is unreadable."""
    file = io.BytesIO(content)
    with suppress(TensorprepError, *BAD_CONTENT):
        if is_deep_png(content):
            values = deep_png_values(content)
        elif tiff_header(file).bands > 1:
            values = tiff_bands(file, "")[0][:3]
        else:
            values = np.asarray(open_image(file, "TIFF", ""))
        return int(values.max()).bit_length()
    return 0


def crisp_alpha(content: bytes) -> float:
    """Return the share of a TIFF's pixels that are opaque or clear, or 1 if it is unreadable."""
    with suppress(*BAD_CONTENT):
        alpha = np.asarray(open_image(io.BytesIO(content), "TIFF", "").convert("RGBA"))[..., 3]
        # A measurement is 0 where there is no data, so clear pixels alone prove nothing.
        return float(np.isin(alpha, (0, 255)).mean()) if (alpha == 255).any() else 0
    return 1


def looks_like_alpha(content: bytes) -> bool:
    """Return whether a PNG's fourth band is in part opaque, mostly clear, or an even fade."""
    with suppress(*BAD_CONTENT):
        alpha = np.asarray(open_image(io.BytesIO(content), "PNG", "").getchannel("A"), np.int16)
        bends = (np.abs(np.diff(alpha, 2, axis)).sum() / alpha.size for axis in (0, 1))
        is_crisp = (alpha == 255).mean() > _OPAQUE_SHARE or (alpha == 0).mean() > 0.5
        return bool(is_crisp or max(bends) < 1)
    return True
