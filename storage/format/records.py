"""The store's JSON files: a record of each run, and each dataset's refs."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tensorprep.errors import DamageError, explained
from tensorprep.storage.backend.files import Place, atomic_write, require_whole
from tensorprep.storage.keys import digest


@dataclass(frozen=True)
class RunRecord:
    id: str  # sorts by the time of the scan
    version: str
    source: str
    steps: dict[str, Any]
    loaders: dict[str, Any]
    summary: dict[str, Any]
    ids_are_positions: bool


@dataclass(frozen=True)
class Ref:
    """Where "latest" or a tag points."""

    version: str
    run: str


def write_json(path: Place, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content | {"checksum": digest(content)}, indent=1).encode())


def read_json(path: Place) -> dict[str, Any] | None:
    """The checked content of a file from `write_json`, or None if there is no such file."""
    with explained(f"read {path}"):
        try:
            text = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        with suppress(ValueError, KeyError, AttributeError, TypeError):
            content: dict[str, Any] = json.loads(text)
            if content.pop("checksum") == digest(content):
                return content
        require_whole(path, text)
    raise DamageError(f"{path} is damaged. Run the pipeline, or set the tag, again.")
