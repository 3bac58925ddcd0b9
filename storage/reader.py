"""Gather one step's rows from memory-mapped artifacts."""

import math
import threading
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tensorprep.errors import DamageError, counted, explained, some
from tensorprep.storage.backend.files import Stamp, stamp_of
from tensorprep.storage.batch import Batch, only_row
from tensorprep.storage.downloads import GoneError, cap, fetch
from tensorprep.storage.format import artifact
from tensorprep.storage.format.artifact import Layout
from tensorprep.storage.format.outputs import IMAGE_FILES, describe_form, path_of
from tensorprep.storage.format.ptfile import NotATorchFileError
from tensorprep.storage.format.state import State
from tensorprep.storage.index.locating import Entry, Located
from tensorprep.storage.keys import Array, Keys, Positions, groups_of
from tensorprep.storage.mapping import Gatherer, arrays_in, map_file
from tensorprep.storage.store import Store

_REMEDY = "Run the dataset's pipeline again to rebuild what is lost."
_SECONDS_TRUSTED = 1
_TRIES = 20
Found = TypeVar("Found")


class _Mapped:
    """The artifacts that hold some rows, each mapped when it is first needed."""

    def __init__(self, store: Store, located: Located, output: str | None) -> None:
        self._catalog, self.located, self._output = store.catalog, located, output
        self._layout = located.first.layout or {}
        self._sizes = np.array([entry.size for entry in located.entries])
        # A mapping keeps its copy on disk. The other half of the cache is for fetching ahead.
        self._budget = cap() // 2 if store.catalog.is_remote else math.inf
        self._trusted_until = 0.0
        self._unmap()

    def take(self, positions: Positions, spans: Positions | None) -> Batch:
        files, offsets = self.located.files[positions], self.located.offsets[positions]
        offsets = offsets.astype(np.int64)  # they become addresses
        needed = files if len(files) else self.located.files[:1]
        if not self._is_mapped[needed].all():
            wanted = np.unique(needed)
            if len(wanted) > 1 and self._sizes[wanted].sum() > self._budget:
                return self._take_in_halves(positions, spans, files >= wanted[len(wanted) // 2])
            self._map_all(wanted)
        self._require_unchanged()
        return self._gatherer.take(files, offsets, spans)

    def view(self, position: int) -> Array | None:
        if not self._is_mapped[file := int(self.located.files[position])]:
            self._map_all(np.array([file]))
        self._require_unchanged()
        return self._gatherer.view(file, int(self.located.offsets[position]))

    def _map_all(self, wanted: Positions) -> None:
        if self._sizes[np.union1d(wanted, np.flatnonzero(self._is_mapped))].sum() > self._budget:
            self._unmap()
        for file in wanted[~self._is_mapped[wanted]].tolist():
            self._map(file)

    def _require_unchanged(self) -> None:
        if time.monotonic() > self._trusted_until:
            # A mapping outlives a removal, but shows a write in place.
            if any(stamp_of(path) not in (seen, None) for path, seen in self._stamps.items()):
                raise GoneError
            self._trusted_until = time.monotonic() + _SECONDS_TRUSTED

    def _take_in_halves(
        self, positions: Positions, spans: Positions | None, is_late: Array
    ) -> Batch:
        halves = np.flatnonzero(~is_late), np.flatnonzero(is_late)
        parts = [self.take(positions[h], None if spans is None else spans[h]) for h in halves]
        return Batch.join(parts).take(np.argsort(np.concatenate(halves)))

    def _unmap(self) -> None:
        self._gatherer = Gatherer(self._layout, len(self._sizes), self._output)
        self._is_mapped = np.zeros(len(self._sizes), bool)
        self._stamps: dict[Path, Stamp | None] = {}

    def _map(self, file: int) -> None:
        entry = self.located.entries[file]
        path, layout = self._catalog.folder / entry.name, entry.layout or {}
        if describe_form(layout) != describe_form(self._layout):
            raise DamageError(f"The rows in {path} have another shape than their step's others.")
        content = (
            self._local(path, entry) if isinstance(path, Path) else fetch(self._catalog, entry)
        )
        self._gatherer.add(file, arrays_in(content, layout))
        self._is_mapped[file] = True

    def _local(self, path: Path, entry: Entry) -> Array:
        with explained(f"read {path}"):
            try:
                content = map_file(path, entry.size)
            except OSError:
                if stamp_of(path) == entry.stamp:
                    raise
                raise GoneError from None
            if stamp_of(path) != entry.stamp:
                raise GoneError
        self._stamps[path] = entry.stamp
        return content


class StoredRows:
    """Reads the rows of one step that have the given keys, in that order, or one `output`."""

    def __init__(
        self,
        store: Store,
        kind: str,
        step_key: str,
        keys: Keys,
        output: str | None = None,
        likely: list[Entry] | None = None,
    ) -> None:
        """The `likely` artifacts are searched first, which may spare listing the step's folder."""
        self._store, self._kind, self._step_key, self._keys = store, kind, step_key, keys
        self._output, self._likely = output, likely
        self._located: Located | None = None
        self._local = threading.local()  # each thread maps for itself, and so needs no lock

    def __len__(self) -> int:
        return len(self._keys)

    def __reduce__(self) -> Any:
        # A pickled mapping would become a copy of the data in each worker.
        return StoredRows, (self._store, self._kind, self._step_key, self._keys, self._output)

    @property
    def located(self) -> Located:
        located = self._located = self._located or self._locate()
        return located

    @property
    def layout(self) -> Layout:
        return self.located.first.layout or {}

    @cached_property
    def row_bytes(self) -> int:
        """Approximate bytes for each row, once it is read."""
        if IMAGE_FILES in self.layout:
            return int(self.about("shapes").prod(1).mean())
        return self.located.first.size // self.located.first.rows

    def take(self, positions: Positions, spans: Positions | None = None) -> Batch:
        """Return a fresh copy of the rows at those positions, which the caller may change."""
        return self.take_arrays(positions, spans).in_torch()

    def take_arrays(self, positions: Positions, spans: Positions | None = None) -> Batch:
        """Return what `take` does, but with arrays where they will do, and images undecoded."""
        return self._patiently(lambda: self._mapped().take(positions, spans))

    def view(self, position: int) -> Array:
        """Return one row of numbers to read a part of. Unless it is encoded, nothing is copied."""
        if (found := self._patiently(lambda: self._mapped().view(position))) is not None:
            return found
        return only_row(self.take(np.array([position])))

    def about(self, name: str) -> Array:
        """Return each ragged row's entry in "shapes" or "last", without reading any values."""
        return self._patiently(lambda: self._about(f"{path_of(self._output)}.{name}"))

    def _mapped(self) -> _Mapped:
        mapped: _Mapped | None = getattr(self._local, "mapped", None)
        if mapped is None or mapped.located is not self._located:
            mapped = self._local.mapped = _Mapped(self._store, self.located, self._output)
        return mapped

    def _about(self, name: str) -> Array:
        located, catalog = self.located, self._store.catalog
        found = np.empty((len(self._keys), *self.layout[name][1][1:]), np.int64)
        for rows in groups_of(located.files):
            entry = located.entries[located.files[rows[0]]]
            with explained(f"read {catalog.folder / entry.name}"):
                try:
                    path = catalog.folder / entry.name
                    part = artifact.read_part(path, name, entry.layout, entry.stamp)
                except (FileNotFoundError, NotATorchFileError):
                    raise GoneError from None
            found[rows] = part[located.offsets[rows]]
        return found

    def _patiently(self, read: Callable[[], Found]) -> Found:
        """Call `read`, and locate the rows again whenever an artifact has gone meanwhile."""
        for _ in range(_TRIES):
            try:
                return read()
            except GoneError:  # gc merged it, or it was damaged
                self._located = None
        raise DamageError(
            f"Artifacts in {self._store.root} keep changing. Run `tensorprep verify`."
        )

    def _locate(self) -> Located:
        catalog, likely, self._likely = self._store.catalog, self._likely, None
        if likely and (located := catalog.locate_in(likely, self._keys)).is_whole:
            return located
        for _ in range(2):  # a listing made while gc merges files may miss both old and new
            if (located := catalog.locate(self._kind, self._step_key, self._keys)).is_whole:
                return located
        lost = int(located.is_missing.sum())
        suspects = [e for e in catalog.entries(self._kind, self._step_key) if e.problem]
        causes = some(f"{self._store.catalog.folder / e.name} ({e.problem})" for e in suspects)
        raise DamageError(
            f"{counted(lost, 'row')} of a {self._kind} step cannot be read: "
            f"{causes or f'their artifacts are missing from {self._store.root}'}. {_REMEDY}"
        )


def read_state(store: Store, kind: str, step_key: str) -> State:
    path = store.catalog.state_path(kind, step_key)
    with explained(f"read {path}"):
        try:
            found = artifact.read(path)
        except FileNotFoundError:
            raise DamageError(f"{path} is missing. {_REMEDY}") from None
        except DamageError as error:
            for entry in store.catalog.sound(kind, step_key, artifact.STATE):
                store.catalog.condemn(entry, str(error))
            raise DamageError(f"{path} is damaged: {error}. {_REMEDY}") from error
    data = {name[5:]: a for name, a in found.arrays.items() if name.startswith("data.")}
    return State(data, found.metadata)
