"""Which artifacts a store holds, and which rows are in them."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import DamageError, TensorprepError, explained
from tensorprep.storage.backend.files import Place, Stamp, listing, remove, stamp_of, subfolders
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, RemotePath
from tensorprep.storage.format import artifact
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import KEY, KEY_BYTES, Keys, Positions, as_keys, find, prefixes

MISSING = "it is missing"
_NON_FINITE = "non-finite rows"
ARTIFACT_NAME = re.compile(r"[0-9a-f]{32}\.pt")


class Entry(NamedTuple):
    """What is remembered of an artifact. One that is gone stays known, to explain the loss."""

    name: str  # relative to the catalog's folder
    stamp: Stamp | None
    step_key: str = ""
    holds: artifact.Holds | Literal[""] = ""
    key_bytes: bytes = b""
    layout: artifact.Layout | None = None
    problem: str = ""

    @property
    def size(self) -> int:
        return self.stamp[0] if self.stamp else 0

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
    def __init__(self, folder: Place, index: Index) -> None:
        self.folder = folder
        self.is_remote, self._index = isinstance(folder, RemotePath), index
        self._found_damaged: set[tuple[str, Stamp | None]] = set()

    def path(self, kind: str, key: str) -> Place:
        return self.folder / kind / f"{key}.pt"

    def kinds(self) -> list[str]:
        return [name for name in subfolders(self.folder) if self._is_ours(name)]

    def entries(self, kind: str, *, recheck: bool = False) -> list[Entry]:
        """Every artifact of a kind of step.

        Those are checked whose status has changed, or that only the index calls damaged.
        """
        remembered = self._index.all(_space(kind))
        known = {name: Entry(*fields) for name, fields in remembered.items()}
        current = {name: e._replace(stamp=None, problem=MISSING) for name, e in known.items()}
        unchecked = []
        for file_name, seen in listing(self.folder / kind, ARTIFACT_NAME).items():
            name = f"{kind}/{file_name}"
            old = current[name] = known.get(name, Entry(name, None))
            is_hearsay = old.problem and (name, seen) not in self._found_damaged
            if old.stamp != seen or is_hearsay or recheck:
                unchecked.append((old, seen))

        def check(old: Entry, seen: Stamp) -> Entry:
            # A remote artifact's values are checked when they are downloaded.
            is_new = self.is_remote and not recheck and old.name not in known
            return self._check(old, seen, keys_only=is_new)

        if self.is_remote and len(unchecked) > 1:
            with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
                checked = list(pool.map(check, *zip(*unchecked, strict=True)))
        else:
            checked = list(starmap(check, unchecked))
        current |= {entry.name: entry for entry in checked}
        changed = {name: tuple(e) for name, e in current.items() if e != known.get(name)}
        self._index.put(_space(kind), changed)
        return [current[name] for name in sorted(current)]

    def sound(self, kind: str, step_key: str, holds: str) -> list[Entry]:
        wanted = (step_key, holds, "")
        return [e for e in self.entries(kind) if (e.step_key, e.holds, e.problem) == wanted]

    def has_state(self, kind: str, step_key: str) -> bool:
        return bool(self.sound(kind, step_key, artifact.STATE))

    def locate(self, kind: str, step_key: str, wanted: Keys) -> Located:
        return locate(self.sound(kind, step_key, "rows"), wanted)

    def add(self, path: Place) -> None:
        """Remember an artifact that this process has just written, to spare checking it."""
        name = f"{path.parent.name}/{path.name}"
        self._remember(self._check(Entry(name, None), stamp_of(path), keys_only=True))

    def condemn(self, entry: Entry, problem: str) -> None:
        """Remember damage that a reader has met, so that the next run makes up for it."""
        self._found_damaged.add((entry.name, entry.stamp))
        self._remember(entry._replace(problem=problem))

    def is_still_sound(self, entry: Entry) -> bool:
        """By all of its bytes, whatever is remembered."""
        self._remember(checked := self._check(entry, entry.stamp))
        return not checked.problem

    def non_finite(self, located: Located) -> NDArray[np.bool_]:
        """Which of the rows hold a NaN or an infinity."""
        masks, found = self._index.all(_NON_FINITE), np.zeros(len(located.files), bool)
        for file, entry in enumerate(located.entries):
            if mask := masks.get(entry.name):
                is_here = located.files == file
                bits = np.unpackbits(np.frombuffer(bytes.fromhex(mask), np.uint8))
                found[is_here] = bits[located.offsets[is_here]]
        return found

    def remove(self, entry: Entry) -> None:
        path = self.folder / entry.name
        if stamp_of(path) in (entry.stamp, None):  # else a run has written it anew
            if entry.stamp:
                remove(path)
            for space in (_space(path.parent.name), _NON_FINITE):
                self._index.forget(space, [entry.name])

    def _is_ours(self, folder: str) -> bool:
        """Beyond the first format's folders, only if its artifacts say so."""
        if folder in artifact.FORMAT_1_KINDS:
            return True
        with suppress(TensorprepError):
            for name in listing(self.folder / folder, ARTIFACT_NAME):
                with suppress(DamageError, OSError, KeyError):
                    found = artifact.read(self.folder / folder / name, keys_only=True)
                    return bool(found.metadata["step"]["kind"] == folder)
        return False

    def _remember(self, entry: Entry) -> None:
        self._index.put(_space(entry.name.partition("/")[0]), {entry.name: tuple(entry)})

    def _check(self, old: Entry, seen: Stamp | None, *, keys_only: bool = False) -> Entry:
        path = self.folder / old.name
        with explained(f"read {path}"):
            try:
                found = artifact.read(path, keys_only=keys_only)
            except FileNotFoundError:
                return old._replace(stamp=None, problem=MISSING)
            except DamageError as error:
                self._found_damaged.add((old.name, seen))
                return old._replace(stamp=seen, problem=str(error))
        if mask := found.metadata.get("non_finite"):
            self._index.put(_NON_FINITE, {old.name: mask})
        step_key, holds = found.metadata["step"]["key"], found.metadata["kind"]
        return Entry(old.name, seen, step_key, holds, found.keys.tobytes(), found.layout)


