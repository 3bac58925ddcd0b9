"""The artifact format: naming, checksums and checked reading. See docs/format.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorprep.errors import DamageError, TensorprepError
from tensorprep.storage import ptfile
from tensorprep.storage.keys import KEY, Array, Keys, digest

FORMAT = 1
MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Artifact:
    metadata: dict[str, Any]
    arrays: dict[str, Array]  # by dotted path: "keys", "data" or "data.mean", ...

    @property
    def keys(self) -> Keys:
        return self.arrays["keys"].reshape(-1).view(KEY)


def rows_name(step_key: str, keys: Keys) -> str:
    return digest(["rows", step_key], keys)


def checksum(metadata: Mapping[str, Any], tensors: Mapping[str, tuple[str, Array]]) -> str:
    """Covers the rest of the metadata, and each tensor's path, dtype, shape and values."""
    paths = sorted(tensors)
    facts = {name: value for name, value in metadata.items() if name != "checksum"}
    dtypes = [[path, tensors[path][0]] for path in paths]
    return digest([facts, dtypes], *(tensors[path][1] for path in paths))


def require_known_format(found: object, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise TensorprepError(
            f"{path} has format {found}, and this tensorprep reads formats up to {FORMAT}. "
            "Upgrade tensorprep."
        )


def read(path: Path) -> Artifact:
    """Read a whole file of the store and check it; `torch.load` would miss a flipped byte."""
    try:
        with path.open("rb") as file:
            outline = ptfile.outline(file)
            if outline.foreign:
                raise DamageError(f"it would run code ({min(outline.foreign)})")
            metadata = outline.tree.pop("metadata")
            require_known_format(metadata["format"], path)
            infos = dict(ptfile.leaves(outline.tree))
            tensors = {name: (info.dtype, info.read(file)) for name, info in infos.items()}
        if checksum(metadata, tensors) != metadata["checksum"]:
            raise DamageError("its checksum does not match")
        if metadata["key"] != path.stem:
            raise DamageError("it holds another file's content")
    except ptfile.NotATorchFileError as error:
        raise DamageError(str(error)) from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamageError("it is not a whole tensorprep artifact") from error
    return Artifact(metadata, {name: array for name, (_, array) in tensors.items()})
