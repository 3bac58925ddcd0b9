"""Remember arrays of any size. Large ones lie in files beside the index, and are mapped."""

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorprep.errors import TensorprepError
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import TEMPORARY_NAME, atomic_write, listing, remove
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Array, as_bytes, digest, digest_of_bytes

_FILE_NAME = re.compile(rf"[0-9a-f]{{32}}\.array|{TEMPORARY_NAME.pattern}")
_SHARE_OF_A_BLOCK = 16  # a smaller array is kept in the index itself
_UNUSED_NS = 30 * 86400 * 10**9


def remember(index: Index, space: str, name: str, about: Any, arrays: Mapping[str, Array]) -> None:
    """Remember some arrays and a plain value `about` them. If the disk is full, do nothing."""
    if index.path is None:
        return
    _, old = index.get(space, name) or (None, {})
    with suppress(TensorprepError):
        new = {n: (_stored(index, a), a.dtype.str, a.shape) for n, a in arrays.items()}
        index.put(space, {name: (about, new)})
        _remove_files(
            index, {array[0] for array in old.values()} - {array[0] for array in new.values()}
        )


def kept_as_one(index: Index, parts: Sequence[Array]) -> Array:
    """Concatenate flat arrays into the file in which `remember` would keep the result."""
    size = sum(part.nbytes for part in parts)
    if index.path and size > scratch.block_bytes():
        with suppress(TensorprepError, OSError):
            name = digest_of_bytes("array", size, contents := [*map(as_bytes, parts)])
            with atomic_write(_path(index, name), durable=False) as file:
                file.writelines(content.data for content in contents)
            return np.asarray(np.memmap(_path(index, name), parts[0].dtype, "r"))
    return scratch.joined(parts)


def forget(index: Index, space: str, names: Iterable[str]) -> None:
    found = index.some(space, names)
    index.forget(space, found)
    with suppress(TensorprepError):
        _remove_files(
            index, {array[0] for _, stored in found.values() for array in stored.values()}
        )


def recall(index: Index, space: str, name: str) -> tuple[Any, "Recalled"]:
    """Return what was remembered as `about`, or None, and an object that reads the arrays."""
    about, stored = index.get(space, name) or (None, {})
    return about, Recalled(index, stored)


class Recalled:
    def __init__(self, index: Index, stored: dict[str, Any]) -> None:
        self._index, self._stored = index, stored

    def arrays(self) -> dict[str, Array] | None:
        """Read the arrays, or return None if any is lost or damaged."""
        arrays = {}
        for name, (content, dtype, shape) in self._stored.items():
            content = _mapped(self._index, content) if isinstance(content, str) else content
            if content is None:
                return None
            arrays[name] = np.frombuffer(content, dtype).reshape(shape)
        return arrays


def unused_files(index: Index) -> list[Path]:
    """Return the array files that nothing has read for a month."""
    if index.path is None:
        return []
    files = listing(folder := index.path.with_suffix(""), _FILE_NAME).items()
    return [folder / name for name, seen in files if time.time_ns() - seen[1] > _UNUSED_NS]


def _remove_files(index: Index, contents: set[bytes | str]) -> None:
    for name in contents:
        if isinstance(name, str):
            remove(_path(index, name))


def _stored(index: Index, array: Array) -> bytes | str:
    if array.nbytes <= scratch.block_bytes() // _SHARE_OF_A_BLOCK:
        return array.tobytes()
    if not _path(index, name := digest("array", content := as_bytes(array))).exists():
        with atomic_write(_path(index, name), durable=False) as file:
            file.write(content.data)
    return name


def _mapped(index: Index, name: str) -> Array | None:
    with suppress(OSError, ValueError):
        if digest("array", content := np.memmap(_path(index, name), np.uint8, "r")) == name:
            os.utime(_path(index, name))
            return content
    with suppress(OSError):
        _path(index, name).unlink()
    return None


def _path(index: Index, name: str) -> Path:
    assert index.path
    return index.path.with_suffix("") / f"{name}.array"
