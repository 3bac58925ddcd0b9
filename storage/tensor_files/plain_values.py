"""Turn arrays, dates and paths into what `torch.load(weights_only=True)` accepts, and back."""

import datetime
import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.tensors import compact, to_tensor

_TYPE = "__tensorprep__"  # marks a value that `weights_only` would refuse in its own form
_TIMES: dict[str, Any] = {
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
}


def encode(value: Any, path: str) -> Any:
    if isinstance(value, Tensor):
        return compact(value.to_dense())
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind not in "biufcUSMm":
            raise UsageError(f"{path} is an array of {array.dtype}. Convert it to numbers or text.")
        plain = array if array.dtype.kind in "biufc" else np.frombuffer(array.tobytes(), np.uint8)
        form = {"dtype": array.dtype.str, "shape": list(array.shape), "scalar": array is not value}
        return {_TYPE: "numpy", "value": compact(to_tensor(plain)), **form}
    if isinstance(value, Mapping) and _TYPE not in value:
        return {_key(key, path): encode(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = (encode(item, f"{path}[{at}]") for at, item in enumerate(value))
        return list(items) if isinstance(value, list) else tuple(items)
    for name, kind in _TIMES.items():
        if isinstance(value, kind):
            return {_TYPE: name, "value": value.isoformat()}
    if isinstance(value, PurePath | bytes):
        is_path = isinstance(value, PurePath)
        return {_TYPE: "path" if is_path else "bytes", "value": os.fsencode(value).decode("latin1")}
    return _key(value, path)


def _key(value: Any, path: str) -> Any:
    """Return a plain value as exactly a built-in type, since `weights_only` refuses subclasses."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise UsageError(
        f"Cannot save the {type(value).__name__} at {path}. Convert it to tensors, arrays, dates, "
        "text or numbers; for a module, save its state_dict()."
    )


def decode(value: Any, map_location: Any) -> Any:
    if isinstance(value, Tensor):
        return _relocated(value, map_location)
    if isinstance(value, list | tuple):
        return type(value)(decode(item, map_location) for item in value)
    if not isinstance(value, dict):
        return value
    kind, stored = value.get(_TYPE), value.get("value", "")
    if kind is None:
        return {key: decode(item, map_location) for key, item in value.items()}
    if kind == "numpy":
        dtype, array = np.dtype(value["dtype"]), stored.numpy()
        array = array.astype(dtype, copy=False) if dtype.kind in "biufc" else array.view(dtype)
        return array.reshape(value["shape"])[() if value["scalar"] else ...]
    if kind in _TIMES:
        return _TIMES[kind].fromisoformat(stored)
    return (
        stored.encode("latin1") if kind == "bytes" else Path(os.fsdecode(stored.encode("latin1")))
    )


def _relocated(tensor: Tensor, map_location: Any) -> Tensor:
    """Move a tensor that was saved on the CPU to where `torch.load` would put it."""
    if callable(map_location):
        storage = map_location(tensor.untyped_storage(), "cpu")
        if storage is None:
            return tensor
        return tensor.new_empty(0, device=storage.device).set_(
            storage, 0, tensor.shape, tensor.stride()
        )
    device = map_location.get("cpu") if isinstance(map_location, Mapping) else map_location
    return tensor if device is None else tensor.to(device)


def as_json(metadata: Mapping[str, Any]) -> Any:
    def as_text(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | Tensor):
            return value.tolist()
        if isinstance(value, (PurePath, *_TIMES.values())):
            return value.isoformat() if hasattr(value, "isoformat") else str(value)
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return json.loads(json.dumps(dict(metadata), default=as_text, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"metadata must be like JSON, but {error}. Move that into the data."
        ) from None
