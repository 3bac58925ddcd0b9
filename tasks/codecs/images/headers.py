"""Read an image file's size and traits without decoding it."""

import io
import re
from contextlib import suppress
from typing import IO

from tensorprep.storage.images.profiles import transform_of
from tensorprep.tasks.codecs.images.decode import BadImageError, orientation
from tensorprep.tasks.codecs.images.depth import is_deep_png
from tensorprep.tasks.codecs.images.formats import BAD_CONTENT, open_image, sniff
from tensorprep.tasks.codecs.images.tiffs import tiff_header, tiff_outline
from tensorprep.tasks.codecs.images.traits import (
    DEEP,
    MANY_BANDS,
    PLAIN_BANDS,
    PNG_ALPHA,
    PROFILE,
    ImageHeader,
)
from tensorprep.tasks.core.geometry.view import TURNS, UPRIGHT, turned_size

_WEAK_SIGNATURES = ("BMP", "PPM")  # text may begin so too
_PNG_TAGS = re.compile(b"eXIf|Raw profile type exif|XML:com.adobe.xmp|(tEXt|zTXt|iTXt)exif")


def read_header(file: IO[bytes], name: str) -> ImageHeader | None:
    """Return an image's header, or None for any other file. A broken image has 0 pixels."""
    image_format = sniff(start := file.read(64))
    if image_format is None:
        return None
    header = tiff_header(file) if image_format == "TIFF" else ImageHeader(0)
    if {PLAIN_BANDS, MANY_BANDS} & set(header.traits):
        return header
    try:
        image = open_image(file, image_format, name)
    except BAD_CONTENT as error:
        if isinstance(error, OSError) and error.errno and not isinstance(file, io.BytesIO):
            file.seek(0)
            file.read()  # raises again if the disk is at fault, and not the header
        return None if image_format in _WEAK_SIGNATURES else header
    found = {PROFILE: transform_of(image) is not None, DEEP: is_deep_png(start)}
    found[PNG_ALPHA] = (image_format, image.mode) == ("PNG", "RGBA")
    traits = header.traits + tuple(trait for trait in found if found[trait])
    return ImageHeader(image.width * image.height, 4 if found[PNG_ALPHA] else header.bands, traits)


def outline(file: IO[bytes], name: str) -> tuple[tuple[int, int], int]:
    """Return an image's upright size and its orientation, from its header."""
    if image_format := sniff(start := file.read(64)):
        # To find out that a PNG has no tags, Pillow would decode it.
        has_tags = image_format != "PNG" or _PNG_TAGS.search(start + file.read())
        with suppress(*BAD_CONTENT):
            if image_format == "TIFF":
                size, turn = tiff_outline(file)
            else:
                image = open_image(file, image_format, name)
                size, turn = image.size, orientation(image) if has_tags else UPRIGHT
            turn = int(turn) if turn in TURNS else UPRIGHT
            return turned_size(size, turn), turn
    raise BadImageError("it is not a whole image in a supported format")
