"""Run a library's own preprocessing, for the models where resizing and cropping fall short."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import torch
from PIL import Image
from torch import Tensor

Outputs: TypeAlias = Mapping[str, Tensor]  # of one image, as a batch
PIXELS = "pixel_values"


class Processor:
    """A library's image processor, built from a JSON `recipe` that can go into a key."""

    def __init__(self, recipe: dict[str, Any], size: int | list[int] = 0) -> None:
        self._mode = "L" if recipe["channels"] == 1 else "RGB"
        self._size = (size, size) if isinstance(size, int) else (size[1], size[0])
        self._apply = _BUILDERS[recipe["library"]](recipe["settings"])

    def __call__(self, image: Image.Image) -> Outputs:
        return self._apply(image.convert(self._mode))

    def picture(self, outputs: Outputs) -> Tensor:
        """Turn its outputs into uint8 RGB, from which `stats` and `is_bgr` give them back."""
        black, white, is_bgr = self._colours
        values = outputs[PIXELS][0].float()
        levels = ((values.flip(0) if is_bgr else values) - black) / (white - black) * 255
        return levels.round().clamp(0, 255).to(torch.uint8).expand(3, -1, -1)

    @property
    def is_bgr(self) -> bool:
        return self._colours[2]

    @property
    def stats(self) -> dict[str, list[float]]:
        """Its scaling and shifting as one mean and std.

        They are rounded, since they go into a key.
        """
        black, white = (colour.flatten().double() for colour in self._colours[:2])
        std = 1 / (white - black)
        return {
            "mean": [round(value, 5) + 0.0 for value in (-black * std).tolist()],
            "std": [float(f"{value:.5g}") for value in std.tolist()],
        }

    @cached_property
    def _colours(self) -> tuple[Tensor, Tensor, bool]:
        """Its values for black and for white in RGB order, and whether it reverses that order."""

        def centre(colour: str) -> Tensor:
            values = self(Image.new("RGB", self._size, colour))[PIXELS][0].float()
            return values[:, values.shape[1] // 2, values.shape[2] // 2].view(-1, 1, 1)

        black, white, red = map(centre, ("black", "white", "red"))
        is_bgr = int((red - black).abs().argmax()) == 2
        return (black.flip(0), white.flip(0), True) if is_bgr else (black, white, False)


def pack(outputs: Outputs) -> Tensor:
    """Flatten outputs that are no picture, such as patches and their mask, into one row."""
    return torch.cat([outputs[name].flatten().float() for name in sorted(outputs)])


def _of_timm(settings: dict[str, Any]) -> Callable[[Image.Image], Outputs]:
    from timm.data.transforms_factory import create_transform

    transform = create_transform(**settings)
    return lambda image: {PIXELS: transform(image)[None]}


def _of_torchvision(settings: dict[str, Any]) -> Callable[[Image.Image], Outputs]:
    from torchvision.models import get_weight

    transform = get_weight(settings["weights"]).transforms()
    return lambda image: {PIXELS: transform(image)[None]}


def _of_transformers(settings: dict[str, Any]) -> Callable[[Image.Image], Outputs]:
    from tensorprep.tasks.models.hf.vision import image_processor

    processor = image_processor(settings)

    def apply(image: Image.Image) -> Outputs:
        outputs = processor(image, return_tensors="pt").items()
        return {name: value for name, value in outputs if isinstance(value, Tensor)}

    return apply


_BUILDERS = {"timm": _of_timm, "torchvision": _of_torchvision, "transformers": _of_transformers}
