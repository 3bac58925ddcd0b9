"""A dataset whose targets are a column, such as masks, objects or transcripts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tensorprep.storage.batch import as_lists, moved
from tensorprep.storage.column import Column
from tensorprep.tasks.loaders.dataset import Inputs, RowDataset
from tensorprep.tasks.loaders.drawn.samples import Drawn
from tensorprep.tasks.loaders.layout import Part, Place, is_mask
from tensorprep.tasks.loaders.ragged.shaping import TARGET, Shaper, Shaping


class TargetDataset(RowDataset):
    """A dataset with a column as its targets. Masks and objects come as torchvision takes them."""

    def __init__(self, target: Column | dict[str, Column], is_marks: bool, *arguments: Any) -> None:
        """`is_marks` says that the target is known to hold masks, whatever their axes."""
        self._target = target if isinstance(target, dict) else {TARGET: target}
        self._are_objects = {"boxes", "labels"} <= self._target.keys()
        self._are_masks = not isinstance(target, dict) and is_mask(
            target.dtype, 2 if is_marks else len(target._form.shape)
        )
        super().__init__(*arguments)

    @property
    def named_columns(self) -> dict[str, Column]:
        return self._named | (self._target if TARGET in self._target else {})

    def shape_batches(self, shaping: Shaping) -> None:
        super().shape_batches(shaping)
        column = self._target.get(TARGET)
        shaper = Shaper(is_stacked=column is not None and column.dtype is not object)
        if column is not None and self.is_ragged(column):
            if self._are_masks and shaping.stacked:  # as their images are
                shaping = shaping._replace(stacked=[TARGET])
            shaper = self._shaper(TARGET, column, shaping)
        is_listed = self._are_objects and not (shaping.is_asked or self._is_dict)
        self._collate = self.collate = _Collate(self.collate, is_listed, shaper)

    def __getitems__(self, indices: Sequence[Any]) -> list[tuple[Any, Tensor]]:
        samples = super().__getitems__(indices)
        if not self._is_scaled_late:
            return samples
        return [(tree_map_only(Tensor, _as_shares, inputs), target) for inputs, target in samples]

    @property
    def _is_scaled_late(self) -> bool:
        """Whether pixels go from bytes to shares after the transform, and not before it."""
        has_pixels = self._are_objects or self._are_masks
        return has_pixels and self._apply is not None and self._apply.takes_bytes

    @property
    def _has_epochs(self) -> bool:
        return super()._has_epochs or any(column.epochs for column in self._target.values())

    def _target_parts(self) -> dict[Place, Part | None]:
        return {(1, name or None): self._part(column) for name, column in self._target.items()}

    def _read(self, draw: Any) -> tuple[Inputs, Any]:
        inputs, targets = self._samples_of(draw)
        return inputs, self._collate.shaper.join(targets)

    def _samples_of(self, draw: Any) -> tuple[Inputs, Any]:
        drawn = self._draw(draw)
        return self._inputs(drawn)[0], self._each_target(drawn)

    def _targets(self, draw: Any) -> Any:
        return self._collate.shaper.join(self._each_target(self._draw(draw)))

    def _each_target(self, drawn: Drawn) -> list[Any]:
        parts = {name: as_lists(drawn.targets(column)) for name, column in self._target.items()}
        if self._are_objects:  # 0 is the background
            parts["labels"] = [labels + 1 for labels in parts["labels"]]
        if TARGET in parts:
            return [value.long() if self._are_masks else value for value in parts[TARGET]]
        targets = [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]
        return [*map(_without_crowds, targets)] if self._are_objects else targets

    def _completed(self, column: Column, values: Any) -> Any:
        values = super()._completed(column, values)
        is_scaled = (self._are_objects or self._are_masks) and not self._is_scaled_late
        return moved(values, _as_shares) if is_scaled else values

    def _finish(self, inputs: Inputs) -> Any:
        finished = super()._finish(inputs)
        return list(finished) if self._collate.is_listed else finished


@dataclass(frozen=True)
class _Collate:
    usual: Callable[..., Any]
    is_listed: bool  # the inputs come as a list, whatever their shapes
    shaper: Shaper  # of the targets

    def __call__(self, samples: list[tuple[Any, Any]]) -> list[Any]:
        inputs, targets = map(list, zip(*samples, strict=True))
        joined = inputs if self.is_listed else self.usual([(row, 0) for row in inputs])[0]
        return [joined, self.shaper.join(targets)]


def _without_crowds(objects: dict[str, Any]) -> dict[str, Any]:
    """Drop the boxes around crowds, which would teach a model to find a crowd as one object."""
    if "iscrowd" not in objects or (is_single := objects["iscrowd"] == 0).all():
        return objects
    return {
        name: part[is_single] if getattr(part, "shape", ())[:1] == is_single.shape else part
        for name, part in objects.items()
    }


def _as_shares(values: Tensor) -> Tensor:
    return values / 255 if values.dtype == torch.uint8 else values
