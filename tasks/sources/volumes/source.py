"""A folder of volumes, with any masks that their names pair them with."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tensorprep.errors import Reject, explained
from tensorprep.tasks.codecs.volumes.dicom import is_dicom
from tensorprep.tasks.codecs.volumes.volume import Volume
from tensorprep.tasks.core.files.listing import File, named
from tensorprep.tasks.core.files.opening import read_file
from tensorprep.tasks.sources.base.scan import Scan, with_fields
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.layouts import read_layout
from tensorprep.tasks.sources.source import Claim, Evidence, Source
from tensorprep.tasks.sources.volumes.cases import apply_conventions
from tensorprep.tasks.sources.volumes.pairing import masks_among, pair_up
from tensorprep.tasks.sources.volumes.reader import (
    VOLUME_SUFFIXES,
    Volumes,
    find_volumes,
    read_volume_masks,
)

_FILES_TRIED = 3
_WITH_SUFFIX = re.compile(r"\.[^\W\d]\w*$")


class VolumeSource(Source[SourceSpec]):
    """NIfTI files and DICOM series, as the field `scan`. Any masks are the field `mask`."""

    name, suffixes, holds_many_rows = "volume", VOLUME_SUFFIXES, False
    may_be_origin = True

    @property
    def field(self) -> str:
        return "scan"

    def claim(self) -> Claim | None:
        files = self.recognised()
        return self.claiming([*files, *self._bare_dicom()] if files else (), Evidence.NAMED)

    def guess(self) -> Claim | None:
        return self.claiming(self._bare_dicom(), Evidence.NAMED)

    def scan(self, claim: Claim) -> Scan:
        files = {file.id: file for file in claim.files}
        masks = {name: files.pop(name) for name in masks_among(files)}
        volumes = find_volumes([*files.values()], self.cache)
        paths = _paths(volumes)
        of_masks, mask_rows = self._pair(volumes, paths, masks) if masks else (None, {})
        ids = sorted(volumes.by_id, key=paths.__getitem__)
        others = self.listing.without(claim.files)
        layout = read_layout([paths[name] for name in ids], self.spec, others, self.cache)
        ids = [ids[at] for at in layout.used]
        scan = volumes.scan(ids)
        scan.ids = [paths[name] for name in ids]
        scan.used |= {*ids} - {*scan.ids}
        apply_conventions(layout, scan, self.spec)
        if of_masks is None:
            return layout.describe(scan)
        of_masks = of_masks.take(np.array([mask_rows[name] for name in ids], np.int64))
        of_masks.rejected = []  # they are told as their rows' reasons
        scan = layout.describe(with_fields({"scan": scan, "mask": of_masks}))
        self._name_classes(scan, others)
        return scan

    def _bare_dicom(self) -> Sequence[File]:
        """Return the files without a suffix if they are DICOM, which scanners often write so."""
        files = named(self.listing.files, lambda name: not _WITH_SUFFIX.search(name))
        with explained(f"read {self.spec.place}"):
            tried = files[:: len(files) // _FILES_TRIED + 1]
            are_dicom = any(is_dicom(read_file(file.path, 132)) for file in tried)
        return files if are_dicom else ()

    def _pair(
        self, volumes: Volumes, paths: dict[str, str], masks: dict[str, File]
    ) -> tuple[Scan, dict[str, int]]:
        """Keep the volumes with a usable mask. Return the masks, and each volume's row there."""
        broken = dict(volumes.rejected)
        pairs = pair_up({name: name for name in broken} | paths, [*masks])
        scan = read_volume_masks(
            [masks[name] for name in pairs.masks.values()], self.spec, self.cache
        )
        places, reasons = {name: at for at, name in enumerate(scan.ids)}, dict(scan.rejected)
        found, volumes.by_id = volumes.by_id, {}
        pairs.rejected = [(name, why) for name, why in pairs.rejected if name not in broken]
        for name, mask in pairs.masks.items():
            try:
                if mask in reasons:
                    raise Reject(f"its mask, {mask}, is rejected: {reasons[mask]}")
                if lost := next((part for part in pairs.channels[name] if part in broken), None):
                    raise Reject(f"its channel {lost} is rejected")
                volumes.by_id[name] = Volume.of_channels([found[n] for n in pairs.channels[name]])
            except Reject as reason:
                if name not in broken:
                    pairs.rejected.append((name, str(reason)))
        volumes.absorb(pairs)
        return scan, {name: places[pairs.masks[name]] for name in volumes.by_id}

    def _name_classes(self, scan: Scan, others: Sequence[File]) -> None:
        """Take the names of the masks' numbers from a dataset.json of Decathlon's or nnU-Net's."""
        file = next((file for file in others if file.name == "dataset.json"), None)
        if scan.classes or not file:
            return
        with (
            explained(f"read {file.path}"),
            suppress(ValueError, KeyError, TypeError, AttributeError),
        ):
            pairs = json.loads(read_file(file.path))["labels"].items()
            names = {int(v if type(v) is int else k): k if type(v) is int else v for k, v in pairs}
            scan.classes = [str(names[number]) for number in range(len(names))]
            scan.used.add(file.id)


def _paths(volumes: Volumes) -> dict[str, str]:
    """Return the id of each volume's row: a series that has a folder to itself goes by that."""
    folders = Counter(map(posixpath.dirname, [*volumes.by_id, *dict(volumes.rejected)]))
    return {
        name: folder if volume.is_series and folder and folders[folder] == 1 else name
        for name, volume in volumes.by_id.items()
        for folder in [posixpath.dirname(name)]
    }
