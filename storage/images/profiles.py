"""Convert pictures with an ICC profile to sRGB, in which models have seen theirs."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MODES = {"L": "L", "LA": "L", "CMYK": "CMYK", "RGB": "RGB", "RGBA": "RGB", "P": "RGB", "PA": "RGB"}
_SAME_COLOUR = 4  # of 255, for the many profiles that are sRGB under another name


def transform_of(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if the profile is missing, broken, or sRGB."""
    profile, mode = image.info.get("icc_profile"), _MODES.get(image.mode)
    return _transform(profile, mode) if mode and profile and isinstance(profile, bytes) else None


def in_srgb(image: Image.Image, rgb: Image.Image) -> Image.Image:
    """Return the image in sRGB, given its `rgb` as converted without the profile."""
    if (transform := transform_of(image)) is None:
        return rgb
    return transform.apply(image if image.mode == "CMYK" else rgb.convert(transform.input_mode))


@lru_cache(maxsize=64)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    # Without its cache of the last pixel, threads can share a transform.
    flags = ImageCms.Flags.NOCACHE
    try:
        theirs, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(theirs, srgb, mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError, ValueError):
        return None
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    colours = np.stack(np.meshgrid(*[levels] * Image.getmodebands(mode)), axis=-1)
    probe = Image.frombytes(mode, (colours[..., 0].size, 1), colours.tobytes())
    shift = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(shift).max() > _SAME_COLOUR else None
