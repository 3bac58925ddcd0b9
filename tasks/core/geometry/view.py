"""What `load` does to an image, so that its annotations can follow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tensorprep.storage.keys import Array

if TYPE_CHECKING:
    from tensorprep.tasks.core.geometry.resize import Span

UPRIGHT = 1
# By EXIF orientation: whether the axes are swapped, and whether x and y are then mirrored.
TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True)
class View:
    """How one image was turned, resized and cropped. It does the same to masks and boxes."""

    size: tuple[int, int]  # width and height, upright
    turn: int
    across: Span
    down: Span

    def turn_for(self, size: tuple[int, int]) -> int | None:
        """Return the orientation to apply to annotations made at that size, or None if none fits.

        Where the size allows both, they are taken to be made on the pixels as they are stored.
        """
        if size == turned_size(self.size, self.turn):
            return self.turn
        return UPRIGHT if size == self.size else None

    def pixels(self, values: Array, turn: int) -> Array:
        return turned(values, turn)[self.down.nearest()][:, self.across.nearest()]

    def boxes(self, corners: Array, turn: int) -> Array:
        swap, *mirrors = TURNS[turn]
        ends = corners[:, 0::2], corners[:, 1::2]
        axes = zip(
            ends[::-1] if swap else ends, mirrors, self.size, (self.across, self.down), strict=True
        )
        moved = [
            span.moved(side - edges[:, ::-1] if mirror else edges)
            for edges, mirror, side, span in axes
        ]
        return np.stack(moved, axis=2).reshape(-1, 4)


def turned(values: Array, turn: int) -> Array:
    """Apply an EXIF orientation to an array whose first two axes are height and width."""
    swap, mirror_x, mirror_y = TURNS[turn]
    values = values.swapaxes(0, 1) if swap else values
    return values[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def turned_size(size: tuple[int, int], turn: int) -> tuple[int, int]:
    return size[::-1] if TURNS[turn][0] else size
