"""CIFAR-10 and CIFAR-100 as distributed: the Python batches, in a folder or in their archive."""

import io
import pickle
import re
import tarfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from tensorprep.errors import UsageError, explained, suggest
from tensorprep.storage.format.table import TEST, TRAIN
from tensorprep.storage.index.database import Index
from tensorprep.tasks.codecs.arrays import ArrayCodec
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import read_file
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.sources.arrays.rows import Part, scan_arrays
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.remembered import remembered_scan
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import NO_LABELS, SourceSpec

_BATCH = re.compile(r"data_batch_\d|test_batch|batches\.meta|train|test|meta")
_ARCHIVE = re.compile(r"cifar-100?-python\.tar(\.gz)?")
_LABELS = {
    "labels": "label_names",
    "fine_labels": "fine_label_names",
    "coarse_labels": "coarse_label_names",
}


def claims(file: File) -> bool:
    return bool(_BATCH.fullmatch(file.name) or _ARCHIVE.fullmatch(file.name))


def scan(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    # torchvision keeps the archive beside the folder that it unpacked.
    files = [file for file in listing.files if ".tar" not in file.id] or [*listing.files]
    if (
        len({file.id.rpartition("/")[0] for file in files}) > 1
        or sum(".tar" in f.id for f in files) > 1
    ):
        raise UsageError(f"{source.path} holds several CIFAR sets. Point at one of them.")
    return remembered_scan(source, files, index, lambda: _scan(source, files))


def _scan(source: SourceSpec, files: list[File]) -> Scan:
    batches = {
        name: _unpickle(content, name) for file in files for name, content in _contents(file)
    }
    meta = batches.pop("batches.meta", None) or batches.pop("meta", {})
    present = [key for key in _LABELS if any(key in batch for batch in batches.values())]
    key = source.label if source.label not in (None, NO_LABELS) else next(iter(present), None)
    if key not in present:
        raise UsageError(f"{source.path} has no CIFAR labels '{key}'. {suggest(str(key), present)}")
    parts = []
    for name, batch in sorted(batches.items(), key=lambda item: ("test" in item[0], item[0])):
        try:
            images, labels = batch["data"].array.reshape(-1, 3, 32, 32), np.array(batch[key], int)
        except (KeyError, AttributeError, ValueError, TypeError) as error:
            raise UsageError(f"{name} is not a CIFAR batch. Download it again.") from error
        split = TEST if "test" in name else TRAIN
        parts.append(Part(name, split if len(batches) > 1 else None, images, labels))
    scan = scan_arrays(parts, source, [_text(name) for name in meta.get(_LABELS[key], [])])
    scan.labels_from = f"the batches' {key}" if scan.classes else ""
    return scan


def _contents(file: File) -> Iterator[tuple[str, bytes]]:
    with explained(f"read {file.path}"):
        if ".tar" not in file.id:
            yield PurePosixPath(file.id).name, read_file(file.path)
            return
        try:
            with tarfile.open(file.path) as archive:
                for member in archive:
                    name = PurePosixPath(member.name).name
                    if (
                        member.isfile()
                        and _BATCH.fullmatch(name)
                        and (content := archive.extractfile(member))
                    ):
                        yield name, content.read()
        except (tarfile.TarError, EOFError) as error:
            raise UsageError(f"Cannot read {file.path}: {error}. Download it again.") from error


class _Bytes:
    """Takes the place of NumPy's own unpickling, and can only ever build an array of uint8."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        if len(arguments) == 4:  # pickle protocol 5
            self._fill(*arguments[:3], fortran=arguments[3] == "F")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if len(state) == 5:  # an array's; a dtype's is longer
            _, shape, dtype, fortran, content = state
            self._fill(content, dtype, shape, fortran=fortran)

    def _fill(self, content: Any, dtype: "_Bytes", shape: Any, *, fortran: bool) -> None:
        if _text(dtype.arguments[0]) != "u1":
            raise pickle.UnpicklingError("its pixels are not uint8")
        self.array = np.frombuffer(content, np.uint8).reshape(shape, order="F" if fortran else "C")


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy") and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return type(name, (_Bytes,), {})
        if (module, name) == ("_codecs", "encode"):  # Python 3's bytes in the old protocols
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def _unpickle(content: bytes, name: str) -> dict[str, Any]:
    try:
        batch = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
        return {_text(key): value for key, value in batch.items()}
    except Exception as error:  # a garbled pickle can raise nearly anything
        raise UsageError(f"{name} is not a CIFAR batch: {error}. Download it again.") from error


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


READER = Reader(claims, scan, ArrayCodec, {"label", "layout"})
