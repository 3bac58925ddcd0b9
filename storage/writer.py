"""Write artifacts."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from tensorprep.errors import FormError
from tensorprep.hiding import with_hidden_arguments
from tensorprep.storage.backend.files import Place, atomic_write
from tensorprep.storage.batch import Batch, Values, are_image_files, partwise
from tensorprep.storage.format import artifact
from tensorprep.storage.format.artifact import Layout, file_metadata
from tensorprep.storage.format.outputs import DATA, NAMED, TARGETS, WIDE, describe_form
from tensorprep.storage.format.ptfile import leaves
from tensorprep.storage.format.ptwriter import can_save, save_arrays
from tensorprep.storage.format.state import State
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.keys import KEY, Array, Keys, as_lines
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.records import Record
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import (
    Dense,
    compact,
    dtype_name,
    is_dense,
    pack_texts,
    to_array,
    to_numbers,
    to_tensor,
)

_VALUES_AT_ONCE = 2**16  # few enough to stay in the CPU's cache
_NARROW = ("uint8", "int8", "int16", "uint16", "int32")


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

    def __init__(self, store: Store, origin: Origin, stored: list[Entry] | None = None) -> None:
        """`stored` has some of the step's artifacts, if the caller knows any or knows of none.

        New rows must have the same form as those. By default the step's folder is listed.
        """
        self._store = store
        self._origin = origin
        self._keys: list[Keys] = []
        self._batches: list[Batch] = []
        self._bytes = 0
        self.written: list[Entry] = []
        if stored is None:
            stored = store.catalog.sound(origin.step["kind"], origin.step["key"], "rows")
        self._form = describe_form(stored[0].layout or {}) if stored else None

    def add(self, keys: Keys, batch: Batch) -> None:
        if batch.nbytes > artifact.MAX_BYTES and (half := len(keys) // 2):
            for rows in (slice(half), slice(half, None)):
                self.add(keys[rows], batch[rows])
            return
        form = form_of(batch)
        require_one_form(self._origin.step["name"], self._form or form, form)
        self._form = form
        if self._bytes + batch.nbytes + keys.nbytes > artifact.MAX_BYTES:
            self.flush()
        self._keys.append(keys)
        self._batches.append(batch)
        self._bytes += batch.nbytes + keys.nbytes

    def flush(self) -> None:
        if not self._keys:
            return
        keys, batch = np.concatenate(self._keys), Batch.join(self._batches)
        self._keys, self._batches, self._bytes = [], [], 0
        name = artifact.rows_name(self._origin.step["key"], keys)
        metadata = _non_finite(batch)
        content = _content(batch)
        entry = _write_step(self._store, self._origin, "rows", name, content, keys, **metadata)
        self.written.append(entry)


def form_of(batch: Batch) -> str:
    def least(values: Values) -> Values:  # a row may be large
        if isinstance(values, Ragged):
            return values.take(np.arange(0))
        return values[:1] if isinstance(values, list) else values[:0]

    targets = None if batch.targets is None else batch.targets[:0]
    return describe_form(_layout(_content(Batch(partwise(least, batch.values), targets))))


def require_one_form(step: str, old: str, new: str) -> None:
    if old != new:
        raise FormError(
            f"The step '{step}' gave rows of {old}, and now of {new}. All its rows need the same "
            "outputs, dtype and rank, and the same shape unless it always returns them as a list."
        )


def _content(batch: Batch) -> dict[str, Any]:
    stored = {NAMED if isinstance(batch.values, dict) else DATA: partwise(_tensors, batch.values)}
    return stored | ({} if batch.targets is None else {TARGETS: compact(batch.targets)})


def _tensors(values: Values) -> Dense | Mapping[str, Dense]:
    if are_image_files(values):
        packed, shapes = pack_texts(values), np.array([file.shape for file in values], np.int64)
        return {"files": packed["bytes"], "offsets": packed["offsets"], "shapes": shapes}
    if isinstance(values, list) and values and isinstance(values[0], Record):
        packed = pack_texts(values)
        return {"json": packed["bytes"], "offsets": packed["offsets"]}
    if not isinstance(values, Ragged):
        return pack_texts(values) if isinstance(values, list) else compact(values)
    flat, offsets = compact(values.values), values.offsets
    parts = {"offsets": offsets, "shapes": values.shapes}
    if values.shapes.shape[1] == 1 and "int" in dtype_name(flat):  # `pack` asks how tokens end
        parts["last"] = np.full(len(values), -1)
        parts["last"][values.sizes > 0] = to_array(flat)[offsets[1:][values.sizes > 0] - 1]
        if dtype_name(flat) == "int64" and len(flat):
            flat, parts[WIDE] = to_tensor(_narrowest(to_array(flat))), np.empty(0, np.int64)
    return {"values": flat} | {name: compact(part) for name, part in parts.items()}


def _narrowest(numbers: Array) -> Array:
    low, high = numbers.min(), numbers.max()
    fitting = (kind for kind in _NARROW if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)
    return numbers.astype(next(fitting, np.int64))


def _layout(content: dict[str, Any]) -> Layout:
    return {name: (dtype_name(part), tuple(part.shape), 0) for name, part in leaves(content)}


def _non_finite(batch: Batch) -> dict[str, str]:
    """Return metadata with a bit for each row, if any row holds a NaN or an infinity."""
    is_bad = batch.non_finite()
    return {"non_finite": np.packbits(is_bad).tobytes().hex()} if is_bad.any() else {}


def write_state(store: Store, origin: Origin, state: State) -> None:
    content = {"data": {name: compact(tensor) for name, tensor in state.values.items()}}
    key, no_rows = origin.step["key"], np.empty(0, KEY)
    _write_step(store, origin, artifact.STATE, key, content, no_rows, **state.metadata)


def rewrite_settings(path: Place, settings: dict[str, Any]) -> None:
    """Write an artifact again, with other settings in its metadata."""
    import torch

    artifact.parse_whole(path, stored := path.read_bytes())  # a new checksum must hide no damage
    content = torch.load(io.BytesIO(stored), weights_only=True)
    _save(path, content, content.pop("metadata") | {"params": settings})


def torch_save(content: object, file: IO[bytes]) -> None:
    import torch

    try:
        torch.save(content, file)
    except RuntimeError as error:
        # torch's zip writer hides a full disk behind an error of its own.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def common_metadata(data: object) -> dict[str, Any]:
    single = data if is_dense(data) else None
    tensors = {path: leaf for path, leaf in leaves(data) if is_dense(leaf)}
    shapes = {path: list(tensor.shape) for path, tensor in tensors.items()}
    dtypes = {path: dtype_name(tensor) for path, tensor in tensors.items()}
    if single is None:
        return file_metadata(shapes, dtypes)
    return file_metadata(shapes[""], dtypes[""]) | _statistics(single)


def _write_step(
    store: Store,
    origin: Origin,
    holds: artifact.Holds,
    name: str,
    content: dict[str, Any],
    keys: Keys,
    **metadata: Any,
) -> Entry:
    path = store.catalog.path(origin.step["kind"], origin.step["key"], name)
    store.raise_format()
    about = vars(origin) | {"params": with_hidden_arguments(origin.params)}
    _write(path, content, keys, {"kind": holds, "key": name, **about, **metadata})
    return store.catalog.add(path)


def _write(path: Place, content: dict[str, Any], keys: Keys, metadata: dict[str, Any]) -> None:
    content = content | {"keys": as_lines(keys)}
    _save(path, content, common_metadata(content.get(DATA, content.get(NAMED))) | metadata)


def _save(path: Place, content: dict[str, Any], metadata: dict[str, Any]) -> None:
    tensors = {name: (dtype_name(tensor), to_array(tensor)) for name, tensor in leaves(content)}
    metadata["checksum"] = artifact.checksum(metadata, tensors)
    with atomic_write(path) as file:
        if all(can_save(leaf) for _, leaf in leaves(content)):
            save_arrays(content | {"metadata": metadata}, file)
        else:
            torch_save(partwise(_own_tensor, content) | {"metadata": metadata}, file)


def _own_tensor(values: Dense) -> Dense:
    return compact(to_tensor(values))


def _statistics(tensor: Dense) -> dict[str, float | None]:
    """Return the mean, std, min and max of the finite values, since JSON has no others."""
    count, total, squares, low, high = 0.0, 0.0, 0.0, math.inf, -math.inf
    flat = tensor.reshape(-1)
    for start in range(0, 0 if "complex" in dtype_name(flat) else len(flat), _VALUES_AT_ONCE):
        values = to_numbers(flat[start : start + _VALUES_AT_ONCE])
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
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
