"""`tp.save` and `tp.load`: tensor files without the traps of `torch.save` and `torch.load`."""

import datetime
import gzip
import json
import os
import pickle
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import DamageError, UsageError, explained, some
from tensorprep.storage import artifact, ptfile
from tensorprep.storage.files import atomic_write, uncompressed
from tensorprep.storage.keys import digest
from tensorprep.storage.tensors import compact, dtype_name, to_array, to_tensor
from tensorprep.storage.writer import common_facts, torch_save

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

_TYPE = "__tensorprep__"  # marks a value that `weights_only` would refuse in its own form
_TIMES: dict[str, Any] = {
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
}
_NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.float32().__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDU"},
]


def save(
    data: Any,
    file: File,
    *,
    metadata: Mapping[str, Any] | None = None,
    compress: bool | None = None,
) -> None:
    """Write a tensor, or nested dicts and lists of tensors, arrays, dates and plain values.

    A path is written atomically. `compress` defaults to whether the path ends in .gz.
    """
    stored = _encode(data, "data")
    own = _json(metadata or {})
    if taken := sorted(own.keys() & {"format", "kind", "checksum"}):
        raise UsageError(f"tensorprep sets the metadata '{taken[0]}' itself. Choose another name.")
    facts = common_facts(stored) | own | {"kind": "tensors"}
    facts["checksum"] = _checksum(stored, facts)
    with ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            compress = Path(file).suffix == ".gz" if compress is None else compress
            file = stack.enter_context(atomic_write(Path(file)))
        if compress:
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0)))
        torch_save({"data": stored, "metadata": facts}, file)


def load(
    file: File,
    map_location: Any = "cpu",
    *,
    with_metadata: bool = False,
    trust: bool = False,
    pickle_module: Any = None,
    encoding: str | None = None,
    mmap: bool = False,
) -> Any:
    """Read what `save` wrote, checking it, or any file of `torch.save`.

    Unless `trust` is set, no code in the file is run. `with_metadata` gives (data, metadata).
    """
    if (pickle_module or encoding) and not trust:
        raise UsageError("pickle_module and encoding unpickle freely, so they need trust=True.")
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else "the file"
    options: dict[str, Any] = {"weights_only": not trust, "pickle_module": pickle_module}
    options |= {"encoding": encoding} if encoding else {}
    with explained(f"read {name}"), _seekable(file, name) as source:
        is_ours = _is_ours(source)
        is_zip = source.read(4) == b"PK\x03\x04"
        source.seek(0)
        options |= {"map_location": "cpu" if is_ours else map_location, "mmap": mmap and is_zip}
        content = _torch_load(source.name if options["mmap"] else source, name, options)
    if not is_ours:
        if _has_our_metadata(content):  # torch's zip reader overlooks some damage
            raise DamageError(f"{name} is damaged: its structure is garbled. Restore a copy.")
        return (content, {}) if with_metadata else content
    facts = content["metadata"]
    artifact.require_known_format(facts["format"], Path(name))
    if _checksum(content["data"], facts) != facts["checksum"]:
        raise DamageError(f"{name} is damaged: its checksum does not match. Restore a copy.")
    data = _decode(content["data"], map_location)
    return (data, facts) if with_metadata else data


@contextmanager
def _seekable(file: File, name: str) -> Iterator[IO[bytes]]:
    """The uncompressed content from its first byte, as a named file."""
    with ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            if not os.path.isfile(file):
                raise UsageError(f"There is no file {name}. Check the path.")
            source: IO[bytes] = stack.enter_context(open(file, "rb"))
        else:
            source = _spooled(file, stack)
        if (content := uncompressed(source)) is not source:
            try:
                source = _spooled(content, stack)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise DamageError(f"{name} is damaged: {error}. Restore a copy.") from error
        yield source


def _spooled(content: IO[bytes], stack: ExitStack) -> IO[bytes]:
    spool = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(content, spool)
    spool.seek(0)
    return spool


