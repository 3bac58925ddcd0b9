"""Write a version's column as one file, for tools that know nothing of tensorprep."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError, some
from tensorprep.storage.backend.files import atomic_write
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.column import Outputs
from tensorprep.storage.format.table import SPLITS
from tensorprep.storage.keys import Array
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensor_files.saving import save
from tensorprep.storage.tensors import dtype_name, pack_texts, to_tensor
from tensorprep.tasks.codecs.records import as_json
from tensorprep.tasks.data.cells import feature_names, raw_cells
from tensorprep.tasks.data.data import Data
from tensorprep.tasks.data.datasets import make_dataset
from tensorprep.tasks.loaders.targets import TargetDataset
from tensorprep.tasks.sources.exports import MARK

_Splits: TypeAlias = dict[str, dict[str, Any]]  # inputs, targets, ids and maybe labels, by split
_VALUES_PER_GROUP = 2**24
_MOST_PADDING, _FEW_CHARACTERS = 3, 2**18  # times the texts' own length; and what is always fine
_SAFETENSORS_HEADER_BYTES = 99_000_000  # the format allows 100 million in all


def export(
    data: Data,
    out: str,
    column: str | None,
    file_format: str | None,
    epoch: int,
    target: str | None = None,
) -> dict[str, Any]:
    """Write one column to a file, and return a description of what was written.

    `out` is a file, or a folder to name one in. A `target` of "" stands for the labels.
    """
    if is_url(out):
        raise UsageError("Export to a file on this machine, and upload that.")
    column = column or data._one_column("export")
    if isinstance(data[column], Outputs):
        names = some(data._columns_of(column))
        raise UsageError(f"The step '{column}' has several outputs. Export one of {names}.")
    target = _usual_target(data, column) if target is None else target
    if epoch and not make_dataset(data, None, column, target)._has_epochs:
        raise UsageError(
            f"The column '{column}' is not augmented, and has no epochs. Drop --epoch."
        )
    shape, path = list(data[column].shape), Path(out).expanduser()
    named = next((name for name in _WRITERS if path.name.lower().endswith(f".{name}")), None)
    if path.is_dir() or out.endswith(os.sep) or not (path.suffix or file_format):
        file_format, size = file_format or "pt", "x".join(map(str, shape)).replace("-1", "N")
        path /= f"{data.name}_{column}_{size}_{datetime.now():%Y%m%d-%H%M%S}.{file_format}"
    if (file_format := file_format or named or path.suffix) not in _WRITERS:
        raise UsageError(f"Cannot export as '{file_format}'. Choose from: {', '.join(_WRITERS)}.")
    if (
        path.resolve().is_relative_to(str(data._store.root))
        or str(path.resolve()) == data._run.source
    ):
        raise UsageError(f"{path} is in the store, or is the source. Export to another place.")
    splits = {
        split: _split(data, split, column, target, epoch)
        for split in data._version.table(data[column]._table).split_counts()
    }
    metadata = {
        "name": data.name,
        "version": data.version,
        "column": column,
        "classes": data.classes,
    }
    with atomic_write(path) as file:
        about = {"epoch": epoch, MARK: _about(data, column, splits) | _about_target(target, splits)}
        _WRITERS[file_format](splits, metadata | about, file)
    written = {"path": str(path), "shape": shape, "bytes": path.stat().st_size}
    return metadata | written | {"target": target or None}


def _usual_target(data: Data, column: str) -> str:
    """Return the loaders' target, or "" if the column is part of it or does not go with it."""
    target = data._run.loaders.get("target")
    if target and isinstance(target, str) and column not in data._columns_of(target):
        with suppress(UsageError):
            make_dataset(data, None, column, target)
            return target
    return ""


def _split(data: Data, split: str, column: str, target: str, epoch: int) -> dict[str, Any]:
    """Read one split: its inputs as they are stored, and its targets as a loader gives them."""
    (dataset := make_dataset(data, split, column, "")).set_epoch(epoch)
    inputs, labels = dataset._read(rows := np.arange(len(dataset)))
    inputs = _writable(data[column], dataset._finish(inputs))
    parts = {"inputs": inputs, "targets": labels, "ids": dataset.ids}
    if data._meta_types:
        parts["meta"] = data._metadata(None, data[column]._table).take(dataset._rows)
    if not target:
        return parts
    with_target = cast(TargetDataset, make_dataset(data, split, column, target))
    with_target.set_epoch(epoch)
    targets = _writable(data[target], with_target._targets(rows))
    if _is_ragged(targets) and -1 not in data[target].shape:  # such as masks at their native size
        targets = torch.stack(targets)
    return parts | {"targets": targets, "labels": labels}


