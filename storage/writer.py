"""Write artifacts and version manifests."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib import metadata as distributions
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.backend.files import Place, atomic_write
from tensorprep.storage.format import artifact
from tensorprep.storage.format.ptfile import leaves
from tensorprep.storage.format.state import State
from tensorprep.storage.format.version import Version
from tensorprep.storage.keys import KEY, KEY_BYTES, Keys, as_bytes
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import (
    Batch,
    Values,
    compact,
    dtype_name,
    pack_texts,
    to_array,
    to_tensor,
)


@dataclass(frozen=True)
class Origin:
    """What an artifact's metadata says of the step that made it."""

    step: dict[str, Any]  # at least its "kind" and "key"
    params: dict[str, Any] = field(default_factory=dict)  # its settings
    inputs: dict[str, Any] = field(default_factory=dict)
    description: str = ""
    device: str = "cpu"
    hub_commit: str | None = None
    flow_run_id: str | None = None
    processor: str | None = None


class RowWriter:
    """Gathers batches, and writes an artifact whenever it has enough."""

    def __init__(self, store: Store, origin: Origin) -> None:
        self._store = store
        self._origin = origin
        self._keys: list[Keys] = []
        self._batches: list[Batch] = []
        self._bytes = 0
        self.written: list[str] = []  # the artifacts' names
        stored = store.catalog.sound(origin.step["kind"], origin.step["key"], "rows")
        self._form = artifact.form(stored[0].layout or {}) if stored else None

    def add(self, keys: Keys, batch: Batch) -> None:
        parts = leaves(_content(batch[:1]))
        form = artifact.form(
            {name: (dtype_name(part), tuple(part.shape), 0) for name, part in parts}
        )
        if self._form not in (None, form):
            raise UsageError(
                f"The step '{self._origin.step['name']}' gave rows of {self._form}, and now of "
                f"{form}. All its rows need the same shape and dtype: pad or resize them."
            )
        self._form = form
        if self._bytes + batch.nbytes > artifact.MAX_BYTES:
            self.flush()
        self._keys.append(keys)
        self._batches.append(batch)
        self._bytes += batch.nbytes

    def flush(self) -> None:
        if not self._keys:
            return
        keys, batch = np.concatenate(self._keys), Batch.join(self._batches)
        self._keys, self._batches, self._bytes = [], [], 0
        name = artifact.rows_name(self._origin.step["key"], keys)
        metadata = _non_finite(batch.values)
        _write_step(self._store, self._origin, "rows", name, _content(batch), keys, **metadata)
        self.written.append(name)


def _content(batch: Batch) -> dict[str, Any]:
    values, targets = batch.values, batch.targets
    data = compact(values) if isinstance(values, Tensor) else pack_texts(values)
    return {"data": data} | ({} if targets is None else {"targets": compact(targets)})


def _non_finite(values: Values) -> dict[str, str]:
    """A bit for each row, if any holds a NaN or an infinity."""
    if not isinstance(values, Tensor) or not (values.is_floating_point() or values.is_complex()):
        return {}
    is_bad = ~values.isfinite().unsqueeze(-1).flatten(1).all(1).numpy()
    return {"non_finite": np.packbits(is_bad).tobytes().hex()} if is_bad.any() else {}


def write_state(store: Store, origin: Origin, state: State) -> None:
    content = {"data": {name: compact(tensor) for name, tensor in state.tensors.items()}}
    key, no_rows = origin.step["key"], np.empty(0, KEY)
    _write_step(store, origin, artifact.STATE, key, content, no_rows, **state.metadata)


def write_version(store: Store, version: Version, flow_run_id: str | None = None) -> None:
    data = {name: to_tensor(array) for name, array in version.arrays().items()}
    description = f"The {len(version.rows):,} rows of a dataset, and the steps of its columns"
    metadata: dict[str, Any] = {"kind": "version", "key": version.id, "description": description}
    metadata |= version.metadata() | {"flow_run_id": flow_run_id}
    _write(store.version_path(version.id), {"data": data}, version.rows.keys, metadata)


def torch_save(content: object, file: IO[bytes]) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:
        # torch's zip writer hides a full disk behind an error of its own.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def common_metadata(data: object) -> dict[str, Any]:
    """The metadata that every file has."""
    single = data if isinstance(data, Tensor) else None
    tensors = {path: leaf for path, leaf in leaves(data) if isinstance(leaf, Tensor)}
    shapes = {path: list(tensor.shape) for path, tensor in tensors.items()}
    dtypes = {path: dtype_name(tensor) for path, tensor in tensors.items()}
    return {
        "format": artifact.FORMAT,
        "shape": shapes if single is None else shapes[""],
        "dtype": dtypes if single is None else dtypes[""],
        **_statistics(single),
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "libraries": _libraries(),
    }


def _write_step(
    store: Store,
    origin: Origin,
    holds: artifact.Holds,
    name: str,
    content: dict[str, Any],
    keys: Keys,
    **metadata: Any,
) -> None:
    path = store.catalog.path(origin.step["kind"], name)
    _write(path, content, keys, {"kind": holds, "key": name, **vars(origin), **metadata})
    store.catalog.add(path)


def _write(path: Place, content: dict[str, Any], keys: Keys, metadata: dict[str, Any]) -> None:
    content = content | {"keys": to_tensor(as_bytes(keys).reshape(-1, KEY_BYTES))}
    metadata = common_metadata(content["data"]) | metadata
    tensors = {name: (dtype_name(tensor), to_array(tensor)) for name, tensor in leaves(content)}
    metadata["checksum"] = artifact.checksum(metadata, tensors)
    with atomic_write(path) as file:
        torch_save(content | {"metadata": metadata}, file)


def _statistics(tensor: Tensor | None) -> dict[str, float | None]:
    """Of the finite values, since JSON has no others."""
    count, total, squares, low, high = 0.0, 0.0, 0.0, math.inf, -math.inf
    if tensor is not None and tensor.numel() and not tensor.is_complex():
        for chunk in tensor.reshape(-1).split(2**18):  # small enough to stay in the CPU's cache
            values = (chunk if chunk.dtype == torch.uint8 else chunk.double()).numpy()
            if chunk.is_floating_point() and not (finite := np.isfinite(values)).all():
                values = values[finite]
            if len(values):
                low, high = min(low, float(values.min())), max(high, float(values.max()))
                values = values.astype(np.float64, copy=False)
                count, total = count + len(values), total + float(values.sum())
                squares += float(np.einsum("i,i", values, values))
    mean = total / count if count else math.nan
    std = math.sqrt(max(squares / count - mean * mean, 0)) if count else math.nan
    found = {"mean": mean, "std": std, "min": low, "max": high}
    return {name: value if math.isfinite(value) else None for name, value in found.items()}


@cache
def _libraries() -> dict[str, str]:
    names = ("tensorprep", "torch", "torchvision", "timm", "pillow", "numpy")
    return {name: distributions.version(name) for name in names}
