"""Find the image among a sample's values, and the masks and objects that lie on it."""

from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch

from tensorprep.storage.column import Column
from tensorprep.storage.keys import Positions

# Whether a value is in a sample's inputs (0) or target (1), and its key if that is a dict.
Place: TypeAlias = tuple[int, str | None]


class Part(NamedTuple):
    """One of the tensors in each sample. A side of its `shape` is -1 if that differs."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    lengths: Positions | None = None  # of each sample's first axis, if they are stored ragged

    @classmethod
    def of(cls, column: Column, rows: Positions) -> Self | None:
        """Describe a column's rows, or return None if they are texts or bytes."""
        if not isinstance(dtype := column.dtype, torch.dtype):
            return None
        shape, lengths = tuple(column.shape[1:]), None
        if shape and column._is_ragged:
            lengths = column._stored_shapes[column._copies(rows, 0)][:, 0]
        return cls(column.name, shape, dtype, lengths)

    @property
    def is_mask(self) -> bool:
        return is_mask(self.dtype, len(self.shape))

    @property
    def is_boxes(self) -> bool:
        return self.name.endswith("boxes") and self.shape[1:] == (4,)

    def has_entry_for_each(self, boxes: "Part") -> bool:
        """Whether this tensor has one entry for each box in every sample, and not by chance."""
        if not self.shape:
            return False
        if len(self.shape) > 2 and self.shape[0] != -1 and not self.name.endswith("masks"):
            return False  # those are channels
        is_sibling = self.name.rpartition(".")[0] == boxes.name.rpartition(".")[0] != ""
        ours, theirs = (p.shape[0] if p.lengths is None else p.lengths for p in (self, boxes))
        return (is_sibling or self.lengths is not None) and bool(np.all(ours == theirs))


class Layout(NamedTuple):
    """Where a sample has its image, its masks, its boxes and its values for each object."""

    image: Place
    masks: list[Place]  # and all else that lies on the image, such as a depth map
    boxes: dict[Place, str]  # each with its column, which inputs and target may both have
    per_object: dict[Place, str]  # each with the column of its boxes

    @classmethod
    def of(cls, parts: dict[Place, Part]) -> Self | None:
        """Find the layout of a sample, or return None unless something lies on an image in it."""
        boxes = {place: part.name for place, part in parts.items() if part.is_boxes}
        others = {place: part for place, part in parts.items() if place not in boxes}
        per_object = {
            place: name
            for of_boxes, name in reversed(boxes.items())
            for place, part in others.items()
            if part.has_entry_for_each(parts[of_boxes])
        }
        pictures = [p for p, part in others.items() if len(part.shape) > 1 + (p in per_object)]
        if not (inputs := [p for p in pictures if p[0] == 0 and p not in per_object]):
            return None
        image = max(inputs, key=lambda p: (len(parts[p].shape) > 2, not parts[p].is_mask))
        shape = parts[image].shape

        def lies_on_image(part: Part) -> bool:
            # A mask may be smaller than its image.
            return part.shape[-2:] == shape[-2:] or (part.is_mask and len(shape) > 2)

        masks = [place for place in pictures if place != image and lies_on_image(parts[place])]
        return cls(image, masks, boxes, per_object) if masks or boxes else None


def is_mask(dtype: object, axes: int) -> bool:
    """Whether a tensor can be a mask, which has whole numbers on two axes."""
    is_whole = isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex)
    return is_whole and axes == 2


def by_place(*sides: Any) -> dict[Place, Any]:
    """Return the values of a sample's inputs and target by their places."""
    parts = (side.items() if isinstance(side, dict) else [(None, side)] for side in sides)
    return {(at, key): value for at, items in enumerate(parts) for key, value in items}


def from_places(values: dict[Place, Any], inputs: Any, target: Any) -> tuple[Any, Any]:
    """Undo `by_place`, for values that take the place of those inputs and that target."""

    def side(at: int, given: Any) -> Any:
        is_named = isinstance(given, dict)
        return {key: values[at, key] for key in given} if is_named else values[at, None]

    return side(0, inputs), side(1, target)
