"""The artifact format: naming, checksums and checked reading. See docs/format.md."""

import io
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

import numpy as np

from tensorprep.errors import DamageError, TensorprepError
from tensorprep.storage.backend.files import Place, Stamp, require_whole, stamp
from tensorprep.storage.backend.libraries import installed_version
from tensorprep.storage.format import ptfile
from tensorprep.storage.keys import KEY, Array, Keys, digest

FORMAT = 3  # the one that is written; all earlier ones are read
MAX_BYTES = 64 * 2**20
FILE_NAME = re.compile(r"[0-9a-f]{32}\.pt")
REJECTED = "rejected"  # the folder of all steps' rejections
ANSWERS = "answers"  # the folder of all external steps' answers
_REJECTIONS_VERSION = 1  # raise it whenever `load` learns to read what it used to reject

Holds: TypeAlias = Literal["rows", "params"]
STATE: Holds = "params"  # format 1's word for a step's state

# Each tensor's dtype, shape and first byte in the file, by its dotted path.
Layout: TypeAlias = dict[str, tuple[str, tuple[int, ...], int]]

_NO_STATISTICS = dict.fromkeys(("mean", "std", "min", "max"))


@dataclass(frozen=True)
class Artifact:
    metadata: dict[str, Any]
    arrays: dict[str, Array]  # by dotted path: "keys", "data" or "data.mean", ...
    layout: Layout

    @property
    def keys(self) -> Keys:
        return self.arrays["keys"].reshape(-1).view(KEY)


def rows_name(step_key: str, keys: Keys) -> str:
    """Return the stem of the artifact that holds just these rows of a step."""
    return digest(["rows", step_key], keys)


def children_key(step_key: str) -> str:
    """Return the key under which an expansion lists each parent's children."""
    return digest(["children", step_key])


def traces_key(step_key: str) -> str:
    """Return the key under which a step of the user's lists the files that each row read."""
    return digest(["traces", step_key])


def rejections_key(step_key: str) -> str:
    """Return the key under which a step stores why it rejected rows."""
    return digest(["rejections", _REJECTIONS_VERSION, step_key])


def held_keys(step_key: str) -> list[str]:
    """Return every key under which a step may have artifacts."""
    return [step_key, children_key(step_key), traces_key(step_key), rejections_key(step_key)]


def checksum(metadata: Mapping[str, Any], tensors: Mapping[str, tuple[str, Array]]) -> str:
    """Hash the metadata but for its checksum, and each tensor's path, dtype, shape and values."""
    paths = sorted(tensors)
    covered = {name: value for name, value in metadata.items() if name != "checksum"}
    dtypes = [[path, tensors[path][0]] for path in paths]
    return digest([covered, dtypes], *(tensors[path][1] for path in paths))


def require_known_format(found: object, path: Place) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise TensorprepError(
            f"{path} has format {found}, and this tensorprep reads formats up to {FORMAT}. "
            "Upgrade tensorprep."
        )


@contextmanager
def rebuildable(path: Place) -> Iterator[None]:
    """Report a missing or damaged file as one that running the pipeline would write again."""
    remedy = "Run the dataset's pipeline again to rebuild it."
    try:
        yield
    except FileNotFoundError:
        raise DamageError(f"{path} is missing. {remedy}") from None
    except DamageError as error:
        raise DamageError(f"{path} is damaged: {error}. {remedy}") from error


def read_whole(path: Place) -> Artifact:
    """Read and check a file as `read` does, but in a single request."""
    return parse_whole(path, path.read_bytes())


def read(path: Place, *, keys_only: bool = False) -> Artifact:
    """Read a file of the store and check it; `torch.load` would miss a flipped byte.

    With `keys_only`, the file's name vouches for the keys, and nothing for the values.
    """
    # A fault amid these small reads looks like damage, so only a whole read may say that it is.
    with suppress(DamageError), path.open("rb") as file:
        return parse(path, file, keys_only=keys_only)
    return read_whole(path)


def read_part(path: Place, name: str, layout: Layout | None, seen: Stamp | None) -> Array:
    """Read one tensor of an artifact, without checking it or reading the rest.

    The `layout` spares parsing a local file that still has the stamp it was `seen` with.
    """
    with path.open("rb") as file:
        if layout and isinstance(path, Path) and stamp(os.fstat(file.fileno())) == seen:
            dtype, shape, start = layout[name]
            file.seek(start)
            return np.ndarray(shape, dtype, file.read(math.prod(shape) * np.dtype(dtype).itemsize))
        info: ptfile.TensorInfo = dict(ptfile.leaves(ptfile.outline(file).tree))[name]
        return info.read(file)


def parse_whole(path: Place, content: bytes) -> Artifact:
    try:
        return parse(path, io.BytesIO(content))
    except DamageError:
        require_whole(path, content)
        raise


def parse(path: Place, file: IO[bytes], *, keys_only: bool = False) -> Artifact:
    """Parse and check an open artifact. `path` is where it lies in the store."""
    try:
        outline = ptfile.outline(file)
        if outline.foreign:
            raise DamageError(f"it would run code ({min(outline.foreign)})")
        metadata = outline.tree.pop("metadata")
        infos = dict(ptfile.leaves(outline.tree))
        wanted = ["keys"] if keys_only else infos
        require_known_format(metadata["format"], path)
        tensors = {name: (infos[name].dtype, infos[name].read(file)) for name in wanted}
        layout = {name: (info.dtype, info.shape, info.start) for name, info in infos.items()}
        found = Artifact(metadata, {name: array for name, (_, array) in tensors.items()}, layout)
        if not keys_only and checksum(metadata, tensors) != metadata["checksum"]:
            raise DamageError("its checksum does not match")
        is_rows = metadata["kind"] == "rows"
        name = rows_name(metadata["step"]["key"], found.keys) if is_rows else metadata["key"]
        if name != path.stem:
            raise DamageError("it holds another file's content")
        if not all(info.is_plain for info in infos.values()):  # readers map the bytes as they lie
            raise DamageError("it was saved again by another program")
    except ptfile.NotATorchFileError as error:
        raise DamageError(str(error)) from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamageError("it is not a whole tensorprep artifact") from error
    return found


def file_metadata(shape: Any, dtype: Any) -> dict[str, Any]:
    """Return the metadata that every `.pt` file of tensorprep starts from."""
    return {
        "format": FORMAT,
        "shape": shape,
        "dtype": dtype,
        **_NO_STATISTICS,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "libraries": _libraries(),
    }


@cache
def _libraries() -> dict[str, str]:
    names = ("tensorprep", "torch", "torchvision", "timm", "pillow", "numpy")
    return {name: installed_version(name) for name in names}
