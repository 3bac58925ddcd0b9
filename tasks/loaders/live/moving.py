"""Have a loader's torchvision transforms move masks and boxes along with their image."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tensorprep.errors import UsageError, some
from tensorprep.tasks.loaders.layout import Layout, Part, Place, by_place, from_places

_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
_NEED_FLOATS = {"GaussianNoise", "Lambda", "LinearTransformation", "Normalize"}
_OLD_GEOMETRIC = (
    "AugMix", "AutoAugment", "CenterCrop", "ElasticTransform", "FiveCrop", "Pad", "RandAugment",
    "RandomAffine", "RandomCrop", "RandomHorizontalFlip", "RandomPerspective", "RandomResizedCrop",
    "RandomRotation", "RandomVerticalFlip", "Resize", "TenCrop", "TrivialAugmentWide",
)  # fmt: skip


def joint_transform(
    transform: Any, find_parts: Callable[[], dict[Place, Part]]
) -> "JointTransform | None":
    """Wrap a transform so that masks and boxes move too, or return None if none need to."""
    leaves = [leaf for leaf in _leaves(transform) if _torchvision_classes(leaf)]
    if not leaves or not (layout := Layout.of(parts := find_parts())):
        return None
    for leaf in leaves:
        if not _is_v2(leaf) and (old := _torchvision_classes(leaf).keys() & _OLD_GEOMETRIC):
            names = some(parts[place].name for place in (*layout.boxes, *layout.masks))
            raise UsageError(
                f"torchvision.transforms.{min(old)} would move the image and leave {names} behind. "
                "Import it from torchvision.transforms.v2, which moves them together."
            )
    return JointTransform(transform, layout) if any(map(_is_v2, leaves)) else None


class JointTransform:
    """Transforms a sample's inputs and target together, and drops objects that leave the image."""

    def __init__(self, transform: Any, layout: Layout) -> None:
        self._transform, self._layout = _adapted(transform), layout

    def __call__(self, inputs: Any, target: Any) -> tuple[Any, Any]:
        from torchvision import tv_tensors

        layout, values = self._layout, by_place(inputs, target)
        image = values[layout.image]
        size = tuple(image.shape[-2:])
        moving: dict[str, Any] = {
            name: tv_tensors.BoundingBoxes(values[place], format="XYXY", canvas_size=size)
            for place, name in layout.boxes.items()
        }
        first = next(iter(moving), None)
        if first:  # `labels` numbers the objects, which tells those that a transform has dropped
            moving["labels"] = torch.arange(len(moving[first]))
        moving |= {str(place): tv_tensors.Mask(values[place]) for place in layout.masks}
        image, moved = self._transform(
            (tv_tensors.Image(image) if image.ndim > 2 else image, moving)
        )
        values[layout.image] = as_plain(image)
        values |= {place: as_plain(moved[str(place)]) for place in layout.masks}
        for place, name in layout.boxes.items():
            values[place] = as_plain(moved[name])
        for name in set(layout.boxes.values()):
            kept = moved["labels"] if name == first else torch.arange(len(moving[name]))
            values |= self._remaining(values, name, moved[name], kept)
        return from_places(values, inputs, target)

    def _remaining(
        self, values: dict[Place, Any], name: str, boxes: Tensor, kept: Tensor
    ) -> dict[Place, Any]:
        from torchvision.transforms.v2.functional import convert_bounding_box_format
        from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

        layout = self._layout
        if len(kept) != len(boxes):
            raise UsageError(
                f"The loader's transform drops some of '{name}', and not their labels. Leave "
                "`labels_getter` at its default."
            )
        if isinstance(boxes, BoundingBoxes):  # a transform may have changed their format
            boxes = as_plain(convert_bounding_box_format(boxes, new_format=BoundingBoxFormat.XYXY))
        is_seen = (boxes[:, :2] < boxes[:, 2:]).all(1)
        return {
            place: values[place][
                is_seen if place in (*layout.boxes, *layout.masks) else kept[is_seen]
            ]
            for place, column in (layout.boxes | layout.per_object).items()
            if column == name
        }


def takes_bytes(transform: Any) -> bool:
    """Whether torchvision's transforms are written for uint8, as its reference recipes are.

    Such transforms scale the pixels themselves, fill with a value above 1, or compress them.
    """
    for leaf in _leaves(transform):
        if not (classes := _torchvision_classes(leaf).keys()) or classes & _NEED_FLOATS:
            return False
        fill = getattr(leaf, "fill", 0)
        if isinstance(fill, dict):  # that of masks is a class, such as 255
            fill = [v for kind, v in fill.items() if getattr(kind, "__name__", "") != "Mask"]
        is_bright = any(value and value > 1 for value in tree_leaves(fill))
        is_scaling = "ToDtype" in classes and leaf.scale
        if is_bright or is_scaling or classes & {"ConvertImageDtype", "JPEG"}:
            return True
    return False


def as_plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if isinstance(value, Tensor) else value


class _Leaf(NamedTuple):
    """Applies one transform to a pair of an image and its annotations, or to the image alone."""

    transform: Callable[..., Any]
    takes_both: bool

    def __call__(self, pair: tuple[Any, Any]) -> Any:
        from torchvision import tv_tensors

        if self.takes_both:
            return self.transform(*pair)
        image = self.transform(as_plain(pair[0]))
        is_image = isinstance(image, Tensor) and image.ndim > 2
        return tv_tensors.Image(image) if is_image else image, pair[1]


def _adapted(transform: Any) -> Any:
    """Copy a transform's containers, such as Compose, with each transform wrapped in a `_Leaf`."""
    if (children := _children(transform)) is None:
        return _Leaf(transform, _is_v2(transform))
    if isinstance(transform, nn.Sequential):
        from torchvision.transforms import Compose

        transform = Compose([])
    container = copy.copy(transform)
    vars(container)["transforms"] = [*map(_adapted, children)]
    return container


def _leaves(transform: Any) -> Iterator[Any]:
    if (children := _children(transform)) is None:
        yield transform
    for child in children or ():
        yield from _leaves(child)


def _children(transform: Any) -> list[Any] | None:
    if isinstance(transform, nn.Sequential):
        return [*transform]
    is_container = _torchvision_classes(transform).keys() & _CONTAINERS
    return [*transform.transforms] if is_container else None


def _is_v2(transform: Any) -> bool:
    """Whether it is one of torchvision's v2 transforms, which move annotations too.

    `Lambda` does not count: it would apply a function meant for the image to every value.
    """
    classes = _torchvision_classes(transform)
    return ".v2." in classes.get("Transform", "") and "Lambda" not in classes


def _torchvision_classes(transform: Any) -> dict[str, str]:
    """Map the name of each torchvision class that a transform inherits from to its module.

    Going by names spares a loader without such transforms from importing torchvision.
    """
    kinds = type(transform).__mro__
    return {k.__name__: k.__module__ for k in kinds if k.__module__.startswith("torchvision.")}
