"""TIFFs with bands that are no colours, which Pillow would drop or refuse."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from tensorprep.errors import missing_extra
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.images.formats import BAD_CONTENT
from tensorprep.tasks.codecs.images.traits import (
    ALPHA_BAND,
    DEEP,
    MANY_BANDS,
    PLAIN_BANDS,
    SPARE_BAND,
    ImageHeader,
)

_GREY, _RGB = (0, 1), 2  # photometric interpretations
_MOST_FOR_PILLOW = 6


def tiff_header(file: IO[bytes]) -> ImageHeader:
    """Return the header of a TIFF's first page. A broken file has 0 pixels."""
    try:
        with _first_page(file) as page:
            traits = (*_band_traits(page), *[DEEP] * (page.bitspersample == 16))
            return ImageHeader(page.imagewidth * page.imagelength, page.samplesperpixel, traits)
    except BAD_CONTENT:  # Pillow will tell what is wrong
        return ImageHeader(0)


def tiff_outline(file: IO[bytes]) -> tuple[tuple[int, int], int]:
    """Return a TIFF's width and height as it is stored, and its orientation."""
    with _first_page(file) as page:
        return (page.imagewidth, page.imagelength), page.tags.valueof("Orientation", 1)


def tiff_bands(file: IO[bytes], name: str) -> tuple[Array, int, int]:
    """Return the first page as [bands, height, width], its bit depth, and its orientation."""
    with _first_page(file) as page:
        try:
            values = page.asarray(squeeze=False, maxworkers=1)
        except (ValueError, ImportError) as error:
            if "imagecodecs" in str(error):
                raise missing_extra(f"Reading the bands of {name}", "imagecodecs", "tiff") from None
            raise
        # Its axes are separate bands, depth, height, width and interleaved bands.
        bands = np.concatenate(np.moveaxis(values[:, 0], -1, 1))
        return bands, page.bitspersample, page.tags.valueof("Orientation", 1)


@contextmanager
def _first_page(file: IO[bytes]) -> Iterator[Any]:
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        yield tiff.pages.first


def _band_traits(page: Any) -> list[str]:
    bands, has_alpha = page.samplesperpixel, any(page.extrasamples[:1])
    is_pillows = page.dtype in (np.uint8, np.uint16) and bands <= _MOST_FOR_PILLOW
    if page.photometric == _RGB and is_pillows:
        return (
            [] if bands == 3 else [ALPHA_BAND if has_alpha or not page.extrasamples else SPARE_BAND]
        )
    if page.photometric not in (*_GREY, _RGB) or bands == 1 or (bands == 2 and has_alpha):
        return []
    return [PLAIN_BANDS if bands in (3, 4) else MANY_BANDS]
