"""Resize and centre-crop with the geometry of timm's and torchvision's evaluation transforms."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from PIL import Image

from tensorprep.storage.keys import Array
from tensorprep.storage.tensors import Dense, dtype_name, has_torch, to_tensor
from tensorprep.tasks.core.geometry.resampling import resampled

if TYPE_CHECKING:
    from torch import Tensor

_MAX_ASPECT = 8
_MAX_BUCKET_ASPECT = 4


class Span(NamedTuple):
    """One axis of a resize: a stretch of the picture is scaled, and a part of that is kept."""

    start: float
    extent: float
    scaled: int
    skipped: int
    kept: int

    def nearest(self) -> Array:
        """Return, for each new pixel, the old pixel in which its centre lies."""
        centres = np.arange(self.kept) + self.skipped + 0.5
        return np.asarray((self.start + centres * self.extent / self.scaled).astype(np.int64))

    def moved(self, places: Array) -> Array:
        return ((places - self.start) * (self.scaled / self.extent) - self.skipped).clip(
            0, self.kept
        )


@dataclass(frozen=True)
class Resize:
    """A resize followed by a centre crop, to `height` and `width`."""

    height: int
    width: int
    crop: float
    squash: bool
    filter: str
    floor: bool = False  # where an odd margin's extra pixel goes: transformers rounds down

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        size = settings["size"]
        height, width = (size, size) if isinstance(size, int) else size
        return cls(
            height,
            width,
            settings["crop"],
            settings["squash"],
            settings["filter"],
            settings.get("floor", False),
        )

    @property
    def before_crop(self) -> tuple[int, int]:
        return math.floor(self.height / self.crop), math.floor(self.width / self.crop)

    def spans(self, size: tuple[int, int]) -> tuple[Span, Span]:
        """Return the horizontal and the vertical span for a picture of that width and height."""
        sides, spans = size[::-1], []
        axes = sides, self._scaled(*sides), self._unused_shares(*sides), self.before_crop
        for side, scaled, unused, least, kept in zip(*axes, (self.height, self.width), strict=True):
            scaled = min(scaled, _MAX_ASPECT * least)
            stretch = unused * side, side - 2 * unused * side
            spans.append(Span(*stretch, scaled, self._skipped(scaled - kept), kept))
        return spans[1], spans[0]

    def picture(self, image: Image.Image, full_size: tuple[int, int]) -> Array:
        across, down = self.spans(full_size)
        scaled = down.scaled, across.scaled
        if across.start or down.start:
            shares = self._unused_shares(*full_size[::-1])
            x, y = shares[1] * image.width, shares[0] * image.height
            box = (x, y, image.width - x, image.height - y)
            image = image.resize(scaled[::-1], Image.Resampling[self.filter.upper()], box)
        elif self.filter not in ("bilinear", "bicubic"):  # torch has only these two for uint8
            image = image.resize(scaled[::-1], Image.Resampling[self.filter.upper()])
        if not has_torch():
            return resampled(np.asarray(image), scaled, self._kept(scaled), self._mode).transpose(
                2, 0, 1
            )
        pixels = to_tensor(np.array(image)).permute(2, 0, 1)
        return self._resize_and_crop(pixels[None], scaled)[0].numpy()

    def batch(self, values: Dense) -> "Tensor":
        """Resize a batch of images. uint8 stays uint8, and anything else becomes float32."""
        images = to_tensor(values) if dtype_name(values) == "uint8" else to_tensor(values).float()
        return self._resize_and_crop(images, self._scaled(*images.shape[-2:]))

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        least_height, least_width = self.before_crop
        if self.squash:
            return least_height, least_width
        if least_height * width >= least_width * height:
            return least_height, least_height * width // height
        return least_width * height // width, least_width

    def _unused_shares(self, height: int, width: int) -> list[float]:
        """Return the share that is cut off each end of each axis before scaling.

        Only the middle of a thin strip is scaled, since all of it could take gigabytes.
        """
        pairs = zip(self.before_crop, self._scaled(height, width), strict=True)
        return [max(0, 1 - _MAX_ASPECT * least / scaled) / 2 for least, scaled in pairs]

    def _skipped(self, margin: int) -> int:
        return margin // 2 if self.floor else round(margin / 2)

    @property
    def _mode(self) -> str:
        return "bilinear" if self.filter == "bilinear" else "bicubic"

    def _kept(self, scaled: tuple[int, int]) -> tuple[slice, slice]:
        top, left = self._skipped(scaled[0] - self.height), self._skipped(scaled[1] - self.width)
        return slice(top, top + self.height), slice(left, left + self.width)

    def _resize_and_crop(self, images: "Tensor", scaled: tuple[int, int]) -> "Tensor":
        from torch.nn.functional import interpolate

        if images.shape[-2:] != scaled:
            images = interpolate(images, scaled, mode=self._mode, antialias=True)
        return images[..., *self._kept(scaled)]


def buckets(size: int, step: int) -> list[tuple[int, int]]:
    """Return heights and widths in multiples of `step`, each of about `size` squared pixels."""
    shorts = range(step, max(round(size / step), 1) * step + 1, step)
    sides = [(short, max(round(size**2 / short / step) * step, short)) for short in shorts]
    sides = [(short, long) for short, long in sides if long <= _MAX_BUCKET_ASPECT * short]
    square = shorts[-1], shorts[-1]
    return sorted({square, *sides, *(pair[::-1] for pair in sides)})
