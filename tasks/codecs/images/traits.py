"""What is unusual about an image file."""

from typing import NamedTuple

PROFILE = "profile"  # a colour profile other than sRGB
DEEP = "deep"  # 16 bits
PLAIN_BANDS = "plain bands"  # three or four, which the file does not call colours
MANY_BANDS = "many bands"  # any other number of them
SPARE_BAND = "spare band"
ALPHA_BAND = "alpha band"  # of a TIFF
PNG_ALPHA = "PNG alpha"

NOT_COLOURS = (
    "bands, which are not colours; choose three with the source's `bands:`, or keep all with "
    "`type: arrays`"
)


class ImageHeader(NamedTuple):
    """What an image file tells before it is decoded."""

    pixels: int
    bands: int = 0  # of a TIFF, or of a PNG with four
    traits: tuple[str, ...] = ()