def locate(entries: list[Entry], wanted: Keys) -> Located:
    # Largest first: where rows are held twice, readers then open the fewest files.
    entries = sorted(entries, key=lambda entry: -len(entry.key_bytes))
    files, offsets = _whole_runs(entries, wanted)
    if entries and len(rest := np.flatnonzero(files < 0)):
        starts = np.cumsum([0, *(len(entry.keys) for entry in entries)])
        found = find(wanted[rest], as_keys(entry.key_bytes for entry in entries))
        files[rest] = np.searchsorted(starts, found, side="right") - 1
        offsets[rest] = found - starts[files[rest]]
    return Located(entries, files, offsets)


def _whole_runs(entries: list[Entry], wanted: Keys) -> tuple[Positions, Positions]:
    """An artifact's rows are mostly wanted in their own order, and then need no sorting."""
    files, offsets = np.full(len(wanted), -1), np.zeros(len(wanted), np.int64)
    heads = as_keys(entry.key_bytes[:KEY_BYTES] for entry in entries)
    low_bits = [prefixes(keys).astype(np.uint16) for keys in (wanted, heads)]
    rows = np.flatnonzero(np.isin(low_bits[0], low_bits[1], kind="table"))
    for file, at in reversed(list(enumerate(find(heads, wanted[rows]).tolist()))):
        if at < 0:
            continue
        run = slice(rows[at], rows[at] + len(entries[file].keys))
        if wanted[run].tobytes() == entries[file].key_bytes:
            files[run], offsets[run] = file, np.arange(run.stop - run.start)
    return files, offsets


def _space(kind: str) -> str:
    return f"artifacts/{kind}"
