"""Volumes and their masks as fields."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.library import volume_library
from tensorprep.tasks.codecs.volumes.grid import Grid, mapped, require_small, resampled
from tensorprep.tasks.codecs.volumes.volume import Volume, volume_at
from tensorprep.tasks.core.codec import Codec, require_batch
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.geometry.view import View
from tensorprep.tasks.core.samples import Samples


class VolumeCodec(Codec):
    """Decodes a volume as float32 [C, X, Y, Z] in RAS. The schema has its `channels`."""

    name = description = "volumes"
    default_steps = ("load",)
    is_slow = is_row_wise = follows_samples = True
    options: ClassVar[dict[str, Any]] = {"spacing": None, "sides": None, "clip": None}

    @property
    def form(self) -> Form:
        return Form("float32", [self.schema["channels"], *self._sides], content="volume")

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        return cast(Samples, [*map(volume_at, given)])

    def decode_row(self, sample: Any, view: View | None, notice: Callable[[str], None]) -> Array:
        return self.decode_on(sample, sample)

    def decode_on(self, sample: Any, leader: Any) -> Array:
        if sample.channels != (channels := self.schema["channels"]):
            raise Reject(f"it has {sample.channels} channels, and the others have {channels}")
        (old, new), own = self._grids(leader), sample.grid.in_ras()
        values = sample.grid.turned(sample.values(np.float32))
        if not old.is_same(own):
            if not own.overlaps(old):
                raise Reject(f"it has {own}, beside the {old} that it follows; register it")
            values = mapped(values, own, new, nearest=False, beyond="grid-constant")
        elif new != old:
            values = resampled(values, old, new, nearest=False)
        return np.asarray(values.clip(*bounds) if (bounds := self.schema.get("clip")) else values)

    @property
    def _sides(self) -> list[int]:
        return list(self.schema.get("sides") or [VARIES] * 3)

    def _grids(self, volume: Volume) -> tuple[Grid, Grid]:
        """Return a volume's grid in RAS, and the grid that it is loaded on."""
        volume_library("nibabel")
        spacing: Sequence[float] | None = self.schema.get("spacing")
        old = volume.grid.in_ras()
        if sides := self.schema.get("sides"):
            straight = old.with_spacing(old.spacing.tolist()) if old.is_sheared else old
            require_small(volume.channels, sides, "lower the load step's `size:`")
            return old, straight.with_shape(sides)
        if old.is_sheared and not spacing:
            raise Reject("its slices are tilted; give the load step a `spacing:` to resample it")
        new = old.with_spacing(spacing) if spacing else old
        require_small(volume.channels, new.shape, "raise the load step's `spacing:`")
        return old, new


class VolumeMaskCodec(VolumeCodec):
    """Decodes a volume's mask as whole numbers [X, Y, Z]. The schema has their `dtype`."""

    name = description = "volume masks"
    options: ClassVar[dict[str, Any]] = {"spacing": None, "sides": None}

    @property
    def form(self) -> Form:
        return Form(self.schema["dtype"], self._sides, content="mask")

    def decode_on(self, sample: Any, leader: Any) -> Array:
        (old, new), own = self._grids(leader), sample.grid.in_ras()
        if not (old.is_same(own) or _is_part(own, old)):
            raise Reject(
                f"the file has {own}, but the volume has {old}; save it with the volume's affine"
            )
        values = sample.grid.turned(mask_values(sample))
        if values.dtype != np.uint8 and self.schema["dtype"] == "uint8":
            raise Reject("the file has values beyond 0 to 255, unlike the others")
        if not old.is_same(own):
            return cast(Array, mapped(values, own, new, nearest=True, beyond="grid-constant")[0])
        return cast(Array, (resampled(values, old, new, nearest=True) if new != old else values)[0])


def mask_values(mask: Volume) -> Array:
    """Return a mask's values as uint8 or else int32, or reject it if they are no classes."""
    if mask.channels > 1:
        raise Reject(f"the file has {mask.channels} channels; read it `as: volume`")
    if (values := mask.values()).dtype == np.uint8:
        return values
    with np.errstate(invalid="ignore"):
        # A header's slope, by which floats were saved as integers, leaves them a little off.
        whole = (np.rint(values) if values.dtype.kind == "f" else values).astype(np.int32)
    if values.dtype.kind == "f" and not abs(whole - values).max() < 0.01:
        raise Reject("the file's values are not all whole numbers; read it `as: volume`")
    return whole.astype(np.uint8) if whole.min() >= 0 and whole.max() <= 255 else whole


def _is_part(mask: Grid, volume: Grid) -> bool:
    """Whether a mask of another shape lies inside its volume and parallel to it, like a crop."""
    axes, corners = volume.indices_of(mask)[:3, :3], volume.places_of(mask)
    is_parallel = np.allclose(axes, np.diag(np.diag(axes)), 0, 1e-3)
    is_inside = (corners > -1).all() and (corners < volume.shape).all()
    has_place = not np.allclose(abs(mask.affine), np.eye(4))  # or it was saved without one
    return bool(mask.shape != volume.shape and is_parallel and is_inside and has_place)
