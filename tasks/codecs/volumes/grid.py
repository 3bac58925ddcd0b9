"""Where a volume's voxels lie, and how to bring them to RAS and to another spacing."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array

MAX_VALUES = 2**30
_MOST_SHEAR = 0.005  # as a cosine; rounded positions give less
_SAME_PLACE = 0.1  # of a voxel


class Grid(NamedTuple):
    """A volume's three sides, and the matrix that takes a voxel's index to millimetres in RAS."""

    shape: tuple[int, ...]
    matrix: tuple[float, ...]  # 4 x 4, row by row

    @classmethod
    def of(cls, shape: Sequence[int], affine: Array) -> "Grid":
        if not (np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3):
            raise Reject("its header gives the voxels no size or no direction")
        return cls(tuple(map(int, shape)), tuple(affine.ravel().tolist()))

    @property
    def affine(self) -> Array:
        return np.reshape(self.matrix, (4, 4))

    @property
    def spacing(self) -> Array:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def is_sheared(self) -> bool:
        """Whether its axes are not at right angles, as when a scanner's gantry was tilted."""
        directions = self.affine[:3, :3] / self.spacing
        return bool(abs(directions.T @ directions - np.eye(3)).max() > _MOST_SHEAR)

    def in_ras(self) -> "Grid":
        """Return the grid with its axes swapped and flipped to point right, forward and up."""
        from nibabel.orientations import inv_ornt_aff

        turn = self._turn
        shape = np.array(self.shape)[turn[:, 0].argsort()]
        return Grid.of(shape.tolist(), self.affine @ inv_ornt_aff(turn, self.shape))

    def turned(self, values: Array) -> Array:
        """Return a view of this grid's [C, X, Y, Z] values, on the grid that `in_ras` gives."""
        from nibabel.orientations import apply_orientation

        turned: Array = apply_orientation(np.moveaxis(values, 0, -1), self._turn)
        return np.moveaxis(turned, -1, 0)

    def with_spacing(self, spacing: Sequence[float]) -> "Grid":
        """Return a grid at right angles that covers this one, as MONAI's `Spacing` lays it."""
        rotation, triangle = np.linalg.qr(self.affine[:3, :3])
        affine = np.eye(4)
        affine[:3, :3] = rotation * np.sign(np.diag(triangle)) * spacing
        corners = Grid.of(self.shape, affine).places_of(self)
        shape = np.rint(np.ptp(corners, axis=0) + 1)
        if (is_least := np.isclose(corners - corners.min(0), 0).all(1)).any():
            affine[:3, 3] = affine[:3, :3] @ corners[is_least.argmax()]
        else:  # no corner comes first on all axes, if only by rounding, and so the centres meet
            affine[:3, 3] = self.affine[:3] @ [*np.divide(self.shape, 2), 1]
            affine[:3, 3] -= affine[:3, :3] @ (shape / 2)
        return Grid.of(shape.tolist(), affine)

    def with_shape(self, shape: Sequence[int]) -> "Grid":
        """Return a grid of so many voxels that fills the same space, as `interpolate` lays it."""
        scaling = np.diag([*(steps := np.divide(self.shape, shape)), 1])
        scaling[:3, 3] = (steps - 1) / 2
        return Grid.of(shape, self.affine @ scaling)

    def places_of(self, other: "Grid") -> Array:
        """Return the indices in this grid of another's eight corners."""
        corners = np.array([(*c, 1) for c in product(*((0, side - 1) for side in other.shape))])
        return np.asarray(corners @ self.indices_of(other).T)[:, :3]

    def indices_of(self, other: "Grid") -> Array:
        """Return the matrix that takes an index in another grid to the same place in this one."""
        return np.linalg.solve(self.affine, other.affine)

    def is_same(self, other: "Grid") -> bool:
        if self.shape != other.shape:
            return False
        return bool(abs(self.places_of(other) - self.places_of(self)).max() <= _SAME_PLACE)

    def overlaps(self, other: "Grid") -> bool:
        corners = self.places_of(other)
        return bool((corners.max(0) > -1).all() and (corners.min(0) < self.shape).all())

    def __str__(self) -> str:
        sides, origin = " x ".join(map(str, self.shape)), self.affine[:3, 3]
        return f"{sides} voxels of {in_words(self.spacing)} mm from ({in_words(origin, ', ')})"

    @property
    def _turn(self) -> Array:
        from nibabel.orientations import io_orientation

        return np.asarray(io_orientation(self.affine))


def in_words(numbers: Array, between: str = " x ") -> str:
    return between.join(f"{number:.4g}" for number in numbers)


def require_small(channels: int, shape: Sequence[int], remedy: str) -> None:
    if (count := channels * math.prod(shape)) > MAX_VALUES:
        raise Reject(f"it would have {count:,} values, and the limit is {MAX_VALUES:,}; {remedy}")


def resampled(values: Array, old: Grid, new: Grid, *, nearest: bool) -> Array:
    """Return [C, X, Y, Z] values on another spacing or shape. The old edges repeat outwards."""
    if old.is_sheared:
        return mapped(values, old, new, nearest=nearest, beyond="nearest")
    steps, starts = np.diag(matrix := old.indices_of(new))[:3], matrix[:3, 3]
    for axis in np.argsort(-steps).tolist():  # the axes that shrink go first, to spare memory
        places = (starts[axis] + np.arange(new.shape[axis]) * steps[axis]).clip(
            0, old.shape[axis] - 1
        )
        if len(places) == old.shape[axis] and np.allclose(places, np.arange(len(places)), 0, 1e-3):
            continue
        if nearest:
            values = values.take(np.rint(places.round(6)).astype(np.int64), axis + 1)
            continue
        lower = places.astype(np.int64)
        weights = (places - lower).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        first = values.take(lower, axis + 1)
        values = values.take(lower + (places > lower), axis + 1)
        values -= first
        values *= weights
        values += first
    return values


def mapped(values: Array, old: Grid, new: Grid, *, nearest: bool, beyond: str) -> Array:
    """Return [C, X, Y, Z] values on any other grid. `beyond` is SciPy's mode for the outside."""
    from scipy.ndimage import affine_transform

    options = {"output_shape": new.shape, "order": 0 if nearest else 1, "mode": beyond}
    return np.stack([affine_transform(part, old.indices_of(new), **options) for part in values])
