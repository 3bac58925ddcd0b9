"""Draw patches of images and volumes. A patch reads only its own part of a stored row."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Batch
from tensorprep.storage.column import Column
from tensorprep.storage.keys import Array, Positions, scramble
from tensorprep.storage.tensors import as_dtype, to_tensor
from tensorprep.tasks.loaders.drawn.samples import Bits, Dice, Drawn, Samples, below

_SLABS = 32


class Patches(Samples):
    """Makes `count` samples of each row. Each is one box of the row's image and of all on it.

    An image that is smaller than the patch is padded with zeros at the end of each axis.
    """

    is_random = True

    def __init__(
        self,
        rows: Positions,
        columns: list[Column],
        sides: list[int],
        count: int,
        foreground: tuple[float, Column] | None,
    ) -> None:
        """The first of the `columns` is the image. `foreground` is a share and the mask."""
        super().__init__(np.repeat(rows, count))
        self.sides, self._count, self._image = np.array(sides), count, columns[0]
        self._shapes = {column.name: self._patch_shape(column, rows) for column in columns}
        self._share, self._foreground = 0.0, None
        if foreground:
            self._share, self._foreground = foreground[0], _Foreground(foreground[1], len(sides))
        self.settings = {"patch": sides, "patches": count, "foreground": self._share}

    def draw(self, indices: Positions, epoch: int, dice: Dice) -> Drawn:
        rows, bits = self.rows[indices], dice.bits("patch")
        room = np.maximum(extents(self._image, rows, epoch, len(self.sides)) - self.sides, 0)
        corners = below(
            np.column_stack([scramble(bits, n) for n in range(room.shape[1])]), room + 1
        )
        if self._foreground:
            is_centred = (bits >> np.uint64(11)) / 2**53 < self._share
            choices = scramble(bits, "foreground")
            for at in np.flatnonzero(is_centred).tolist():
                centre = self._foreground.place(int(rows[at]), epoch, choices[at])
                if centre is not None:
                    corners[at] = (centre - self.sides // 2).clip(0, room[at])
        return _Cut(self, rows, epoch, corners, room + self.sides)

    def names(self, ids: list[str], indices: Positions) -> list[str]:
        numbers = (indices % self._count).tolist()
        return [f"{number} {row_id}" for number, row_id in zip(numbers, ids, strict=True)]

    def shape_of(self, column: Column) -> tuple[int, ...] | None:
        return self._shapes.get(column.name)

    def _patch_shape(self, column: Column, rows: Positions) -> tuple[int, ...]:
        axes, image = len(self.sides), self._image
        if -1 in (channels := column.shape[1:-axes]):
            raise UsageError(
                f"The rows of '{column.name}' differ on an axis that `patch` does not cut. Give it "
                "a side for each axis but the channels."
            )
        for epoch in range(column.epochs or image.epochs or 1):
            ours, theirs = (extents(each, rows, epoch, axes) for each in (column, image))
            if len(others := np.flatnonzero((ours != theirs).any(1))):
                raise UsageError(
                    f"`patch` cuts '{column.name}' where it cuts '{image.name}', but a row has the "
                    f"size {ours[others[0]].tolist()} in one and {theirs[others[0]].tolist()} in "
                    "the other. Load both at one size."
                )
        return (*channels, *self.sides.tolist())


def extents(column: Column, rows: Positions, epoch: int, axes: int) -> Positions:
    """Return the lengths of the last axes of some rows, without reading their values."""
    if column._is_ragged:
        return column._stored_shapes[column._copies(rows, epoch), -axes:]
    return np.tile(column._form.shape[-axes:], (len(rows), 1))


class _Cut(Drawn):
    """Reads the patches of one batch."""

    def __init__(
        self, patches: Patches, rows: Positions, epoch: int, corners: Positions, sizes: Positions
    ) -> None:
        super().__init__(rows, epoch)
        self._patches, self._sizes = patches, sizes
        ends = corners + patches.sides
        bounds = np.stack([corners, ends], 1).tolist()
        self._boxes: list[Any] = [(..., *map(slice, *box)) for box in bounds]

    def inputs(self, column: Column) -> Batch:
        if self._patches.shape_of(column) is None:
            return super().inputs(column)
        batch = Batch(self.targets(column))
        if column._replaces_labels:  # those can only be read with the whole row
            return replace(batch, targets=super().inputs(column).targets)
        return batch

    def targets(self, column: Column) -> Any:
        if self._patches.shape_of(column) is None:
            return super().targets(column)
        dtype, parts = column._form.dtype, []
        for row, box in zip(self.rows.tolist(), self._boxes, strict=True):
            part = np.array(column._view(row, self._epoch)[box], _held_as(dtype), order="C")
            parts.append(column._finish(to_tensor(as_dtype(part, dtype))[None])[0])
        return self._stacked(parts)

    def labels(self, labels: Tensor) -> Tensor:
        sides = self._patches.sides
        if labels.ndim <= len(sides):
            return labels
        if np.any(np.maximum(labels.shape[-len(sides) :], sides) != self._sizes):
            raise UsageError(
                f"`patch` cuts the labels where it cuts the inputs, but their shape "
                f"{list(labels.shape[1:])} does not end in the inputs' sides. Save them so."
            )
        return self._stacked([mask[box] for mask, box in zip(labels, self._boxes, strict=True)])

    def _stacked(self, parts: list[Tensor]) -> Tensor:
        sides = self._patches.sides.tolist()
        stacked = parts[0].new_zeros(len(parts), *parts[0].shape[: -len(sides)], *sides)
        for place, part in zip(stacked, parts, strict=True):
            place[tuple(map(slice, part.shape))] = part
        return stacked


def _held_as(dtype: str) -> str:
    return "int16" if dtype == "bfloat16" else dtype


class _Foreground:
    """Picks a place where a mask is not 0, each as likely as any other.

    A mask is read whole only once, to count its slabs. After that a pick reads one slab.
    """

    def __init__(self, mask: Column, axes: int) -> None:
        self._mask, self._axes = mask, axes
        # For each row: 1 once it is counted, and then the counts. Workers share them.
        shape = len(mask), mask.epochs or 1, 1 + _SLABS
        self._counts = torch.zeros(shape, dtype=torch.int32).share_memory_()

    def place(self, row: int, epoch: int, bits: Bits) -> Positions | None:
        """Return the coordinates that some random bits pick, or None if the mask is all 0."""
        mask = self._mask._view(row, epoch)
        flat, size = mask.reshape(-1), -(-mask.size // _SLABS)
        known = self._counts.numpy()[row, epoch % self._counts.shape[1]]
        if not known[0]:
            known[1:] = [np.count_nonzero(_slab(flat, n, size)) for n in range(_SLABS)]
            known[0] = 1
        if not (ends := known[1:].cumsum())[-1]:
            return None
        number = int(bits) % int(ends[-1])
        slab = int(ends.searchsorted(number, "right"))
        within = np.flatnonzero(_slab(flat, slab, size) != 0)[number - ends[slab]]
        return np.array(np.unravel_index(slab * size + within, mask.shape)[-self._axes :])


def _slab(flat: Array, number: int, size: int) -> Array:
    return flat[number * size : (number + 1) * size]
