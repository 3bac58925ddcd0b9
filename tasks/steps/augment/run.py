"""Apply transforms to each row under its own seed. An image's masks and objects move with it."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torchvision import tv_tensors

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Batch, Values, as_lists, partwise
from tensorprep.storage.class_names import joined, names_of
from tensorprep.storage.format.table import NO_EPOCH
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import dtype_name
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.numerics import own_generators, seed_generators
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.steps.augment.transforms import build_transforms, largest_side
from tensorprep.tasks.steps.own import CodeStep, failure

_BATCH_PIXELS = 2**22

Row: TypeAlias = tuple[Any, ...]  # a value for each input


class Augmenter:
    """Applies an augment step's transforms to each row, with the generators seeded for that row."""

    def __init__(self, step: CodeStep, stream: tuple[int, int]) -> None:
        self._step, self._stream = step, stream
        given = step.own_code.target if step.own_code else step.settings()
        self._train = build_transforms(step.name, given["transforms"])
        self._eval = build_transforms(step.name, given.get("eval", []))
        side = largest_side([*self._train, *self._eval])
        # Batches are sized for the loaded rows, which transforms may enlarge many times over.
        enlarges = side**2 > step.origin.form.nbytes
        self.batch_size = max(_BATCH_PIXELS // side**2, 1) if enlarges else None

    def __call__(self, values: Tensor, info: RowInfo) -> Tensor:
        values = values.cpu()  # on a device, transforms would draw from that one's generator
        plain, made = self.each_row(lambda row: (values[row].clone(),), info)
        for (row,) in made:
            self.require_one_form(values[0], plain[0], row)
        return torch.stack([row.as_subclass(Tensor) for (row,) in made])

    def each_row(self, copy_of: Callable[[int], Row], info: RowInfo) -> tuple[Row, list[Row]]:
        """Transform each row. Return what the first would give as a test row, and all results."""
        seeds, rows = info.seeds("augment", *self._stream).tolist(), []
        with own_generators(), self._step.running(), torch.no_grad():
            for at, seed in enumerate(seeds):
                given = copy_of(at)
                try:
                    if not at:
                        plain = _apply(self._eval, copy_of(at), seed)
                    is_training = info.epochs[at] != NO_EPOCH
                    rows.append(_apply(self._train if is_training else self._eval, given, seed))
                except Exception as error:
                    raise failure(self._step.name, f"the row {info.ids()[at]}", error) from error
        return plain, rows

    def require_one_form(
        self, given: Tensor, plain: Any, made: Any, *, is_ragged: bool = False
    ) -> None:
        name = self._step.name
        if not isinstance(made, Tensor) or not isinstance(plain, Tensor):
            raise UsageError(f"The transforms of '{name}' must take a tensor and return one.")
        if {made.dtype, plain.dtype} != {given.dtype}:
            raise UsageError(
                f"The transforms of '{name}' must keep the rows {dtype_name(given)}. Take ToDtype "
                "and Normalize out, and put a `normalise` step below it."
            )
        if made.shape != plain.shape and not is_ragged:
            raise UsageError(
                f"The transforms of '{name}' give training rows the shape {list(made.shape)}, but "
                f"val and test rows have {list(plain.shape)}. Keep the size, bring those to it "
                "with `eval:` transforms such as CenterCrop, or give the transforms to the loader "
                "as `transform=`, which takes any sizes."
            )


def _apply(transforms: list[Callable[..., Any]], row: Row, seed: int) -> Row:
    if transforms:
        seed_generators(seed)
    for transform in transforms:
        made = transform(*row)
        if len(row) > 1 and not (isinstance(made, tuple | list) and len(made) == len(row)):
            raise TypeError(f"a transform must return as many values as it takes, here {len(row)}")
        row = tuple(made) if len(row) > 1 else (made,)
    return row


class Joint:
    """Moves an image and its masks or objects by one draw, as torchvision's `tv_tensors`.

    A dict with `boxes` counts as objects, whole numbers on two axes as a mask, and all else as an
    image.
    """

    def __init__(self, step: Step, names: list[str], augmenter: Augmenter) -> None:
        self._step, self._names, self._augmenter = step.name, names, augmenter
        self._are_masks = [form.content == "mask" for form in step.input_forms]

    def __call__(self, batch: Batch, info: RowInfo) -> Batch:
        inputs = as_lists(batch.on_cpu().values)
        rows = [partwise(itemgetter(row), inputs) for row in range(len(batch))]
        plain, made = self._augmenter.each_row(lambda row: self._wrapped(rows[row]), info)
        outputs: dict[str, Values] = {}
        for at, (name, given) in enumerate(zip(self._names, cast(Row, batch.values), strict=True)):
            if isinstance(given, dict):
                each = [_remaining(old[at], new[at]) for old, new in zip(rows, made, strict=True)]
                for part, values in given.items():
                    column = [objects[part] for objects in each]
                    outputs[f"{name}.{part}"] = (
                        column if isinstance(values, list) else Ragged.of(column)
                    )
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
        sizes = {tuple(value.shape[-2:]) for value in row if isinstance(value, Tensor)}
        can_move = (
            "boxes" in value if isinstance(value, dict) else getattr(value, "ndim", 0) > 1
            for value in row
        )
        if len(sizes) != 1 or not all(can_move):
            raise UsageError(
                f"The step '{self._step}' takes images and masks of one size, and their objects. "
                "Check its `input:`."
            )
        pairs = zip(row, self._are_masks, strict=True)
        return tuple(_wrapped(value, min(sizes), is_mask) for value, is_mask in pairs)


def _wrapped(value: Any, size: tuple[int, ...], is_mask: bool) -> Any:
    if not isinstance(value, dict):
        is_mask |= value.ndim == 2 and not value.is_floating_point()
        return (tv_tensors.Mask if is_mask else tv_tensors.Image)(value.clone())
    boxes = tv_tensors.BoundingBoxes(value["boxes"].clone(), format="XYXY", canvas_size=size)
    # `labels` numbers the objects, which tells those that a transform has dropped.
    objects = {"boxes": boxes, "labels": torch.arange(len(boxes))}
    return objects | (
        {"masks": tv_tensors.Mask(value["masks"].clone())} if "masks" in value else {}
    )


def _remaining(old: dict[str, Any], new: dict[str, Tensor]) -> dict[str, Any]:
    """Return the transformed objects, without those that have left the picture."""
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
