"""The numbers or colours in a mask's file, as they were saved."""

import io
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from PIL import Image

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.images.decode import orientation, truncation_is_an_error
from tensorprep.tasks.codecs.images.depth import PNG_BIT_DEPTH_AT
from tensorprep.tasks.codecs.images.formats import BAD_CONTENT, open_image, sniff
from tensorprep.tasks.codecs.images.headers import outline
from tensorprep.tasks.core.geometry.view import TURNS, UPRIGHT, turned

_NPY = b"\x93NUMPY"


@dataclass(frozen=True)
class Mask:
    """A decoded mask, which has numbers, colours, or both."""

    numbers: Array | None  # unless it is in colour
    image: Image.Image | None = None  # if it has colours
    turn: int = UPRIGHT  # that both still need
    is_oriented: bool = False  # it says itself which way is up

    @property
    def colours(self) -> Array:
        """Each pixel's colour, as 0xRRGGBB. What is transparent counts as black."""
        if self.image is None:
            raise Reject("the file holds numbers, and no colours")
        red, green, blue, alpha = np.moveaxis(np.asarray(self.image.convert("RGBA")), 2, 0)
        return np.asarray(
            (red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue) * (alpha > 0)
        )

    def palette(self, most: int) -> tuple[int, ...]:
        """Return the distinct `colours` or, if there are over `most`, any `most` + 1 numbers."""
        if not self.image or not (found := self.image.convert("RGBA").getcolors(most)):
            return tuple(range(most + 1))
        return tuple({(r << 16 | g << 8 | b) * (a > 0) for _, (r, g, b, a) in cast(Any, found)})

    def painted(self, colours: Array) -> "Mask":
        """Return the same mask with other `colours`."""
        pixels = np.dstack([colours >> 16, colours >> 8, colours]).astype(np.uint8)
        numbers = None if np.ptp(pixels, axis=2).any() else pixels[..., 0]
        return replace(self, numbers=numbers, image=Image.fromarray(pixels))

    def upright(self, values: Array) -> Array:
        return turned(values, self.turn)


def read_mask(content: bytes) -> Mask:
    """Decode an image or a .npy file as a mask. Raise `Reject` if it is none."""
    try:
        if content.startswith(_NPY):
            return Mask(_whole(np.load(io.BytesIO(content))))
        if not (image_format := sniff(content[:64])):
            raise Reject("the file is no image in a supported format")
        with truncation_is_an_error():
            (image := open_image(io.BytesIO(content), image_format, "a mask")).load()
    except BAD_CONTENT as error:
        raise Reject(f"the file cannot be decoded: {error}") from error
    turn = turn if (turn := orientation(image)) in TURNS else UPRIGHT
    is_deep = image.mode.startswith(("I", "F"))
    is_oriented = outline(io.BytesIO(content), "a mask")[1] != UPRIGHT
    return Mask(_numbers(image, content), None if is_deep else image, turn, is_oriented)


def _numbers(image: Image.Image, content: bytes) -> Array | None:
    if image.mode in ("P", "PA"):
        return np.asarray(image.getchannel(0))
    if image.mode == "L" and image.format == "PNG":  # Pillow stretches 2 and 4 bits to 8
        return np.asarray(np.asarray(image) // (255 // (2 ** content[PNG_BIT_DEPTH_AT] - 1)))
    if len(image.getbands()) == 1:
        return _whole(np.asarray(image))
    if image.format == "PNG" and content[PNG_BIT_DEPTH_AT] == 16:
        raise Reject("the file has several channels of 16 bits; save it with one")
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), 2, 0)
    if (red != green).any() or (red != blue).any():
        return None
    if alpha.min() < alpha.max() and not red.any():
        raise Reject("the file is black, and differs only in its transparency; save that as grey")
    return np.asarray(red * (alpha > 0))


def _whole(values: Array) -> Array:
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
        values = values[0] if values.shape[0] == 1 else values[..., 0]
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise Reject(f"the file holds {values.dtype}{list(values.shape)}; read that `as: array`")
    with np.errstate(invalid="ignore"):
        whole = values if values.dtype == np.uint8 else values.astype(np.int32)
    if (whole != values).any():
        raise Reject("the file's values are not all whole numbers; read them `as: array`")
    return whole
