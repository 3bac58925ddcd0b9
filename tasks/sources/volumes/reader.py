"""Read the headers of NIfTI and DICOM files, and make a row of each volume."""

import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorprep.errors import Reject, counted
from tensorprep.storage.index.memo import hash_content
from tensorprep.storage.keys import as_keys
from tensorprep.tasks.codecs.volumes.codecs import VolumeCodec, VolumeMaskCodec, mask_values
from tensorprep.tasks.codecs.volumes.dicom import DICOM_SUFFIXES, SEVERAL_FRAMES, Slice, slice_of
from tensorprep.tasks.codecs.volumes.grid import Grid, in_words
from tensorprep.tasks.codecs.volumes.nifti import NIFTI_SUFFIXES, nifti_outline
from tensorprep.tasks.codecs.volumes.volume import Volume, volume_at
from tensorprep.tasks.core.files.listing import File, full_suffix
from tensorprep.tasks.core.files.opening import open_file
from tensorprep.tasks.core.remarks import Remarks
from tensorprep.tasks.core.samples import Clip, Clips, sample_keys
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec

VOLUME_SUFFIXES = NIFTI_SUFFIXES | DICOM_SUFFIXES


@dataclass
class Volumes(Remarks):
    """The volumes in some files, each under the id of its first file."""

    by_id: dict[str, Volume] = field(default_factory=dict)
    patients: dict[str, bytes] = field(default_factory=dict)  # a pseudonym, where DICOM has one

    def scan(self, ids: Sequence[str]) -> Scan:
        """Return a row for each of the named volumes, with these remarks."""
        scan = _scan(VolumeCodec.name, ids, volumes := [self.by_id[name] for name in ids])
        channels = Counter(volume.channels for volume in volumes).most_common(1)
        scan.schema = {"channels": channels[0][0] if channels else 1}
        scan.typical_bytes *= 4 * scan.schema["channels"]
        scan.absorb(self)
        if len({*self.patients.values()}) > 1:  # one for all is what anonymising leaves
            own = zip(ids, scan.keys.tolist(), strict=True)
            scan.groups = sample_keys([self.patients.get(name, key) for name, key in own])
            scan.notes.append("The series of one patient stay in one split.")
        spacings = np.sort([volume.grid.spacing for volume in volumes] or [np.ones(3)])
        if not np.allclose(spacings, spacings[0], 0.01):
            scan.notes.append(
                f"The voxels differ in size, from {in_words(spacings.min(0))} to "
                f"{in_words(spacings.max(0))} mm. The load step's `spacing:` gives them one."
            )
        return scan


def find_volumes(files: Sequence[File], cache: PartCache) -> Volumes:
    """Return a volume for each NIfTI file, and for each DICOM series in each folder."""
    found, series = Volumes(), defaultdict[Any, dict[File, Any]](dict)
    for file, (key, problem, about) in zip(files, cache.read(_examine, files), strict=True):
        clip = Clip(file.path, key, file.status.st_size)
        if problem:
            found.rejected.append((file.id, problem))
        elif about is None:
            found.pass_over("DICOM reports and scouts", [file.id])
        elif is_nifti(file.id):
            found.by_id[file.id] = Volume((clip,), Grid(*about[0]), about[1])
        else:
            header = Slice(*about)
            series[posixpath.dirname(file.id), header.series][file] = clip, header
    revealing = 0
    if any(len(members) > 1 for members in series.values()):
        lone = [
            key
            for key, members in series.items()
            if len(members) == 1 and _is_flat(*members.values())
        ]
        found.pass_over("single slices", (file.id for key in lone for file in series.pop(key)))
    for members in series.values():
        first, *others = sorted(file.id for file in members)
        clips, slices = zip(*members.values(), strict=True)
        found.used.update(others)
        revealing += slices[0].is_named_in_path
        try:
            found.by_id[first] = Volume.of_series(clips, slices)
        except Reject as reason:
            found.rejected.append((first, str(reason)))
        else:
            found.patients |= {first: slices[0].patient} if slices[0].patient else {}
    if revealing:
        found.warnings.append(
            f"The paths of {counted(revealing, 'volume')} hold the patient's name or id, and "
            "the store keeps paths. Rename those folders or files before you share it."
        )
    return found


def read_volumes(files: list[File], source: SourceSpec, cache: PartCache) -> Scan:
    """Return a row for each volume. The other files of a series count as `used`."""
    found = find_volumes(files, cache)
    return found.scan([file.id for file in files if file.id in found.by_id])


def read_volume_masks(files: list[File], source: SourceSpec, cache: PartCache) -> Scan:
    """Return a row for each NIfTI file that holds classes."""
    found = find_volumes(files, cache)
    files = [file for file in files if file.id in found.by_id]
    traits = dict(zip((file.id for file in files), cache.read(_examine_mask, files), strict=True))
    ids = [name for name, (problem, _) in traits.items() if not problem]
    scan = _scan(VolumeMaskCodec.name, ids, [found.by_id[name] for name in ids])
    scan.rejected = found.rejected + [(name, why) for name, (why, _) in traits.items() if why]
    scan.schema = {"dtype": "int32" if any(deep for _, deep in traits.values()) else "uint8"}
    return scan


def is_nifti(path: str) -> bool:
    return full_suffix(path) in NIFTI_SUFFIXES


def _is_flat(member: tuple[Clip, Slice]) -> bool:
    """Whether a lone file is one picture, such as a scout or a dose report, and holds no volume."""
    return member[1].problem != SEVERAL_FRAMES


def _scan(codec: str, ids: Sequence[str], volumes: list[Volume]) -> Scan:
    voxels = sum(math.prod(volume.grid.shape) for volume in volumes) // max(len(volumes), 1)
    keys = as_keys(volume.key for volume in volumes)
    return Scan(codec, [*ids], keys, Clips(volumes), typical_bytes=voxels, is_self_contained=False)


def _examine(path: str) -> tuple[bytes, str, Any]:
    """Return a file's key, any problem, and what its header says, in plain values."""
    with open_file(path) as file:
        key = hash_content(file)
        file.seek(0)
        try:
            if is_nifti(path):
                grid, channels = nifti_outline(file)
                return key, "", (tuple(grid), channels)
            return key, "", tuple(header) if (header := slice_of(file, path)) else None
        except Reject as reason:
            return key, str(reason), None


def _examine_mask(path: str) -> tuple[str, bool]:
    """Return a mask's problem, and whether it has values beyond a byte's."""
    if not is_nifti(path):
        return "a mask must be a NIfTI file; convert it", False
    try:
        return "", mask_values(volume_at(path)).dtype != np.uint8
    except Reject as reason:
        return str(reason), False
