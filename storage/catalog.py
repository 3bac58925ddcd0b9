"""Which artifacts a store holds, and which rows are in them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from tensorprep.errors import DamageError, explained
from tensorprep.storage import artifact
from tensorprep.storage.files import Stamp, stamp
from tensorprep.storage.index import Index
from tensorprep.storage.keys import KEY, Keys, Positions, as_keys, find

ARTIFACT_NAME = re.compile(r"[0-9a-f]{32}\.pt")


class Entry(NamedTuple):
    """What is remembered of an artifact. One that is gone stays known, to explain the loss."""

    name: str  # relative to the catalog's folder
    stamp: Stamp | None
    step_key: str = ""
    holds: Literal["rows", "params", ""] = ""
    key_bytes: bytes = b""
    problem: str = ""

    @property
    def keys(self) -> Keys:
        return np.frombuffer(self.key_bytes, KEY)


@dataclass(frozen=True)
class Located:
    """For each wanted row: which of `entries` holds it (-1 for none), and where in that file."""

    entries: list[Entry]
    files: Positions
    offsets: Positions


class Catalog:
    def __init__(self, folder: Path, index: Index) -> None:
        self.folder = folder
        self._index = index

    def path(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{key}.pt"

    def kinds(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("*") if path.is_dir())

    def entries(self, kind: str, *, recheck: bool = False) -> list[Entry]:
        """Every artifact of a kind of step, checking each one whose status has changed."""
        remembered = self._index.all(_space(kind))
        known = {name: Entry(*fields) for name, fields in remembered.items()}
        current = {
            name: e._replace(stamp=None, problem="it is missing") for name, e in known.items()
        }
        for name, seen in self._listing(kind):
            old = known.get(name, Entry(name, None))
            current[name] = old if old.stamp == seen and not recheck else self._check(old, seen)
        changed = {name: tuple(e) for name, e in current.items() if e != known.get(name)}
        self._index.put(_space(kind), changed)
        return [current[name] for name in sorted(current)]

    def sound(self, kind: str, step_key: str, holds: str) -> list[Entry]:
        wanted = (step_key, holds, "")
        return [e for e in self.entries(kind) if (e.step_key, e.holds, e.problem) == wanted]

    def locate(self, kind: str, step_key: str, wanted: Keys) -> Located:
        return locate(self.sound(kind, step_key, "rows"), wanted)

    def add(self, path: Path, step_key: str, holds: Literal["rows", "params"], keys: Keys) -> None:
        """Remember an artifact that this process has just written, to spare rereading it."""
        name = f"{path.parent.name}/{path.name}"
        entry = Entry(name, stamp(path.stat()), step_key, holds, keys.tobytes())
        self._index.put(_space(path.parent.name), {name: tuple(entry)})

    def remove(self, entry: Entry) -> None:
        path = self.folder / entry.name
        with explained(f"remove {path}"):
            if path.exists() and stamp(path.stat()) == entry.stamp:  # else a run has replaced it
                path.unlink(missing_ok=True)
        self._index.forget(_space(path.parent.name), [entry.name])

    def _listing(self, kind: str) -> Iterator[tuple[str, Stamp]]:
        folder = self.folder / kind
        with explained(f"read {folder}"):
            for name in os.listdir(folder) if folder.is_dir() else ():
                if ARTIFACT_NAME.fullmatch(name):
                    try:
                        yield f"{kind}/{name}", stamp(os.stat(f"{folder}/{name}"))
                    except FileNotFoundError:  # gc took it just now
                        continue

    def _check(self, old: Entry, seen: Stamp) -> Entry:
        path = self.folder / old.name
        with explained(f"read {path}"):
            try:
                found = artifact.read(path)
            except FileNotFoundError:
                return old._replace(stamp=None, problem="it is missing")
            except DamageError as error:
                return old._replace(stamp=seen, problem=str(error))
        facts = found.metadata
        return Entry(old.name, seen, facts["step"]["key"], facts["kind"], found.keys.tobytes())


def locate(entries: list[Entry], wanted: Keys) -> Located:
    # Largest first: where rows are held twice, readers then open the fewest files.
    entries = sorted(entries, key=lambda entry: -len(entry.key_bytes))
    starts = np.cumsum([0, *(len(entry.keys) for entry in entries)])
    found = find(wanted, as_keys(entry.key_bytes for entry in entries))
    files = np.searchsorted(starts, found, side="right") - 1
    return Located(entries, files, found - starts[files])


def _space(kind: str) -> str:
    return f"artifacts/{kind}"
