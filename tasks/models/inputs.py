"""The preprocessing that an image model was evaluated with, in the load step's terms.

A model's config gives the entries of `image_inputs`. A check against its library may add:

    channels    "bgr" or "grey", if it takes no RGB
    processor   the recipe of the library's own processor, which `load` then runs
    any_size    that processor's output follows each image's shape
    packed      the name, shape and dtype of its outputs, if they are no picture

A model of sounds has just their `rate`.
"""

import math
from collections.abc import Sequence
from typing import Any


def image_inputs(
    size: Sequence[int],
    crop: float,
    filter: str,
    mean: Sequence[float],
    std: Sequence[float],
    *,
    squash: bool = False,
    floor: bool = False,
) -> dict[str, Any]:
    return {
        "size": side_or_pair(size),
        "crop": float(crop),
        "squash": squash,
        "filter": filter,
        "floor": floor,
        "stats": {"mean": [*map(float, mean)], "std": [*map(float, std)]},
    }


def side_or_pair(size: int | Sequence[int]) -> int | list[int]:
    """Return a square size as one number and any other as a list, so that each has one key."""
    if isinstance(size, int):
        return size
    return size[0] if size[0] == size[-1] else list(size)


def crop_share(cropped: int, resized: int) -> float:
    """Return the share for which floor(cropped / share) is exactly `resized`."""
    share = cropped / resized
    while math.floor(cropped / share) < resized:
        share = math.nextafter(share, 0)
    return share
