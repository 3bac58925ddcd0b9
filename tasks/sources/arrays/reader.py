"""Tensor, NumPy and IDX files: one, two, or a folder of them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tensorprep.errors import SourceChangedError, UsageError, some
from tensorprep.storage.backend.files import stamp
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.table import SPLITS
from tensorprep.tasks.codecs.arrays import as_array
from tensorprep.tasks.core.files.listing import File, Status, named
from tensorprep.tasks.core.files.opening import is_file, status_of
from tensorprep.tasks.core.files.walk import text_of
from tensorprep.tasks.core.remarks import Remarks
from tensorprep.tasks.sources.arrays.folders import (
    TIFF_SUFFIXES,
    Opened,
    is_part,
    one_row_or_many,
    scan_folder,
)
from tensorprep.tasks.sources.arrays.formats import open_arrays
from tensorprep.tasks.sources.arrays.pairing import named_arrays, pair_up
from tensorprep.tasks.sources.arrays.remote import Named, arrays_in
from tensorprep.tasks.sources.arrays.rows import ArraySpec, Part, scan_arrays
from tensorprep.tasks.sources.base.names import split_in_name
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.source import Claim, Evidence, Source

_NAME = re.compile(
    r"(?P<stem>.*?)(\.(pt|pth|npy|npz)|(?P<idx>[-.]idx\d-ubyte))(\.gz)?", re.I | re.S
)


class ArraySource(Source[ArraySpec]):
    """Tensor, NumPy, MATLAB, TIFF and IDX files: one, two, or a folder of them."""

    name, settings, takes_any_suffix = "arrays", ArraySpec, True
    likely_suffixes = (".mat", *TIFF_SUFFIXES)

    def recognised(self) -> Sequence[File]:
        known = self.listing.suffix_counts()
        likely = {suffix for suffix in known if suffix in ("", ".gz") or _NAME.fullmatch(suffix)}
        return named(self.listing.with_suffixes(likely), _NAME.fullmatch)

    def claim(self) -> Claim | None:
        if not (self.spec.inputs or self.spec.targets):
            return super().claim()
        inputs, targets = map(self._file_named, (self.spec.inputs, self.spec.targets))
        files = [inputs] if inputs else self.recognised() or self.likeliest(is_asked=True)
        files = [file for file in files if not targets or file.path != targets.path]
        return self.claiming([*files, *filter(None, [targets])], Evidence.ASKED)

    def scan(self, claim: Claim) -> Scan:
        spec, ids = self.spec, {file.id for file in claim.files}
        inputs, targets = map(self._file_named, (spec.inputs, spec.targets))
        # torchvision keeps each download beside its unpacked copy.
        copies = {name for name in ids if name.endswith(".gz") and name[:-3] in ids}
        files = [file for file in claim.files if file.id not in copies and file != targets]
        opened = partial(arrays_in, partial(_named_arrays_of, spec.trust), self.cache)
        scan = None if spec.inputs or spec.targets else scan_folder(spec, files, opened)
        scan = scan or self._scan_parts(files, opened, inputs, targets)
        scan.pass_over("unpacked beside it", sorted(copies))
        return scan

    def _scan_parts(
        self, files: list[File], opened: Opened, inputs: File | None, targets: File | None
    ) -> Scan:
        spec, every_file = self.spec, [*files, *filter(None, [targets])]
        if spec.pattern or spec.whole_files:
            raise UsageError(
                "`pattern:` and `whole_files:` do not go with `inputs:` or `targets:`."
            )
        stamps, remarks = _stamps(every_file), Remarks()

        def require_unchanged() -> None:
            if _stamps(every_file) != stamps:
                raise SourceChangedError(f"{spec.place} was changed during the run.")

        contents = dict(zip(every_file, opened(every_file), strict=True))
        keys = None if inputs else spec.inputs, None if targets else spec.targets
        parts = _parts({file: contents[file] for file in files}, spec, *keys, remarks)
        if targets:
            if len(parts) != 1 or len(arrays := contents[targets]) != 1:
                raise UsageError(
                    f"With `targets: {spec.targets}`, each of two files must hold one array."
                )
            parts = [replace(parts[0], targets=as_array(*arrays.values()), targets_name=targets.id)]
        scan = scan_arrays(parts, spec, None, require_unchanged, index=self.cache.index)
        scan.absorb(remarks)
        is_even = len({len(part.inputs) for part in parts}) == 1
        is_told = spec.whole_files is not None or spec.inputs or is_part(files[0])
        is_plain = len(parts) == len(files) and scan.labels is None and not remarks.warnings
        if len(parts) > len(SPLITS) and is_even and is_plain and not is_told:
            scan.doubts.append(one_row_or_many(files, are_alike=True))
        return scan

    def _file_named(self, name: str | None) -> File | None:
        """Return the file that `inputs:` or `targets:` names, unless that names an array."""
        if not name:
            return None
        if listed := named(self.listing.files, name.__eq__):
            return listed[0]
        folder = self.spec.path if self.listing.is_folder else self.spec.path.parent
        path = str(folder / Path(name).expanduser())
        if self.spec.url or not is_file(path):
            return None
        found = (file for file in self.listing.files if file.path == path)
        return next(found, None) or File(
            text_of(os.path.basename(path)), path, Status(*stamp(status_of(path)))
        )


def _named_arrays_of(trust: bool, path: str) -> Named:
    return dict(named_arrays(open_arrays(path, trust=trust)))


def _stamps(files: list[File]) -> list[object]:
    return [
        not is_url(file.path) and is_file(file.path) and stamp(status_of(file.path))
        for file in files
    ]


def _stem(file: File) -> str:
    match = _NAME.fullmatch(file.id)
    return match["stem"] if match else file.id.removesuffix(".mat")


def _parts(
    contents: dict[File, Named],
    source: ArraySpec,
    inputs: str | None,
    targets: str | None,
    remarks: Remarks,
) -> list[Part]:
    files = [*contents]
    bare = {_stem(file): arrays[""] for file, arrays in contents.items() if list(arrays) == [""]}
    parts = []
    if len(files) > 1 and bare:  # such as x_train.npy and y_train.npy
        parts = pair_up(bare, source.place, inputs, targets, remarks, whole_files=True)
        is_idx = any("-ubyte" in file.id for file in files)
        if is_idx and len({part.split for part in parts}) < len(parts):
            raise UsageError(
                f"{source.place} holds several data sets: {some(part.name for part in parts)}. "
                "Give each its own folder, or name two files with `inputs:` and `targets:`."
            )
        contents = {file: arrays for file, arrays in contents.items() if list(arrays) != [""]}
    for file, arrays in contents.items():
        for part in pair_up(arrays, file.path, inputs, targets, remarks):
            if len(files) > 1:
                split = split_in_name(file.id) if part.split is None else part.split
                part = replace(part, name=f"{_stem(file)}.{part.name}", split=split)
            parts.append(part)
    return sorted(parts, key=lambda part: part.split or 0)
