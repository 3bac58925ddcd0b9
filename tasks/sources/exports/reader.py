"""Give an export's rows their ids, classes, splits and order again."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.format.table import NO_LABEL
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.tasks.codecs.arrays import (
    BFLOAT16,
    ArrayCodec,
    NpyCodec,
    as_npy,
    dtype_of,
    npy_schema,
)
from tensorprep.tasks.codecs.raw import BytesCodec
from tensorprep.tasks.codecs.text import TextCodec
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import reading
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.samples import pick, sample_keys
from tensorprep.tasks.sources.arrays.rows import Part, part_labels, scan_arrays
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.remembered import remembered_scan
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.exports.files import MARK, SUFFIXES, metadata_of, read_splits


def is_export(source: SourceSpec, listing: Listing, index: Index) -> bool:
    """A file alone, with no setting that would read it in another way."""
    is_plain = source.model_dump(exclude_defaults=True).keys() <= {"path", "classes"}
    if not is_plain or source.is_folder or not source.path.name.lower().endswith(SUFFIXES):
        return False
    with FileMemo(index, "exports", source.path, lambda path: bool(metadata_of(path))) as memo:
        return any(memo(file.path, file.status) for file in listing.files)


def scan(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    files = [*listing.files]
    return remembered_scan(source, files, index, partial(_read, source, files))


def _read(source: SourceSpec, files: list[File]) -> Scan:
    if len(files) != 1 or not (metadata := metadata_of(path := files[0].path)):
        raise UsageError(f"{source.place} is not a file of `tensorprep export`. Remove `type:`.")
    about = dict(metadata[MARK])
    splits = np.frombuffer(about.pop("splits").encode(), np.uint8) - np.uint8(ord("0"))
    notes = ["This is an export of '{column}' of {name}@{version}.".format_map(metadata)]
    target, takes_target = about.get("target"), about.get("target_is_tensor")
    if target and not takes_target:  # a source's labels are one array
        notes.append(f"Its target '{target}' is ignored, and its labels are read.")
    with reading(path):
        parts = read_splits(path, "labels" if target and not takes_target else "targets")
        if sum(len(own["ids"]) for own in parts) != len(splits):
            raise ValueError(
                "rows were added or removed since the export. Set the source's `type:`"
            )
    found = _values([own["inputs"] for own in parts], about["dtype"], source)
    if about["has_labels"] and not takes_target:
        labels, classes = np.concatenate([own["targets"] for own in parts]), metadata["classes"]
    else:  # a step or the target has replaced them
        targets = [Part("", None, own["targets"], own["targets"]) for own in parts]
        names = None if takes_target else metadata["classes"]
        labels, classes = part_labels(targets, source, names)  # type: ignore[assignment]
    found = replace(
        found,
        ids=[name for own in parts for name in own["ids"]],
        ids_are_positions=False,
        labels=labels if classes or (labels != NO_LABEL).any() else None,
        classes=classes,
        splits=np.sort(splits),
        labels_from="the export",
        splits_from="the export",
        notes=notes,
        exported=about,
    )
    return found.take(np.argsort(splits, kind="stable").argsort())


def _values(inputs: list[Any], dtype: str, source: SourceSpec) -> Scan:
    if not isinstance(inputs[0], list):
        parts = [Part("the export", None, _narrowed(own, dtype)) for own in inputs]
        return scan_arrays(parts, source, layout="plain")
    rows, schema = [row for own in inputs for row in own], {}
    kind: str = TextCodec.name if isinstance(rows[0], str) else BytesCodec.name
    if isinstance(rows[0], np.ndarray):
        rows = [_narrowed(row, dtype) for row in rows]
        kind, schema = NpyCodec.name, npy_schema(dtype_of(rows[0]), {row.shape for row in rows})
        rows = [*map(as_npy, rows)]
    size = sum(map(len, rows)) // len(rows)
    return Scan(kind, [], sample_keys(rows), partial(pick, rows), schema=schema, typical_bytes=size)


def _narrowed(values: Any, dtype: str) -> Any:
    """NumPy and Parquet hold bfloat16 as float32."""
    if dtype == "bfloat16" and values.dtype == np.float32:
        return (values.view(np.int32) >> 16).astype(np.int16).view(BFLOAT16)
    return values


READER = Reader(lambda file: False, scan, ArrayCodec, takes_all=True)
