"""Recognise and open image files by their content."""

import io
import struct
from functools import cache
from typing import IO

from PIL import Image, ImageFile, features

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
_WEAK_SIGNATURES = ("BMP", "PPM")  # text may begin so too

# What Pillow's parsers raise on bad content.
BAD_CONTENT = (
    OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, ArithmeticError,
    RuntimeError, struct.error, Image.DecompressionBombError,
)  # fmt: skip


def sniff(start: bytes) -> str | None:
    """Pillow's name for the format of a file that begins with these 64 bytes."""
    if start[:4] == b"RIFF" and start[8:12] == b"WEBP":
        return "WEBP"
    if start[4:8] == b"ftyp":
        if b"avif" in start or b"avis" in start:
            return "AVIF"
        return "HEIF" if start[8:12] in _HEIF_BRANDS else None
    return next((name for magic, name in _SIGNATURES.items() if start.startswith(magic)), None)


def open_image(file: IO[bytes], image_format: str, name: str) -> ImageFile.ImageFile:
    """Like `Image.open`, less its process-wide size limit: `max_pixels` takes that place."""
    if problem := _codec_problem(image_format):
        raise type(problem)(f"Cannot read {name}. {problem}")
    file.seek(0)
    factory, _ = Image.OPEN[image_format]
    return factory(file, "")


def count_pixels(file: IO[bytes], name: str) -> int | None:
    """From the header alone: None for what is no image, and 0 for one that is broken."""
    image_format = sniff(file.read(64))
    if image_format is None:
        return None
    try:
        width, height = open_image(file, image_format, name).size
    except BAD_CONTENT as error:
        if isinstance(error, OSError) and error.errno and not isinstance(file, io.BytesIO):
            file.seek(0)
            file.read()  # raises again if the disk is at fault, and not the header
        return None if image_format in _WEAK_SIGNATURES else 0
    return width * height


@cache
def _codec_problem(image_format: str) -> TensorprepError | None:
    Image.preinit()
    if image_format not in Image.OPEN:
        Image.init()
    if image_format == "HEIF":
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
