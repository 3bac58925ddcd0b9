"""Resize and centre-crop with the geometry of timm's and torchvision's evaluation transforms."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

_MAX_ASPECT = 8
_MAX_BUCKET_ASPECT = 4


@dataclass(frozen=True)
class Resize:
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

    def picture(self, image: Image.Image, full_size: tuple[int, int]) -> Tensor:
        width, height = full_size
        scaled = self._scaled(height, width)
        limits = [_MAX_ASPECT * side for side in self.before_crop]
        if scaled[0] > limits[0] or scaled[1] > limits[1]:
            # Scaling a thin strip whole could take gigabytes, and only its middle is kept.
            down, across = (max(0, 1 - a / b) / 2 for a, b in zip(limits, scaled, strict=True))
            x, y = across * image.width, down * image.height
            scaled = min(scaled[0], limits[0]), min(scaled[1], limits[1])
            box = (x, y, image.width - x, image.height - y)
            image = image.resize(scaled[::-1], Image.Resampling[self.filter.upper()], box)
        elif self.filter not in ("bilinear", "bicubic"):  # torch has only these two for uint8
            image = image.resize(scaled[::-1], Image.Resampling[self.filter.upper()])
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return self._resize_and_crop(pixels[None], scaled)[0]

    def batch(self, images: Tensor) -> Tensor:
        """uint8 stays uint8; anything else becomes float32."""
        images = images if images.dtype == torch.uint8 else images.float()
        return self._resize_and_crop(images, self._scaled(*images.shape[-2:]))

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        least_height, least_width = self.before_crop
        if self.squash:
            return least_height, least_width
        if least_height * width >= least_width * height:
            return least_height, least_height * width // height
        return least_width * height // width, least_width

    def _resize_and_crop(self, images: Tensor, scaled: tuple[int, int]) -> Tensor:
        if images.shape[-2:] != scaled:
            mode = "bilinear" if self.filter == "bilinear" else "bicubic"
            images = interpolate(images, scaled, mode=mode, antialias=True)
        margins = (scaled[0] - self.height, scaled[1] - self.width)
        top, left = (margin // 2 if self.floor else round(margin / 2) for margin in margins)
        return images[..., top : top + self.height, left : left + self.width]


def buckets(size: int, step: int) -> list[tuple[int, int]]:
    """Heights and widths in multiples of `step`, each of about `size` squared pixels."""
    shorts = range(step, max(round(size / step), 1) * step + 1, step)
    sides = [(short, max(round(size**2 / short / step) * step, short)) for short in shorts]
    sides = [(short, long) for short, long in sides if long <= _MAX_BUCKET_ASPECT * short]
    square = shorts[-1], shorts[-1]
    return sorted({square, *sides, *(pair[::-1] for pair in sides)})