def _is_ours(source: IO[bytes]) -> bool:
    try:
        return _has_our_metadata(ptfile.outline(source).tree)
    except ptfile.FailedCheckError as error:
        raise DamageError(f"{source.name} is damaged: {error}. Restore a copy.") from error
    except ptfile.NotATorchFileError:
        return False
    finally:
        source.seek(0)


def _has_our_metadata(content: Any) -> bool:
    facts = content.get("metadata") if isinstance(content, dict) else None
    return isinstance(facts, dict) and facts.get("kind") == "tensors" and "checksum" in facts


def _torch_load(source: Any, name: str, options: dict[str, Any]) -> Any:
    try:
        with warnings.catch_warnings(), torch.serialization.safe_globals(_NUMPY_GLOBALS):
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(source, **options)
    except UnicodeDecodeError as error:
        raise UsageError(
            f'{name} seems to come from Python 2. Pass trust=True and encoding="latin1".'
        ) from error
    except pickle.UnpicklingError as error:
        if not options["weights_only"]:
            raise DamageError(f"{name} is damaged: {error}. Restore a copy.") from error
        raise UsageError(
            f"{name} holds more than tensors and plain values{_foreign_names(source)}, and loading "
            "it could run code. If you trust it, pass trust=True, or set `trust: true` on a source."
        ) from error
    except (RuntimeError, EOFError, LookupError, ValueError) as error:
        cause = str(error).partition("\n")[0] or "it is cut short"
        raise DamageError(f"Cannot load {name}: {cause}") from error


def _foreign_names(source: Any) -> str:
    try:
        with open(getattr(source, "name", source), "rb") as file:
            names = ptfile.outline(file).foreign
    except ptfile.NotATorchFileError:
        return ""
    return f" ({some(sorted(names), 3)})" if names else ""


def _encode(value: Any, path: str) -> Any:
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
        return {_key(key, path): _encode(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = (_encode(item, f"{path}[{at}]") for at, item in enumerate(value))
        return list(items) if isinstance(value, list) else tuple(items)
    for name, kind in _TIMES.items():
        if isinstance(value, kind):
            return {_TYPE: name, "value": value.isoformat()}
    if isinstance(value, PurePath | bytes):
        is_path = isinstance(value, PurePath)
        return {_TYPE: "path" if is_path else "bytes", "value": os.fsencode(value).decode("latin1")}
    return _key(value, path)


def _key(value: Any, path: str) -> Any:
    """A plain value of exactly a built-in type: `weights_only` refuses subclasses."""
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


def _decode(value: Any, map_location: Any) -> Any:
    if isinstance(value, Tensor):
        return _relocated(value, map_location)
    if isinstance(value, list | tuple):
        return type(value)(_decode(item, map_location) for item in value)
    if not isinstance(value, dict):
        return value
    kind, stored = value.get(_TYPE), value.get("value", "")
    if kind is None:
        return {key: _decode(item, map_location) for key, item in value.items()}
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
    """As `torch.load` would place a tensor that was saved on the CPU."""
    if callable(map_location):
        storage = map_location(tensor.untyped_storage(), "cpu")
        if storage is None:
            return tensor
        return tensor.new_empty(0, device=storage.device).set_(
            storage, 0, tensor.shape, tensor.stride()
        )
    device = map_location.get("cpu") if isinstance(map_location, Mapping) else map_location
    return tensor if device is None else tensor.to(device)


def _json(metadata: Mapping[str, Any]) -> Any:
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


def _checksum(data: Any, facts: Mapping[str, Any]) -> str:
    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": digest(dtype_name(value), to_array(value))}
        if isinstance(value, dict):
            return {"dict": [[outline(key), outline(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {type(value).__name__: [outline(item) for item in value]}
        return {"float": value.hex()} if isinstance(value, float) else value

    return digest([outline(data), {key: facts[key] for key in facts if key != "checksum"}])
