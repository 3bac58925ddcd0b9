"""Call a function of an input and its target, as torchvision's detection presets are."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from tensorprep.errors import UsageError
from tensorprep.tasks.loaders.layout import Layout, Place, by_place, from_places
from tensorprep.tasks.loaders.live.moving import as_plain

_CROWDS = (1, "iscrowd")


def takes_two(transform: Callable[..., Any]) -> bool:
    """Whether a function cannot be called with one argument, but with two."""
    with suppress(ValueError, TypeError):  # torch's own functions have no signature
        called = transform.forward if isinstance(transform, nn.Module) else transform
        signature = inspect.signature(called)
        try:
            signature.bind(None)
        except TypeError:
            return bool(signature.bind(None, None))
    return False


class PairTransform:
    """Gives a function its images, masks and boxes as `tv_tensors`, so that v2 moves them all."""

    def __init__(self, transform: Callable[[Any, Any], Any], layout: Layout | None) -> None:
        self._transform, self._layout = transform, layout

    def __call__(self, inputs: Any, target: Any) -> tuple[Any, Any]:
        if self._layout:
            marked = _marked(by_place(inputs, target), self._layout)
            inputs, target = from_places(marked, inputs, target)
        made = self._transform(inputs, target)
        if not (isinstance(made, tuple | list) and len(made) == 2):
            raise UsageError("A `transform` that takes an input and its target must return both.")
        if not self._layout:
            return made[0], made[1]
        return from_places(_settled(by_place(*made), self._layout), *made)


def _marked(values: dict[Place, Any], layout: Layout) -> dict[Place, Any]:
    from torchvision import tv_tensors

    size = tuple((image := values[layout.image]).shape[-2:])
    values[layout.image] = tv_tensors.Image(image) if image.ndim > 2 else image
    values |= {place: tv_tensors.Mask(values[place]) for place in layout.masks}
    return values | {
        place: tv_tensors.BoundingBoxes(values[place], format="XYXY", canvas_size=size)
        for place in layout.boxes
    }


def _settled(values: dict[Place, Any], layout: Layout) -> dict[Place, Any]:
    """Return plain tensors, without the objects that have left the image."""
    for of_boxes, name in layout.boxes.items():
        if (boxes := values.get(of_boxes)) is None:
            continue
        own = [place for place, column in layout.per_object.items() if column == name]
        own = [place for place in own if place in values and place[0] == of_boxes[0]]
        if _CROWDS in own:  # all 0, since a target has no crowds
            values[_CROWDS] = values[_CROWDS][: len(boxes)]
        if behind := [place[1] for place in own if len(values[place]) != len(boxes)]:
            raise UsageError(
                f"The transform drops some of '{name}', and not their {behind[0]}. Pass its "
                "v2.Compose itself as the `transform`, which keeps all parts of an object together."
            )
        if getattr(getattr(boxes, "format", None), "name", "") == "XYXY":
            is_seen = (boxes[:, :2] < boxes[:, 2:]).all(1)
            values |= {place: values[place][is_seen] for place in (of_boxes, *own)}
    return {place: as_plain(value) for place, value in values.items()}
