"""Tensor, NumPy and IDX files: one, two, or a folder of them."""

import os
import re
from dataclasses import replace
from pathlib import Path

from tensorprep.errors import SourceChangedError, UsageError, some
from tensorprep.storage.backend.files import stamp
from tensorprep.storage.format.table import SPLITS
from tensorprep.storage.index.database import Index
from tensorprep.tasks.codecs.arrays import ArrayCodec, as_array
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import is_file, status_of
from tensorprep.tasks.core.files.walk import Listing, text_of
from tensorprep.tasks.core.remarks import Remarks
from tensorprep.tasks.sources.arrays.folders import (
    TIFF_SUFFIXES,
    is_part,
    one_row_or_many,
    scan_folder,
)
from tensorprep.tasks.sources.arrays.formats import open_arrays
from tensorprep.tasks.sources.arrays.pairing import named_arrays, pair_up
from tensorprep.tasks.sources.arrays.rows import Part, scan_arrays
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.remembered import remembered_scan
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.split_words import split_in_name

_NAME = re.compile(
    r"(?P<stem>.*?)(\.(pt|pth|npy|npz)|(?P<idx>[-.]idx\d-ubyte))(\.gz)?", re.I | re.S
)


def claims(file: File) -> bool:
    return _NAME.fullmatch(file.id) is not None


def scan(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    inputs, targets = (_named_file(source, name) for name in (source.inputs, source.targets))
    files = [inputs] if inputs else list(listing.files)
    named = {file.path for file in (inputs, targets) if file}
    listing.others = [file for file in listing.others if file.path not in named]
    # torchvision keeps each download beside its unpacked copy.
    ids = {file.id for file in files}
    files = [f for f in files if not (f.id.endswith(".gz") and f.id[:-3] in ids)]
    files = [file for file in files if not targets or file.path != targets.path]
    every_file = [*files, targets] if targets else files

    def scan_files() -> Scan:
        stamps = _stamps(every_file)

        def require_unchanged() -> None:
            if _stamps(every_file) != stamps:
                raise SourceChangedError(f"{source.path} was changed during the run.")

        if not (source.inputs or source.targets) and (scan := scan_folder(source, files)):
            return scan
        if source.pattern or source.whole_files:
            raise UsageError(
                "`pattern:` and `whole_files:` do not go with `inputs:` or `targets:`."
            )
        keys = None if inputs else source.inputs, None if targets else source.targets
        parts = _parts(files, source, *keys, remarks := Remarks())
        if targets:
            parts = _with_targets(parts, targets, source)
        scan = scan_arrays(parts, source, require_unchanged=require_unchanged, index=index)
        scan.absorb(remarks)
        is_even = len({len(part.inputs) for part in parts}) == 1
        is_told = source.whole_files is not None or source.inputs or is_part(files[0])
        is_plain = len(parts) == len(files) and scan.labels is None and not remarks.warnings
        if len(parts) > len(SPLITS) and is_even and is_plain and not is_told:
            scan.doubts.append(one_row_or_many(files, are_alike=True))
        return scan

    return remembered_scan(source, every_file, index, scan_files)


def _named_file(source: SourceSpec, name: str | None) -> File | None:
    folder = source.path if source.is_folder else source.path.parent
    path = str(folder / Path(name or "").expanduser())
    is_named = name and is_file(path)
    return File(text_of(os.path.basename(path)), path, status_of(path)) if is_named else None


def _stamps(files: list[File]) -> list[object]:
    return [is_file(file.path) and stamp(status_of(file.path)) for file in files]


def _stem(file: File) -> str:
    match = _NAME.fullmatch(file.id)
    return match["stem"] if match else file.id.removesuffix(".mat")


def _parts(
    files: list[File], source: SourceSpec, inputs: str | None, targets: str | None, remarks: Remarks
) -> list[Part]:
    contents = {
        file: dict(named_arrays(open_arrays(file.path, trust=source.trust))) for file in files
    }
    bare = {_stem(file): arrays[""] for file, arrays in contents.items() if list(arrays) == [""]}
    parts = []
    if len(files) > 1 and bare:  # such as x_train.npy and y_train.npy
        parts = pair_up(bare, str(source.path), inputs, targets, remarks, whole_files=True)
        is_idx = any("-ubyte" in file.id for file in files)
        if is_idx and len({part.split for part in parts}) < len(parts):
            raise UsageError(
                f"{source.path} holds several data sets: {some(part.name for part in parts)}. "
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


def _with_targets(parts: list[Part], file: File, source: SourceSpec) -> list[Part]:
    arrays = dict(named_arrays(open_arrays(file.path, trust=source.trust)))
    if len(parts) != 1 or len(arrays) != 1:
        raise UsageError(
            f"With `targets: {source.targets}`, each of two files must hold one array."
        )
    return [replace(parts[0], targets=as_array(*arrays.values()), targets_name=file.id)]


_SETTINGS = {"inputs", "targets", "layout", "trust", "label_type", "pattern", "whole_files"}
READER = Reader(claims, scan, ArrayCodec, _SETTINGS, (".mat", *TIFF_SUFFIXES))
