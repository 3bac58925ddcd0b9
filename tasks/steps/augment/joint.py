"""Move an image and its masks or objects by one draw, as torchvision's `tv_tensors`."""

from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor
from torchvision import tv_tensors

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Batch, Values, as_lists, partwise
from tensorprep.storage.class_names import joined, names_of
from tensorprep.storage.ragged import Ragged
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.steps.augment.run import Augmenter, Row


class Joint:
    """A dict with `boxes` is objects, whole numbers on two axes are a mask, and all else images."""

    def __init__(self, step: Step, names: list[str], augmenter: Augmenter) -> None:
        self._step, self._names, self._augmenter = step.name, names, augmenter

    def __call__(self, batch: Batch, info: RowInfo) -> Batch:
        inputs = as_lists(batch.on_cpu().values)
        rows = [partwise(itemgetter(row), inputs) for row in range(len(batch))]
        plain, made = self._augmenter.each_row(lambda row: self._wrapped(rows[row]), info)
        outputs: dict[str, Values] = {}
        for at, (name, given) in enumerate(zip(self._names, cast(Row, batch.values), strict=True)):
            if isinstance(given, dict):
                each = [_remaining(old[at], new[at]) for old, new in zip(rows, made, strict=True)]
                for part, values in given.items():
                    own = [objects[part] for objects in each]
                    outputs[f"{name}.{part}"] = own if isinstance(values, list) else Ragged.of(own)
                continue
            is_ragged = isinstance(given, Ragged)
            for row in made:
                self._augmenter.require_one_form(
                    rows[0][at], plain[at], row[at], is_ragged=is_ragged
                )
            tensors = [row[at].as_subclass(Tensor) for row in made]
            outputs[name] = Ragged.of(tensors) if is_ragged else torch.stack(tensors)
        return Batch(outputs, batch.targets)

    def _wrapped(self, row: Row) -> Row:
        sizes = {tuple(own.shape[-2:]) for own in row if isinstance(own, Tensor)}
        can_move = (
            "boxes" in own if isinstance(own, dict) else getattr(own, "ndim", 0) > 1 for own in row
        )
        if len(sizes) != 1 or not all(can_move):
            raise UsageError(
                f"The step '{self._step}' takes images and masks of one size, and their objects. "
                "Check its `input:`."
            )
        return tuple(_wrapped(own, min(sizes)) for own in row)


def _wrapped(value: Any, size: tuple[int, ...]) -> Any:
    if not isinstance(value, dict):
        is_mask = value.ndim == 2 and not value.is_floating_point()
        return (tv_tensors.Mask if is_mask else tv_tensors.Image)(value.clone())
    boxes = tv_tensors.BoundingBoxes(value["boxes"].clone(), format="XYXY", canvas_size=size)
    # `labels` numbers the objects, which tells those that a transform has dropped.
    objects = {"boxes": boxes, "labels": torch.arange(len(boxes))}
    return objects | (
        {"masks": tv_tensors.Mask(value["masks"].clone())} if "masks" in value else {}
    )


def _remaining(old: dict[str, Any], new: dict[str, Tensor]) -> dict[str, Any]:
    """Without the objects that have left the picture."""
    moved = {part: values.as_subclass(Tensor) for part, values in new.items()}
    is_seen = (moved["boxes"][:, :2] < moved["boxes"][:, 2:]).all(1)
    kept, count = moved.pop("labels")[is_seen], len(old["boxes"])

    def remaining(part: str, values: Any) -> Any:
        if part in moved:
            return moved[part][is_seen]
        if isinstance(values, Tensor):
            return values[kept] if values.shape[:1] == (count,) else values
        return (
            joined(map(names_of(values).__getitem__, kept.tolist())) if part == "labels" else values
        )

    return {part: remaining(part, values) for part, values in old.items()}
