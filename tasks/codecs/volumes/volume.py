"""A row's volume before it is decoded: its files in order, and its grid."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorprep.errors import Reject, UsageError, explained
from tensorprep.storage.keys import Array, content_key
from tensorprep.tasks.codecs.volumes.dicom import Slice, is_dicom, read_slice, slice_of, stack
from tensorprep.tasks.codecs.volumes.grid import Grid, require_small
from tensorprep.tasks.codecs.volumes.nifti import nifti_outline, read_nifti
from tensorprep.tasks.core.files.opening import open_file, read_file
from tensorprep.tasks.core.samples import Clip, Keyed


@dataclass(frozen=True)
class Volume(Keyed):
    """The slices of one DICOM series, or NIfTI files whose channels are joined."""

    files: tuple[Clip, ...]
    grid: Grid
    channels: int = 1
    is_series: bool = False

    @classmethod
    def of_series(cls, files: Sequence[Clip], slices: Sequence[Slice]) -> "Volume":
        order, grid = stack(slices)
        return cls(tuple(files[at] for at in order), grid, is_series=True)

    @classmethod
    def of_channels(cls, parts: Sequence["Volume"]) -> "Volume":
        if len(parts) == 1:
            return parts[0]
        if any(part.is_series or not part.grid.is_same(parts[0].grid) for part in parts):
            raise Reject("its channels lie on different grids; register them to one")
        channels = sum(part.channels for part in parts)
        require_small(channels, parts[0].grid.shape, "cut it into parts")
        return cls(tuple(file for part in parts for file in part.files), parts[0].grid, channels)

    @property
    def key(self) -> bytes:  # type: ignore[override]
        keys = [file.key for file in self.files]
        return keys[0] if len(keys) == 1 else content_key(b"".join(keys))

    def values(self, dtype: Any = None) -> Array:
        """Decode it as [C, X, Y, Z] on its own grid."""
        read, parts = read_slice if self.is_series else read_nifti, []
        for clip in self.files:
            with clip.open() as file:
                parts.append(np.asarray(read(file), dtype))
        if self.is_series:
            return np.moveaxis(np.stack(parts), 0, -1)[None]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def volume_at(given: Any) -> Volume:
    """Return the volume in a NIfTI file, in a list of those, or in the folder of one series."""
    if isinstance(given, list | tuple) and given:
        return Volume.of_channels([*map(volume_at, given)])
    if not isinstance(given, str | os.PathLike):
        raise UsageError("Give a volume as the path of a NIfTI file, or of a DICOM series' folder.")
    try:
        with explained(f"read {(path := os.fspath(given))}"):
            if os.path.isdir(path):
                return _series_in(path)
            with open_file(path) as file:
                outline = nifti_outline(file)
            return Volume((Clip.at(path),), *outline)
    except Reject as reason:
        raise UsageError(f"Cannot read {path} as a volume: {reason}.") from None


def _series_in(folder: str) -> Volume:
    found: dict[str, Slice] = {}
    for path in (entry.path for entry in os.scandir(folder) if entry.is_file()):
        if is_dicom(read_file(path, 132)):
            with open_file(path) as file:
                found |= {path: header} if (header := slice_of(file, path)) else {}
    if (count := len({header.series for header in found.values()})) != 1:
        raise Reject(f"it holds {count} DICOM series, and not one")
    return Volume.of_series([*map(Clip.at, found)], [*found.values()])
