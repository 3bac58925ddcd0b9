"""`tp.save` and `tp.load`: tensor files without the traps of `torch.save` and `torch.load`."""

import gzip
import os
import pickle
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import DamageError, UsageError, explained, some
from tensorprep.storage.backend.files import atomic_write, uncompressed
from tensorprep.storage.format import artifact, ptfile
from tensorprep.storage.keys import digest
from tensorprep.storage.tensor_files.plain_values import as_json, decode, encode
from tensorprep.storage.tensors import dtype_name, to_array
from tensorprep.storage.writer import common_metadata, torch_save

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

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
    """Write tensors and plain values to a file, with a checksum.

    The file also opens with `torch.load(file, weights_only=True)`.

    Args:
        data: A tensor, or nested dicts, lists and tuples of tensors, NumPy arrays, dates, paths,
            texts and numbers.
        file: A path, which is written atomically, or a binary file.
        metadata: JSON values to store beside the data.
        compress: Whether to gzip the file. By default, whether the path ends in `.gz`.

    Example:
        tp.save({"weights": model.state_dict()}, "model.pt", metadata={"epoch": 3})
    """
    stored = encode(data, "data")
    given = as_json(metadata or {})
    if taken := sorted(given.keys() & {"format", "kind", "checksum"}):
        raise UsageError(f"tensorprep sets the metadata '{taken[0]}' itself. Choose another name.")
    header = common_metadata(stored) | given | {"kind": "tensors"}
    header["checksum"] = _checksum(stored, header)
    with ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            compress = Path(file).suffix == ".gz" if compress is None else compress
            file = stack.enter_context(atomic_write(Path(file)))
        if compress:
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0)))
        torch_save({"data": stored, "metadata": header}, file)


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
    """Read a file of `tp.save` and verify its checksum, or read any file of `torch.save`.

    Args:
        file: A path or a binary file, gzipped or not.
        map_location: Where to put the tensors, as in `torch.load`.
        with_metadata: Return `(data, metadata)` instead of the data alone.
        trust: Allow the file to run code, as a pickled object does. Otherwise none is run.
        pickle_module: As in `torch.load`. It needs `trust`.
        encoding: For a file that Python 2 wrote. It needs `trust`.
        mmap: Map the tensors from the file instead of copying them into memory.

    Example:
        data, metadata = tp.load("model.pt", with_metadata=True)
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
    header = content["metadata"]
    artifact.require_known_format(header["format"], Path(name))
    if _checksum(content["data"], header) != header["checksum"]:
        raise DamageError(f"{name} is damaged: its checksum does not match. Restore a copy.")
    data = decode(content["data"], map_location)
    return (data, header) if with_metadata else data


@contextmanager
def _seekable(file: File, name: str) -> Iterator[IO[bytes]]:
    """Yield the file's uncompressed content as a named file, positioned at its first byte."""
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
    header = content.get("metadata") if isinstance(content, dict) else None
    return isinstance(header, dict) and header.get("kind") == "tensors" and "checksum" in header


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


def _checksum(data: Any, header: Mapping[str, Any]) -> str:
    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": digest(dtype_name(value), to_array(value))}
        if isinstance(value, dict):
            return {"dict": [[outline(key), outline(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {type(value).__name__: [outline(item) for item in value]}
        return {"float": value.hex()} if isinstance(value, float) else value

    return digest([outline(data), {key: header[key] for key in header if key != "checksum"}])
