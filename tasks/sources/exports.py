"""Give an export's rows their ids, classes, splits and order again."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.backend.files import uncompressed
from tensorprep.storage.format import ptfile
from tensorprep.storage.format.table import NO_LABEL, SPLITS
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.arrays import (
    BFLOAT16,
    NpyCodec,
    as_array,
    as_npy,
    dtype_of,
    npy_schema,
)
from tensorprep.tasks.codecs.raw import BytesCodec
from tensorprep.tasks.codecs.text import TextCodec
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import on_disk, reading
from tensorprep.tasks.sources.arrays.formats import open_arrays
from tensorprep.tasks.sources.arrays.rows import Part, part_labels, scan_arrays
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import RowsSpec, SourceSpec
from tensorprep.tasks.sources.source import Claim, Evidence, Source

MARK = "export"  # in the metadata; the first release wrote none, and its files read as any others
SUFFIXES = (".pt", ".pt.gz", ".npz", ".safetensors", ".parquet")
Parts: TypeAlias = dict[str, Any]  # the inputs, targets and ids of one split


class ExportSource(Source[SourceSpec]):
    """One file that `tensorprep export` wrote."""

    name, refuses = "export", Source.refuses | {"pattern"}

    def claim(self) -> Claim | None:
        files, is_plain = self.listing.files, self.spec.given() <= {"path", "url", "classes"}
        is_one = files and not self.listing.is_folder and files[0].id.lower().endswith(SUFFIXES)
        is_marked = is_plain and is_one and any(self.cache.read(_is_export, files))
        return self.claiming(files, Evidence.ASKED) if is_marked or self.spec.type else None

    def parts(self, claim: Claim) -> Sequence[File]:
        if len(claim.files) != 1:
            raise _no_export(self.spec)
        return claim.files

    @staticmethod
    def read(spec: SourceSpec, path: str) -> Scan:
        with on_disk(path) as local:
            return _read(spec, local)

    def scan(self, claim: Claim) -> Scan:
        return self.cache.scans(partial(self.read, self.spec), claim.files)[0]


def _is_export(path: str) -> bool:
    with on_disk(path) as local:
        return metadata_of(local) is not None


def _no_export(spec: SourceSpec) -> UsageError:
    return UsageError(f"{spec.place} is not a file of `tensorprep export`. Remove `type:`.")


def _read(spec: SourceSpec, path: str) -> Scan:
    if not (metadata := metadata_of(path)):
        raise _no_export(spec)
    source = RowsSpec(path=spec.path, url=spec.url)
    about = dict(metadata[MARK])
    splits = np.frombuffer(about.pop("splits").encode(), np.uint8) - np.uint8(ord("0"))
    notes = ["This is an export of '{column}' of {name}@{version}.".format_map(metadata)]
    target, takes_target = about.get("target"), about.get("target_is_tensor")
    if target and not takes_target:  # a source's labels are one array
        notes.append(f"Its target '{target}' is ignored, and its labels are read.")
    with reading(path):
        parts = read_splits(path, "labels" if target and not takes_target else "targets")
        if sum(len(part["ids"]) for part in parts) != len(splits):
            raise ValueError(
                "rows were added or removed since the export. Set the source's `type:`"
            )
    found = _values([part["inputs"] for part in parts], about["dtype"], source)
    if about["has_labels"] and not takes_target:
        labels, classes = np.concatenate([part["targets"] for part in parts]), metadata["classes"]
    else:  # a step or the target has replaced them
        targets = [Part("", None, part["targets"], part["targets"]) for part in parts]
        names = None if takes_target else metadata["classes"]
        labels, classes = part_labels(targets, source, names)  # type: ignore[assignment]
    found = replace(
        found,
        ids=[name for part in parts for name in part["ids"]],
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


def _values(inputs: list[Any], dtype: str, source: RowsSpec) -> Scan:
    if not isinstance(inputs[0], list):
        parts = [Part("the export", None, _narrowed(part, dtype)) for part in inputs]
        return scan_arrays(parts, source, layout="plain")
    rows, schema = [row for part in inputs for row in part], {}
    are_texts = isinstance(rows[0], str)
    kind: str = TextCodec.name if are_texts else BytesCodec.name
    if isinstance(rows[0], np.ndarray):
        rows = [_narrowed(row, dtype) for row in rows]
        kind, schema = NpyCodec.name, npy_schema(dtype_of(rows[0]), {row.shape for row in rows})
        rows = [*map(as_npy, rows)]
    return Scan.of(kind, rows, schema)


def _narrowed(values: Any, dtype: str) -> Any:
    """Return the values in their own dtype: NumPy and Parquet hold bfloat16 as float32."""
    if dtype == "bfloat16" and values.dtype == np.float32:
        return (values.view(np.int32) >> 16).astype(np.int16).view(BFLOAT16)
    return values


def metadata_of(path: str) -> dict[str, Any] | None:
    """Return an export's metadata, or None. Another file's own reader tells what is wrong."""
    with suppress(Exception):
        found = _metadata(path)
        if {"name", "version", "column", "classes"} <= found.keys() and found[MARK]["splits"]:
            return found
    return None


def _metadata(path: str) -> dict[str, Any]:
    if path.lower().endswith(".npz"):
        with zipfile.ZipFile(path) as archive, archive.open("metadata.npy") as file:
            return dict(json.loads(np.load(file).item()))
    if path.lower().endswith(".parquet"):
        import pyarrow.parquet as pq

        return dict(json.loads(pq.read_schema(path).metadata[b"tensorprep"]))
    if path.lower().endswith(".safetensors"):
        from safetensors import safe_open

        with safe_open(path, "numpy") as opened:
            texts = opened.metadata()
        return dict(texts) | {name: json.loads(texts[name]) for name in ("classes", MARK)}
    with open(path, "rb") as raw:
        return dict(ptfile.outline(uncompressed(raw)).tree["metadata"])


def read_splits(path: str, targets: str) -> list[Parts]:
    """Return each split's parts in order. Rows that differ in size, and texts, are a list.

    `targets` names the part to give as the targets.
    """
    if path.lower().endswith(".parquet"):
        return _parquet(path, targets)
    is_safetensors = path.lower().endswith(".safetensors")
    stored = _safetensors(path) if is_safetensors else open_arrays(path, trust=False)
    flat = {name.replace(".", "_"): value for name, value in stored.items()}
    flat |= {f"{s}_{name}": v for s in SPLITS if s in stored for name, v in stored[s].items()}
    names = {"inputs": "inputs", "targets": targets, "ids": "ids"}
    return [
        {name: _rows(flat, f"{split}_{part}") for name, part in names.items()}
        for split in SPLITS
        if f"{split}_{targets}" in flat
    ]


def _rows(flat: Mapping[str, Any], name: str) -> Any:
    if isinstance(whole := flat.get(name), list):
        return [row if isinstance(row, str | bytes) else as_array(row) for row in whole]
    if whole is not None:
        return array.tolist() if (array := as_array(whole)).dtype.kind == "U" else array
    kind = next(kind for kind in ("values", "utf8", "bytes") if f"{name}_{kind}" in flat)
    content, ends = as_array(flat[f"{name}_{kind}"]), flat[f"{name}_offsets"].tolist()
    rows = [content[start:end] for start, end in pairwise(ends)]
    if kind == "values":
        return [*map(np.ndarray.reshape, rows, flat[f"{name}_shapes"].tolist())]
    return [row.tobytes().decode() if kind == "utf8" else row.tobytes() for row in rows]


def _safetensors(path: str) -> dict[str, Any]:
    from safetensors import safe_open

    with safe_open(path, "pt") as opened:
        texts = {n: json.loads(v) for n, v in opened.metadata().items() if n.startswith(SPLITS)}
        return texts | {name: opened.get_tensor(name) for name in opened.offset_keys()}


def _parquet(path: str, targets: str) -> list[Parts]:
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    whole, found = pq.read_table(path), []
    for table in filter(len, (whole.filter(pc.field("split") == split) for split in SPLITS)):
        names = {"inputs": "inputs", "targets": targets}
        parts = {name: _cells(table[part].combine_chunks()) for name, part in names.items()}
        if "shape" in table.column_names:
            parts["inputs"] = [
                *map(np.ndarray.reshape, parts["inputs"], table["shape"].to_pylist())
            ]
        found.append(parts | {"ids": table["id"].to_pylist()})
    return found


def _cells(cells: Any) -> Array | list[Any]:
    import pyarrow as pa

    if pa.types.is_large_list(cells.type):
        return [np.asarray(row.values) for row in cells]
    if cells.type in (pa.string(), pa.binary()):
        return list(cells.to_pylist())
    shape = [len(cells)]
    while pa.types.is_fixed_size_list(cells.type):
        shape, cells = [*shape, cells.type.list_size], cells.flatten()
    return np.asarray(cells).reshape(shape)
