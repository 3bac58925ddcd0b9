"""A dataset whose targets are a column, such as masks, objects or transcripts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from tensorprep.storage.batch import as_lists, moved
from tensorprep.storage.column import Column
from tensorprep.tasks.loaders.dataset import Inputs, RowDataset
from tensorprep.tasks.loaders.layout import Part, Place, is_mask
from tensorprep.tasks.loaders.ragged.units import rows_of


class TargetDataset(RowDataset):
    """A dataset with a column as its targets. Masks and objects come as torchvision takes them."""

    def __init__(self, target: Column | dict[str, Column], *arguments: Any) -> None:
        self._target = target if isinstance(target, dict) else {"": target}
        self._are_objects = {"boxes", "labels"} <= self._target.keys()
        self._are_masks = not isinstance(target, dict) and is_mask(
            target.dtype, len(target._form.shape)
        )
        super().__init__(*arguments)

    def shape_batches(self, pad: float | None, *, is_stacked: bool) -> None:
        super().shape_batches(pad, is_stacked=is_stacked)
        column = self._target.get("")
        is_even = column is not None and not (column._reads_as_list or column.dtype is object)
        is_even |= self._are_masks and is_stacked and pad is None  # as their images are
        is_listed = self._are_objects and not (is_stacked or pad is not None or self._is_dict)
        self._collate = self.collate = _Collate(self.collate, is_listed, is_even)

    @property
    def _has_epochs(self) -> bool:
        return super()._has_epochs or any(column.epochs for column in self._target.values())

    def _target_parts(self) -> dict[Place, Part | None]:
        return {(1, name or None): Part.of(c, self._rows) for name, c in self._target.items()}

    def _read(self, draw: Any) -> tuple[Inputs, Any]:
        return super()._read(draw)[0], self._targets(draw)

    def _targets(self, draw: Any) -> Any:
        rows, epoch = self._rows[rows_of(draw)], int(self._epoch)
        parts = {
            name: as_lists(column._finish(column._take(rows, epoch).values))
            for name, column in self._target.items()
        }
        if self._are_objects:  # 0 is the background
            parts["labels"] = [labels + 1 for labels in parts["labels"]]
        if "" not in parts:
            targets = [
                dict(zip(parts, values, strict=True))
                for values in zip(*parts.values(), strict=True)
            ]
            targets = [*map(_without_crowds, targets)] if self._are_objects else targets
        else:
            targets = [value.long() if self._are_masks else value for value in parts[""]]
        return self._collate.targets(targets)

    def _completed(self, column: Column, values: Any) -> Any:
        values = super()._completed(column, values)
        return moved(values, _as_shares) if self._are_objects or self._are_masks else values

    def _finish(self, inputs: Inputs) -> Any:
        finished = super()._finish(inputs)
        return list(finished) if self._collate.is_listed else finished


@dataclass(frozen=True)
class _Collate:
    usual: Callable[..., Any]
    is_listed: bool  # the inputs come as a list, whatever their shapes
    is_even: bool  # the targets have one shape, and are stacked

    def __call__(self, samples: list[tuple[Any, Any]]) -> list[Any]:
        inputs, targets = map(list, zip(*samples, strict=True))
        joined = inputs if self.is_listed else self.usual([(row, 0) for row in inputs])[0]
        return [joined, self.targets(targets)]

    def targets(self, rows: list[Any]) -> Any:
        return default_collate(rows) if self.is_even else rows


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
