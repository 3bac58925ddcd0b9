"""Give MONAI's dictionary transforms a sample as the dict that they take."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tensorprep.errors import UsageError, some
from tensorprep.tasks.loaders.layout import Layout, Part, Place, by_place, from_places

_MOVING = ("monai.transforms.spatial.", "monai.transforms.croppad.")


def monai_transform(
    transform: Any, find_parts: Callable[[], dict[Place, Part]]
) -> "DictTransform | None":
    """Wrap a transform if it is made of MONAI's dictionary transforms, or else return None."""
    if not (leaves := [leaf for leaf in _leaves(transform) if _monai_modules(leaf)]):
        return None
    parts = find_parts()
    keys = {key for leaf in leaves for key in getattr(leaf, "keys", ())}
    layout = Layout.of(parts)
    places = _places(parts, layout, keys)
    together = {layout.image, *layout.masks} if layout and layout.masks else set()
    for leaf in leaves:
        moves = any(module.startswith(_MOVING) for module in _monai_modules(leaf))
        moved = {places[key] for key in leaf.keys} if hasattr(leaf, "keys") else None
        if moves and together and (moved is None or 0 < len(moved & together) < len(together)):
            name = type(leaf).__name__ + "d" * (moved is None)
            raise UsageError(
                f"MONAI's {type(leaf).__name__} would move the image and leave its mask behind. "
                f"Use {name} with keys={sorted(parts[place].name for place in together)}."
            )
    return DictTransform(transform, parts, layout, places) if keys else None


def _places(parts: dict[Place, Part], layout: Layout | None, keys: set[str]) -> dict[str, Place]:
    """Return the place in a sample that each key means: a column, or "image" or "label"."""
    known = {"image": layout.image if layout else (0, None), "label": (1, None)}
    known = {name: place for name, place in known.items() if place in parts}
    known |= {part.name: place for place, part in parts.items()}
    if unknown := keys - known.keys():
        raise UsageError(
            f"The transform has the key '{min(unknown)}', which is no part of a sample. Its "
            f"keys may be {some(known, 10)}."
        )
    return {key: known[key] for key in sorted(keys)}


class DictTransform:
    """Calls a transform with a dict of the parts of a sample that its keys name."""

    def __init__(
        self,
        transform: Any,
        parts: dict[Place, Part],
        layout: Layout | None,
        places: dict[str, Place],
    ) -> None:
        self._transform, self._places = transform, places
        # MONAI wants a channel axis, which masks lack.
        rank = len(parts[layout.image].shape) if layout else 0
        self._masks = {p for p in layout.masks if len(parts[p].shape) < rank} if layout else set()

    def __call__(self, inputs: Any, target: Any) -> tuple[Any, Any]:
        values = by_place(inputs, target)
        given = {
            k: values[p][None] if p in self._masks else values[p] for k, p in self._places.items()
        }
        if not isinstance(made := self._transform(given), dict):
            raise UsageError(
                "The transform makes several samples of one. Draw those with the loader's "
                "`patch`, `patches` and `foreground` instead."
            )
        for key, place in self._places.items():
            value = torch.as_tensor(made[key]).as_subclass(Tensor)
            values[place] = _as_mask(key, value, values[place]) if place in self._masks else value
        return from_places(values, inputs, target)


def _as_mask(key: str, made: Tensor, given: Tensor) -> Tensor:
    """Return a transformed mask in its own dtype, and without the channel that it was lent."""
    if not given.is_floating_point() and not torch.equal(made, made.to(given.dtype).to(made.dtype)):
        raise UsageError(
            f"The transform blends the classes of '{key}'. Give it the mode 'nearest' for that key."
        )
    return made.to(given.dtype).squeeze(0)


def _leaves(transform: Any) -> Iterator[Any]:
    if isinstance(getattr(transform, "transforms", None), tuple | list):
        for child in transform.transforms:
            yield from _leaves(child)
    else:
        yield transform


def _monai_modules(transform: Any) -> list[str]:
    return [k.__module__ for k in type(transform).__mro__ if k.__module__.startswith("monai.")]