def _writable(column: Any, values: Any) -> Any:
    """Return records as JSON texts, which every format can hold, and other values as they are."""
    is_records = getattr(column, "dtype", None) is object
    return [as_json(record, column.name) for record in values] if is_records else values


def _about_target(target: str, splits: _Splits) -> dict[str, Any]:
    is_tensor = all(isinstance(parts["targets"], Tensor) for parts in splits.values())
    return {"target": target, "target_is_tensor": is_tensor} if target else {}


def _about(data: Data, column: str, splits: _Splits) -> dict[str, Any]:
    """Return the metadata with which the file can be read back as a source."""
    step, table = data._step(column.partition(".")[0]), data._version.table(data[column]._table)
    earlier, stats = data._provenance.get("exported") or {}, {}
    for name in (above.name for above in (step, *step.above) if data._statistics(above.name)):
        stats[name] = {n: v.tolist() if n != "features" else v for n, v in data.stats(name).items()}
    labels = (table.labels[table.splits == SPLITS.index(split)] for split in splits)
    targets = (
        _array(parts["labels" if "labels" in parts else "targets"]) for parts in splits.values()
    )
    return {
        "features": feature_names(data, column),
        "stats": earlier.get("stats", {}) | stats,
        "splits": (table.splits + ord("0")).tobytes().decode(),  # in the version's order
        "dtype": "text" if data[column].dtype in (str, object) else dtype_name(data[column]),
        "had_groups": bool(
            table.parentage or data._attached("groups") or earlier.get("had_groups")
        ),
        "cells": raw_cells(data, column),
        "has_labels": all(map(partial(np.array_equal, equal_nan=True), labels, targets)),
    }


def _with_plain_meta(parts: dict[str, Any]) -> dict[str, Any]:
    """Return a split with its metadata as a dict of tensors and of texts. A list becomes JSON."""
    if "meta" not in parts:
        return parts
    from tensorprep.storage.meta.column import as_numbers

    def plain(cells: Any) -> Tensor | list[str]:
        if (numbers := as_numbers(cells)) is not None:
            return to_tensor(numbers)
        values = cells.to_pylist()
        return [as_json(v, "Metadata") if isinstance(v, list) else v or "" for v in values]

    return parts | {
        "meta": {name: plain(parts["meta"][name]) for name in parts["meta"].column_names}
    }


def _torch(
    splits: _Splits, metadata: dict[str, Any], file: IO[bytes], compress: bool = False
) -> None:
    splits = {split: _with_plain_meta(parts) for split, parts in splits.items()}
    save(splits, file, metadata=metadata, compress=compress)


def _npz(splits: _Splits, metadata: dict[str, Any], file: IO[bytes]) -> None:
    flat = {split: _flattened(parts) for split, parts in splits.items()}
    # All splits get the same arrays, so that one piece of code reads them.
    for name in {n for parts in flat.values() for n, v in parts.items() if _are_uneven_texts(v)}:
        for parts in flat.values():
            parts |= _packed(name, parts.pop(name))
    arrays: dict[str, Any] = {
        f"{split}_{name.replace('.', '_')}": _array(values)
        for split, parts in flat.items()
        for name, values in parts.items()
    }
    np.savez(file, metadata=json.dumps(metadata), **arrays)


def _are_uneven_texts(values: Tensor | list[str]) -> bool:
    """Whether these are texts that NumPy's strings would mostly pad, or would cut short."""
    if isinstance(values, Tensor):
        return False
    padded, needed = len(values) * max(map(len, values)), sum(map(len, values))
    is_wasteful = padded > max(_MOST_PADDING * needed, _FEW_CHARACTERS)
    return is_wasteful or any(text.endswith("\0") for text in values)


