"""Recognise and open image files by their content."""

import struct
import zlib
from functools import cache
from typing import IO

from PIL import Image, ImageFile, PngImagePlugin, features

from tensorprep.errors import TensorprepError, missing_extra

# Not all of Pillow's formats: some run other programs, and some claim any file as theirs.
_SIGNATURES = {
    b"\xff\xd8\xff": "JPEG",
    b"\x89PNG\r\n\x1a\n": "PNG",
    **dict.fromkeys((b"GIF87a", b"GIF89a"), "GIF"),
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "TIFF"),
    b"BM": "BMP",
    **{f"P{kind}{space}".encode(): "PPM" for kind in "123456" for space in " \t\r\n"},
}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# What Pillow's parsers raise on bad content.
BAD_CONTENT = (
    OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, ArithmeticError,
    RuntimeError, struct.error, zlib.error, Image.DecompressionBombError,
)  # fmt: skip


def sniff(start: bytes) -> str | None:
    """Return Pillow's name for the format of a file that begins with these 64 bytes."""
    if start[:4] == b"RIFF" and start[8:12] == b"WEBP":
        return "WEBP"
    if start[4:8] == b"ftyp":
        if b"avif" in start or b"avis" in start:
            return "AVIF"
        return "HEIF" if start[8:12] in _HEIF_BRANDS else None
    return next((name for magic, name in _SIGNATURES.items() if start.startswith(magic)), None)


def open_image(file: IO[bytes], image_format: str, name: str) -> ImageFile.ImageFile:
    """Open an image without Pillow's process-wide size limit, which `max_pixels` replaces."""
    if problem := _codec_problem(image_format):
        raise type(problem)(f"Cannot read {name}. {problem}")
    file.seek(0)
    factory, _ = Image.OPEN[image_format]
    return factory(file, "")


@cache
def _codec_problem(image_format: str) -> TensorprepError | None:
    Image.preinit()
    if image_format not in Image.OPEN:
        Image.init()
    if image_format == "PNG":
        # Editors leave megabytes of history in one chunk. The limit on all of them still holds.
        limit = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
        PngImagePlugin.MAX_TEXT_CHUNK = limit
    elif image_format == "HEIF":
        try:
            import pillow_heif
        except ImportError:
            return missing_extra("Reading HEIC photos", "pillow-heif", "heic")
        pillow_heif.register_heif_opener()
    elif image_format in ("AVIF", "WEBP") and not features.check(image_format.lower()):
        return TensorprepError(
            f"This build of Pillow lacks the {image_format} codec. Install Pillow from PyPI."
        )
    return None
