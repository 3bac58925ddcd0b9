"""Write arrays as `torch.save` writes tensors, without torch.

Importing it would take most of a small run's time.
"""

import pickle
import struct
import sys
import zipfile
from typing import IO, Any

import numpy as np

from tensorprep.storage.format.ptfile import DTYPE_OF_STORAGE
from tensorprep.storage.keys import Array, as_bytes

_STORAGE_OF_DTYPE = {dtype: storage for storage, dtype in DTYPE_OF_STORAGE.items()}
_PROTOCOL = 2  # the only one that `weights_only=True` is sure to read
_ALIGNMENT = 64  # of each member, for `torch.load(mmap=True)`
_HEADER_BYTES = 30 + 20 + 4  # a member's own, its 64-bit sizes, and that of its padding


def can_save(value: object) -> bool:
    """Whether `save_arrays` can write the value as a tensor."""
    return isinstance(value, np.ndarray) and value.dtype.name in _STORAGE_OF_DTYPE


def save_arrays(content: dict[str, Any], file: IO[bytes]) -> None:
    """Write nested dicts as a `.pt` file. Arrays become tensors; all else must be plain values."""
    arrays: list[Array] = []
    pickled = pickle.PROTO + bytes([_PROTOCOL]) + _pickled(content, arrays) + pickle.STOP
    members: dict[str, Any] = {"data.pkl": pickled, "byteorder": sys.byteorder.encode()}
    members |= {f"data/{number}": as_bytes(array).data for number, array in enumerate(arrays)}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in (members | {"version": b"3\n"}).items():
            member = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + _HEADER_BYTES + len(member.filename)) % _ALIGNMENT
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as opened:
                opened.write(data)


def _pickled(value: Any, arrays: list[Array]) -> bytes:
    """Pickle a value by hand, since pickle would import torch to look up its names."""
    if isinstance(value, dict):
        items = (_pickled(part, arrays) for item in value.items() for part in item)
        return pickle.EMPTY_DICT + pickle.MARK + b"".join(items) + pickle.SETITEMS
    if not isinstance(value, np.ndarray):
        return _plain(value)
    kind = _name("torch", _STORAGE_OF_DTYPE[value.dtype.name])
    storage = _tuple(_plain("storage"), kind, _plain(str(len(arrays)), "cpu", value.size))
    arrays.append(value)
    strides = tuple(int(np.prod(value.shape[axis + 1 :])) for axis in range(value.ndim))
    hooks = _name("collections", "OrderedDict") + _tuple() + pickle.REDUCE
    arguments = _tuple(storage + pickle.BINPERSID, _plain(0, value.shape, strides, False), hooks)
    return _name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _plain(*values: object) -> bytes:
    return b"".join(pickle.dumps(value, _PROTOCOL)[2:-1] for value in values)


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