def _safetensors(splits: _Splits, metadata: dict[str, Any], file: IO[bytes]) -> None:
    import safetensors.torch

    named = {
        f"{split}.{n}": v for split, parts in splits.items() for n, v in _flattened(parts).items()
    }
    tensors = {name: v.contiguous() for name, v in named.items() if isinstance(v, Tensor)}
    others = metadata | {name: values for name, values in named.items() if name not in tensors}
    texts = {name: v if isinstance(v, str) else json.dumps(v) for name, v in others.items()}
    if len(json.dumps(texts)) > _SAFETENSORS_HEADER_BYTES:
        for name in named.keys() - tensors.keys():
            tensors |= {n: part.clone() for n, part in _packed(name, named[name]).items()}
            del texts[name]
    file.write(safetensors.torch.save(tensors, texts))


def _parquet(splits: _Splits, metadata: dict[str, Any], file: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def cells(values: Any) -> Any:
        if _is_ragged(values):
            rows = Ragged.of(values)
            return pa.LargeListArray.from_arrays(rows.offsets, cells(rows.values))
        if not isinstance(values, Tensor):
            return pa.array(values, pa.binary() if isinstance(values[0], bytes) else pa.string())
        if values.is_complex():
            raise UsageError("Parquet has no complex numbers. Export as .pt or .npz.")
        nested = pa.array(_array(values).reshape(-1))
        for size in reversed(values.shape[1:]):
            nested = pa.FixedSizeListArray.from_arrays(nested, size)
        return nested

    def table(split: str, parts: dict[str, Any]) -> Any:
        columns = {
            name: values for name, values in _columns(parts).items() if name not in ("ids", "meta")
        }
        named = {"id": cells(parts["ids"]), "split": [split] * len(parts["ids"])}
        named |= {name: cells(values) for name, values in columns.items()}
        for name in filter(lambda name: _is_ragged(columns[name]), columns):
            shapes = [[*row.shape] for row in columns[name]]
            named["shape" if name == "inputs" else f"{name}.shape"] = shapes
        for name in parts["meta"].column_names if "meta" in parts else ():
            named[f"meta.{name}"] = parts["meta"][name]
        return pa.table(named, metadata={"tensorprep": json.dumps(metadata)})

    tables = [table(split, parts) for split, parts in splits.items()]
    row = next(iter(splits.values()))["inputs"][0]
    rows = max(_VALUES_PER_GROUP // max(row.numel() if isinstance(row, Tensor) else 256, 1), 1)
    pq.write_table(pa.concat_tables(tables), file, row_group_size=rows)


def _is_ragged(values: Any) -> bool:
    return isinstance(values, list) and isinstance(values[0], Tensor)


def _columns(parts: dict[str, Any]) -> dict[str, Any]:
    """Give targets that are dicts a column for each of their names, such as `targets.boxes`."""
    if not isinstance(first := parts["targets"][0], dict):
        return parts
    columns = {name: values for name, values in parts.items() if name != "targets"}
    for name, value in first.items():
        rows = [target[name] for target in parts["targets"]]
        is_number = isinstance(value, Tensor) and not value.ndim
        columns[f"targets.{name}"] = torch.stack(rows) if is_number else rows
    return columns


def _flattened(parts: dict[str, Any]) -> dict[str, Any]:
    """Lay ragged rows and bytes end to end, with their offsets, as an artifact does."""
    flat: dict[str, Any] = {}
    columns = dict(_columns(_with_plain_meta(parts)))
    columns |= {f"meta.{name}": values for name, values in columns.pop("meta", {}).items()}
    for name, values in columns.items():
        if _is_ragged(values):
            rows = Ragged.of(values)
            flat[f"{name}.values"] = rows.values
            flat[f"{name}.offsets"] = to_tensor(rows.offsets)
            flat[f"{name}.shapes"] = to_tensor(rows.shapes)
        elif isinstance(values[0], bytes):
            flat |= _packed(name, values)
        else:
            flat[name] = values
    return flat


def _packed(name: str, texts: list[Any]) -> dict[str, Tensor]:
    return {f"{name}.{part}": to_tensor(array) for part, array in pack_texts(texts).items()}


def _array(values: Tensor | list[str]) -> Array:
    if not isinstance(values, Tensor):
        return np.array(values, str)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


_WRITERS: dict[str, Callable[[_Splits, dict[str, Any], IO[bytes]], None]] = {
    "pt": _torch,
    "pt.gz": partial(_torch, compress=True),
    "npz": _npz,
    "safetensors": _safetensors,
    "parquet": _parquet,
}
