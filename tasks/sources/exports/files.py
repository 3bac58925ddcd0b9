"""Open an export of any format."""

import json
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from tensorprep.storage.backend.files import uncompressed
from tensorprep.storage.format import ptfile
from tensorprep.storage.format.table import SPLITS
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.arrays import as_array
from tensorprep.tasks.sources.arrays.formats import open_arrays

MARK = "export"  # in the metadata; the first release wrote none, and its files read as any others
SUFFIXES = (".pt", ".pt.gz", ".npz", ".safetensors", ".parquet")
Parts: TypeAlias = dict[str, Any]  # the inputs, targets and ids of one split


def metadata_of(path: str) -> dict[str, Any] | None:
    """None unless it is an export. What is wrong with another file, its own reader tells."""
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
    """In the order of SPLITS. Rows that differ in size, and texts, are a list.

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
