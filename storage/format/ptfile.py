"""Read the structure of a `torch.save` file without torch, and without running any of its code.

Importing torch takes seconds, which a plan or a run with nothing to do cannot spare.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar

import numpy as np

from tensorprep.storage.keys import Array

DTYPE_OF_STORAGE = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class NotATorchFileError(ValueError):
    pass


class FailedCheckError(NotATorchFileError):
    """The file is a zip file, but its content does not match the zip's own checksum."""


class Opaque:
    """Stands in for any class or function that a file names, so that none is ever called."""

    origin: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state = {**(self.state or {}), key: value}

    def append(self, item: Any) -> None:
        self.arguments += (item,)


@dataclass(frozen=True)
class _Storage:
    dtype: str
    device: str
    start: int | None


@dataclass(frozen=True)
class TensorInfo:
    """A saved tensor's form, and where its values lie in the file."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    offset: int  # in elements, from `start`
    start: int | None  # of its storage in the file; unknown in the old non-zip format

    @property
    def is_plain(self) -> bool:
        """Whether the values lie in order from `start` on."""
        steps = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        axes = zip(self.shape, self.strides, steps, strict=True)
        return 0 in self.shape or (not self.offset and all(n == 1 or a == b for n, a, b in axes))

    def read(self, file: IO[bytes]) -> Array:
        """Read the tensor's values. bfloat16, which NumPy lacks, comes as int16."""
        if self.start is None:
            raise NotATorchFileError("it has the old non-zip format")
        dtype = np.dtype("int16" if self.dtype == "bfloat16" else self.dtype)
        if not math.prod(self.shape):
            return np.empty(self.shape, dtype)
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        file.seek(self.start + self.offset * dtype.itemsize)
        content = file.read(span * dtype.itemsize)
        strides = [step * dtype.itemsize for step in self.strides]
        return np.ndarray(self.shape, dtype, content, strides=strides)


@dataclass
class Outline:
    tree: Any = None
    foreign: set[str] = field(default_factory=set)  # what it names beyond tensors and containers


def outline(file: IO[bytes]) -> Outline:
    """Return the saved object, with a `TensorInfo` in place of each tensor."""
    try:
        is_zip = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        return _outline_zip(file) if is_zip else _outline_legacy(file)
    except Exception as error:  # a garbled zip or pickle can raise nearly anything
        if isinstance(error, OSError) and error.errno not in (None, 22):  # 22: a garbled offset
            raise
        if "Bad CRC" in str(error):
            raise FailedCheckError("its structure is garbled") from error
        raise NotATorchFileError("it is cut short, garbled or not made by torch.save") from error


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each leaf of some nested mappings."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from leaves(value, f"{path}.{key}" if path else str(key))
    else:
        yield path, tree


def data_start(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Return the offset in a zip file at which a member's bytes begin."""
    file.seek(member.header_offset + 26)  # the lengths of the local header's name and padding
    return member.header_offset + 30 + int(sum(struct.unpack("<HH", file.read(4))))


def _outline_zip(file: IO[bytes]) -> Outline:
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        pickled = archive.read(members["data.pkl"])
    starts = {n[5:]: data_start(file, info) for n, info in members.items() if n.startswith("data/")}
    return _Unpickler(io.BytesIO(pickled), starts).outline()


def _outline_legacy(file: IO[bytes]) -> Outline:
    if _Unpickler(io.BytesIO(file.read(64)), {}).load() != _LEGACY_MAGIC:
        raise ValueError("no magic number")
    file.seek(0)
    for _ in ("magic number", "protocol", "system"):
        _Unpickler(file, {}).load()
    return _Unpickler(file, {}).outline()


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> TensorInfo:
    named = [item.origin for item in rest if isinstance(item, type) and issubclass(item, Opaque)]
    dtype = named[0].removeprefix("torch.") if named else storage.dtype
    return TensorInfo(dtype, tuple(shape), tuple(strides), storage.device, offset, storage.start)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], starts: Mapping[str, int]) -> None:
        super().__init__(file, encoding="latin1")
        self._starts = starts
        self._foreign: set[str] = set()

    def outline(self) -> Outline:
        return Outline(self.load(), self._foreign)

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if origin == "collections.OrderedDict":
            return OrderedDict
        if origin.startswith("torch._utils._rebuild_tensor"):
            return lambda *arguments: _tensor(*arguments)  # a copy: a pickle can set attributes
        if origin.startswith("torch._utils._rebuild_parameter"):
            return lambda tensor, *_: tensor
        if not (module in ("torch", "torch.storage") and name.endswith(("Storage", *"02468"))):
            self._foreign.add(origin)  # the exceptions are storage types and dtypes
        return type(name, (Opaque,), {"origin": origin})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # the old format's way of naming a module's class
            return saved[1]
        _, kind, key, device, *_ = saved
        return _Storage(DTYPE_OF_STORAGE.get(kind.__name__, "uint8"), device, self._starts.get(key))
