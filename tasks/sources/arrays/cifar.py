"""CIFAR-10 and CIFAR-100 as distributed: the Python batches, in a folder or in their archive."""

import io
import os
import pickle
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorprep.errors import UsageError, explained, suggest
from tensorprep.storage.format.table import TEST, TRAIN
from tensorprep.tasks.codecs.arrays import as_array
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import open_file, read_file
from tensorprep.tasks.sources.arrays.remote import Named, arrays_in
from tensorprep.tasks.sources.arrays.rows import Part, scan_arrays
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import NO_LABELS, RowsSpec
from tensorprep.tasks.sources.source import Claim, Evidence, Source

_BATCH = re.compile(r"data_batch_\d|test_batch|batches\.meta|train|test|meta")
_ARCHIVE = re.compile(r"cifar-100?-python\.tar(\.gz)?")
_LABELS = {
    "labels": "label_names",
    "fine_labels": "fine_label_names",
    "coarse_labels": "coarse_label_names",
}


class CifarSource(Source[RowsSpec]):
    """The batches of CIFAR-10 or CIFAR-100, or their archive."""

    name, settings, refuses = "cifar", RowsSpec, {"root", "fields", "pattern"}

    def recognised(self) -> Sequence[File]:
        likely = self.listing.with_suffixes({"", ".meta", ".tar", ".tar.gz"})
        return [f for f in likely if _BATCH.fullmatch(f.name) or _ARCHIVE.fullmatch(f.name)]

    def claim(self) -> Claim | None:
        files = self.recognised()
        is_sure = self.spec.label and any(file.name not in ("train", "test") for file in files)
        return self.claiming(files, Evidence.ASKED if is_sure else Evidence.NAMED)

    def parts(self, claim: Claim) -> Sequence[File]:
        # torchvision keeps the archive beside the folder that it unpacked.
        files = [file for file in claim.files if ".tar" not in file.id] or claim.files
        if (
            len({file.id if ".tar" in file.id else file.id.rpartition("/")[0] for file in files})
            > 1
        ):
            raise UsageError(f"{self.spec.place} holds several CIFAR sets. Point at one of them.")
        return files

    def scan(self, claim: Claim) -> Scan:
        spec, files = self.spec, self.parts(claim)
        found = {
            n: a for arrays in arrays_in(_arrays, self.cache, files) for n, a in arrays.items()
        }
        present = [key for key in _LABELS if any(name.endswith(f"/{key}") for name in found)]
        key = spec.label if spec.label not in (None, NO_LABELS) else next(iter(present), None)
        if key not in present:
            raise UsageError(
                f"{spec.place} has no CIFAR labels '{key}'. {suggest(str(key), present)}"
            )
        batches = [name.removesuffix("/data") for name in found if name.endswith("/data")]
        parts = []
        for name in sorted(batches, key=lambda name: ("test" in name, name)):
            if f"{name}/{key}" not in found:
                raise _no_batch(name, f"it has no {key}")
            split = (TEST if "test" in name else TRAIN) if len(batches) > 1 else None
            parts.append(Part(name, split, found[f"{name}/data"], as_array(found[f"{name}/{key}"])))
        scan = scan_arrays(parts, spec, [*map(str, found.get(_LABELS[key], []))])
        scan.labels_from = f"the batches' {key}" if scan.classes else ""
        scan.pass_over("unpacked beside it", (f.id for f in claim.files if f not in files))
        return scan


def _arrays(path: str) -> Named:
    """Return each batch's pixels and labels as `batch/key`, and the names of the classes."""
    arrays: Named = {}
    for name, content in _contents(path):
        try:
            batch = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
            batch = {_text(key): value for key, value in batch.items()}
            if name.endswith("meta"):
                arrays |= {
                    k: np.array([*map(_text, batch[k])]) for k in _LABELS.values() if k in batch
                }
            else:
                arrays[f"{name}/data"] = batch["data"].array.reshape(-1, 3, 32, 32)
                arrays |= {f"{name}/{k}": np.array(batch[k], int) for k in _LABELS if k in batch}
        except Exception as error:  # a garbled pickle can raise nearly anything
            raise _no_batch(name, error) from error
    return arrays


def _no_batch(name: str, cause: object) -> UsageError:
    return UsageError(f"{name} is not a CIFAR batch: {cause}. Download it again.")


def _contents(path: str) -> Iterator[tuple[str, bytes]]:
    with explained(f"read {path}"):
        if _BATCH.fullmatch(name := os.path.basename(path)):
            yield name, read_file(path)
            return
        try:
            with open_file(path) as file, tarfile.open(fileobj=file) as archive:
                for member in archive:
                    name = os.path.basename(member.name)
                    if _BATCH.fullmatch(name) and (
                        content := member.isfile() and archive.extractfile(member)
                    ):
                        yield name, content.read()
        except (tarfile.TarError, EOFError) as error:
            raise UsageError(f"Cannot read {path}: {error}. Download it again.") from error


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


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)
