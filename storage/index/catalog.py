"""Which artifacts a store holds, and which rows are in them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import DamageError, TensorprepError, explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import Place, Stamp, listing, remove, stamp_of, subfolders
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, RemotePath
from tensorprep.storage.format import artifact
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.locating import FEW_ROWS, Entry, Located, locate, pages_space
from tensorprep.storage.keys import KEY, Keys

MISSING = "it is missing"
CONTENTS = "contents"  # the index's space for the arrays of each step's small artifacts
_KEYS, _NON_FINITE, _DAMAGE = "keys", "non-finite rows", "last damage"
_FORMAT_1_KINDS = ("load", "normalise", "augment", "embed", "custom")
_STEP_KEY = re.compile("[0-9a-f]{32}")


class _Look(NamedTuple):
    """What a folder held, in which no file was damaged."""

    files: dict[str, Stamp]
    entries: list[Entry]
    last_damage: bytes | None  # changes whenever any process finds damage in that folder


class Catalog:
    """Lists and checks a store's artifacts, and finds rows in them.

    Each step's artifacts lie in a folder of their own. Format 1 kept all of one kind of step in a
    single folder, which is still read.
    """

    def __init__(self, folder: Place, index: Index) -> None:
        self.folder = folder
        self.is_remote, self.index = isinstance(folder, RemotePath), index
        self._found_damaged: set[tuple[str, Stamp | None]] = set()
        self._only_by_step: set[str] = set()  # kinds; nothing is added to the old place
        self._looks: dict[str, _Look] = {}  # the last at each folder

    def path(self, kind: str, step_key: str, name: str) -> Place:
        """Return where a new artifact is to be written."""
        return self.folder / kind / step_key / f"{name}.pt"

    def state_path(self, kind: str, step_key: str) -> Place:
        new, old = self.path(kind, step_key, step_key), self.folder / kind / f"{step_key}.pt"
        is_new = kind in self._only_by_step or stamp_of(new) or not stamp_of(old)
        return new if is_new else old

    def is_empty(self) -> bool:
        return not subfolders(self.folder)

    def folders(self) -> list[str]:
        """Return the folder of each kind and of each step, relative to the catalog's."""
        return [folder for kind in subfolders(self.folder) for folder in self._folders_of(kind)]

    def entries(self, kind: str, step_key: str) -> list[Entry]:
        """Return a step's artifacts, and those that are too damaged to tell their step."""
        together = [] if kind in self._only_by_step else self._listed(kind)
        if not together:
            self._only_by_step.add(kind)
        flat = [entry for entry in together if entry.step_key in (step_key, "")]
        return flat + self._listed(f"{kind}/{step_key}")

    def by_step(self, *, recheck: bool = False) -> dict[str, list[Entry]]:
        """Return all artifacts by their step's key. With `recheck`, read each one again."""
        steps = defaultdict(list)
        for folder in self.folders():
            for entry in self._listed(folder, recheck=recheck):
                steps[entry.step_key].append(entry)
        return dict(steps)

    def sound(self, kind: str, step_key: str, holds: str) -> list[Entry]:
        return [e for e in self.entries(kind, step_key) if e.holds == holds and not e.problem]

    def has_state(self, kind: str, step_key: str) -> bool:
        return bool(self.sound(kind, step_key, artifact.STATE))

    def locate(self, kind: str, step_key: str, wanted: Keys) -> Located:
        return self.locate_in(self.sound(kind, step_key, "rows"), wanted)

    def locate_in(self, entries: list[Entry], wanted: Keys) -> Located:
        return locate(entries, wanted, self.keys, self.index)

    def keys(self, entry: Entry) -> Keys:
        """Return the row keys in an artifact, or no keys if it can no longer be read."""
        if content := entry.few_keys or self.index.get(_KEYS, entry.name):
            return np.frombuffer(content, KEY)
        with explained(f"read {self.folder / entry.name}"), suppress(FileNotFoundError):
            try:
                found = artifact.read(self.folder / entry.name, keys_only=True)
                self._note_rows(entry.name, found)
                return found.keys
            except DamageError as error:
                self.condemn(entry, str(error))
        return np.empty(0, KEY)

    def add(self, path: Place) -> Entry:
        """Remember an artifact that this process has just written, to spare checking it."""
        name = f"{path.parent.parent.name}/{path.parent.name}/{path.name}"
        self.remember([entry := self._check(_unknown(name), stamp_of(path), keys_only=True)])
        return entry

    def remember(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._note(entry.name.rpartition("/")[0], [entry])

    def condemn(self, entry: Entry, problem: str) -> None:
        """Remember damage that a reader has met, so that the next run makes up for it."""
        self._found_damaged.add((entry.name, entry.stamp))
        self.remember([entry._replace(problem=problem)])

    def is_still_sound(self, entry: Entry) -> bool:
        """Check an artifact by reading all of it, whatever the index remembers."""
        self.remember([checked := self._check(entry, entry.stamp)])
        return not checked.problem

    def non_finite(self, located: Located, count: int) -> NDArray[np.bool_]:
        """Return a mask of the `count` located rows that hold a NaN or an infinity."""
        flags = {}
        for file, entry in enumerate(located.entries):
            if entry.has_non_finite and (mask := self._non_finite_mask(entry)):
                flags[file] = np.unpackbits(np.frombuffer(bytes.fromhex(mask), np.uint8)) > 0
        return located.flags(flags) if flags else np.zeros(count, bool)

    def remove(self, entry: Entry) -> None:
        path = self.folder / entry.name
        if stamp_of(path) in (entry.stamp, None):  # else a run has written it anew
            if entry.stamp:
                remove(path)
            self._looks.pop(folder := entry.name.rpartition("/")[0], None)
            for space in (_space(folder), _KEYS, _NON_FINITE):
                self.index.forget(space, [entry.name])
            self.index.forget(CONTENTS, [entry.step_key])

    def tidy(self, kind: str, step_key: str) -> None:
        """Clean up after a step's artifacts were removed. No run may be writing any meanwhile."""
        self.index.clear(pages_space(step_key))
        if step_key and isinstance(folder := self.folder / kind / step_key, Path):
            with suppress(OSError):  # it has others
                os.rmdir(folder)

    def _listed(self, folder: str, *, recheck: bool = False) -> list[Entry]:
        """List a folder's artifacts. Those that are as they were at the last look take one stat."""
        last, damage = self._looks.get(folder), self.index.get(_DAMAGE, folder)
        if last and last.last_damage == damage and not recheck:
            files = listing(self.folder / folder, artifact.FILE_NAME)
            if files == last.files:
                return [*last.entries]
            if files.items() > last.files.items():
                new = {name: seen for name, seen in files.items() if name not in last.files}
                known = self.index.some(_space(folder), [f"{folder}/{name}" for name in new])
                entries = [*last.entries, *self._current(folder, new, known)]
                return self._looked(folder, _Look(files, entries, damage))
        known = self.index.all(_space(folder))
        files = listing(self.folder / folder, artifact.FILE_NAME)
        entries = self._current(folder, files, known, recheck=recheck)
        return self._looked(folder, _Look(files, entries, damage))

    def _looked(self, folder: str, look: _Look) -> list[Entry]:
        """Keep a look for the next, and return the last entry for each name, in order."""
        by_name = {entry.name: entry for entry in look.entries}
        entries = [by_name[name] for name in sorted(by_name)]
        if sum(not entry.problem for entry in entries) == len(look.files):
            self._looks[folder] = look._replace(entries=entries)
        else:
            self._looks.pop(folder, None)
        return [*entries]

    def _current(
        self,
        folder: str,
        files: dict[str, Stamp],
        remembered: dict[str, Any],
        *,
        recheck: bool = False,
    ) -> list[Entry]:
        """Bring what the index remembers up to date with some files.

        Check those that changed, or that only the index calls damaged.
        """
        known = {name: Entry(*fields) for name, fields in remembered.items()}
        current, unchecked = {}, []
        for file_name, seen in files.items():
            name = f"{folder}/{file_name}"
            old = current[name] = known.get(name) or _unknown(name)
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
        gone = [
            known[name]._replace(stamp=None, problem=MISSING) for name in known.keys() - current
        ]
        self._note(folder, [entry for entry in checked + gone if entry != known.get(entry.name)])
        return [*(current | {entry.name: entry for entry in checked + gone}).values()]

    def _note(self, folder: str, entries: list[Entry]) -> None:
        self.index.put(_space(folder), {entry.name: tuple(entry) for entry in entries})
        if any(entry.problem and entry.stamp for entry in entries):
            self._looks.pop(folder, None)
            self.index.put(_DAMAGE, {folder: os.urandom(8)})

    def _folders_of(self, kind: str) -> list[str]:
        """Return the folders of one kind of step, or none if they are not the store's.

        A folder counts if format 1 had that kind, or if its artifacts name that kind.
        """
        with suppress(*(() if kind in _FORMAT_1_KINDS else (TensorprepError,))):
            steps = filter(_STEP_KEY.fullmatch, subfolders(self.folder / kind))
            folders = [kind, *(f"{kind}/{step}" for step in steps)]
            if kind in _FORMAT_1_KINDS or self._kind_in(folders) == kind:
                return folders
        return []

    def _kind_in(self, folders: list[str]) -> str | None:
        for folder in (self.folder / name for name in folders):
            for name in listing(folder, artifact.FILE_NAME):
                with suppress(DamageError, OSError, KeyError):
                    return str(
                        artifact.read(folder / name, keys_only=True).metadata["step"]["kind"]
                    )
        return None

    def _non_finite_mask(self, entry: Entry) -> str | None:
        if not self.index.get(_NON_FINITE, entry.name):  # another machine has told of it
            self._check(entry, entry.stamp, keys_only=True)
        mask: str | None = self.index.get(_NON_FINITE, entry.name)
        return mask

    def _note_rows(self, name: str, found: artifact.Artifact) -> None:
        is_worth_it = self.is_remote or len(found.keys) <= scratch.page_rows()  # else read the file
        if is_worth_it and len(found.keys) > FEW_ROWS:
            self.index.put(_KEYS, {name: found.keys.tobytes()})
        if mask := found.metadata.get("non_finite"):
            self.index.put(_NON_FINITE, {name: mask})

    def _check(self, old: Entry, seen: Stamp | None, *, keys_only: bool = False) -> Entry:
        path = self.folder / old.name
        with explained(f"read {path}"):
            try:
                found = artifact.read(path, keys_only=keys_only)
                step_key, holds = found.metadata["step"]["key"], found.metadata["kind"]
                if _unknown(old.name).step_key not in ("", step_key):
                    raise DamageError("it holds another step's rows")
            except FileNotFoundError:
                return old._replace(stamp=None, problem=MISSING)
            except DamageError as error:
                self._found_damaged.add((old.name, seen))
                return old._replace(stamp=seen, problem=str(error))
        self._note_rows(old.name, found)
        rows = len(found.keys), found.keys[:1].tobytes(), found.layout
        entry = Entry(old.name, seen, step_key, holds, *rows, "non_finite" in found.metadata)
        return entry._replace(few_keys=found.keys.tobytes()) if entry.rows <= FEW_ROWS else entry


def _unknown(name: str) -> Entry:
    """Return the entry of an unread artifact, with only what its path tells."""
    _, *folders, file = name.split("/")
    if not folders:
        return Entry(name, None)
    return Entry(name, None, folders[0], artifact.STATE if file.startswith(folders[0]) else "rows")


def _space(folder: str) -> str:
    return f"artifacts 3/{folder}"  # earlier releases share the index, and have other entries
