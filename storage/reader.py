"""Gather one step's rows from memory-mapped artifacts."""

import threading
import time
from typing import Any

import numpy as np
from torch import Tensor

from tensorprep.errors import DamageError, counted, explained, some
from tensorprep.storage import artifact
from tensorprep.storage.catalog import Located, locate
from tensorprep.storage.files import Stamp, stamp_of
from tensorprep.storage.keys import Keys, Positions
from tensorprep.storage.mapping import Scattered, map_artifact
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Batch, as_batch, to_tensor

_REMEDY = "Run the dataset's pipeline again to rebuild what is lost."
_SECONDS_TRUSTED = 1


class _ReplacedError(Exception):
    """An artifact is no longer the file that was checked."""


class _Mapped:
    """The artifacts that hold some rows, each mapped when it is first needed."""

    def __init__(self, store: Store, located: Located) -> None:
        self._store, self._located = store, located
        self._layout = located.entries[located.files[0]].layout or {}
        self._names = ["data", "targets"] if "targets" in self._layout else ["data"]
        self._parts = {name: Scattered(len(located.entries)) for name in self._names}
        self._is_mapped = np.zeros(len(located.entries), bool)
        self._stamps: dict[Any, Stamp | None] = {}
        self._trusted_until = 0.0

    def take(self, positions: Positions) -> Batch:
        files, offsets = self._located.files[positions], self._located.offsets[positions]
        needed = files if len(files) else self._located.files[:1]
        if not (is_mapped := self._is_mapped[needed]).all():
            for file in np.unique(needed[~is_mapped]).tolist():
                self._map(file)
        if time.monotonic() > self._trusted_until:
            # A mapping outlives a removal, but shows a write in place.
            if any(stamp_of(path) not in (seen, None) for path, seen in self._stamps.items()):
                raise _ReplacedError
            self._trusted_until = time.monotonic() + _SECONDS_TRUSTED
        arrays = {name: parts.take(files, offsets) for name, parts in self._parts.items()}
        return as_batch(arrays, self._layout)

    def _map(self, file: int) -> None:
        entry = self._located.entries[file]
        path, layout = self._store.catalog.folder / entry.name, entry.layout or {}
        if artifact.form(layout) != artifact.form(self._layout):
            raise DamageError(f"The rows in {path} have another shape than their step's others.")
        with explained(f"read {path}"):
            try:
                arrays = map_artifact(path, entry.size, layout)
            except RuntimeError as error:  # torch's word for any trouble with the file
                if stamp_of(path) == entry.stamp:
                    raise OSError(str(error)) from error
                raise _ReplacedError from None
            if stamp_of(path) != entry.stamp:
                raise _ReplacedError
        for name, parts in self._parts.items():
            parts.add(file, arrays[name])
        self._stamps[path], self._is_mapped[file] = entry.stamp, True


class StoredRows:
    """The rows of one step that have the given keys, in that order."""

    def __init__(self, store: Store, kind: str, step_key: str, keys: Keys) -> None:
        self._store, self._kind, self._step_key, self._keys = store, kind, step_key, keys
        self._own = threading.local()  # each thread maps for itself, and so needs no lock

    def __reduce__(self) -> Any:
        # A pickled mapping would become a copy of the data in each worker.
        return StoredRows, (self._store, self._kind, self._step_key, self._keys)

    def take(self, positions: Positions) -> Batch:
        """A fresh copy of the rows, which the caller may change."""
        while True:
            if not hasattr(self._own, "mapped"):
                self._own.mapped = _Mapped(self._store, self._locate())
            try:
                batch: Batch = self._own.mapped.take(positions)
            except _ReplacedError:  # gc merged it, or it was damaged
                del self._own.mapped
            else:
                return batch

    def _locate(self) -> Located:
        for _ in range(2):  # a listing made while gc merges files may miss both old and new
            entries = self._store.catalog.entries(self._kind)
            own = [e for e in entries if e.step_key == self._step_key and e.holds == "rows"]
            located = locate([entry for entry in own if not entry.problem], self._keys)
            if not (lost := int((located.files < 0).sum())):
                return located
        suspects = [e for e in entries if e.problem and e.step_key in (self._step_key, "")]
        causes = some(f"{self._store.catalog.folder / e.name} ({e.problem})" for e in suspects)
        raise DamageError(
            f"{counted(lost, 'row')} of a {self._kind} step cannot be read: "
            f"{causes or f'their artifacts are missing from {self._store.root}'}. {_REMEDY}"
        )


def read_params(store: Store, kind: str, step_key: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the metadata of a step's parameters."""
    path = store.catalog.path(kind, step_key)
    with explained(f"read {path}"):
        try:
            found = artifact.read(path)
        except FileNotFoundError:
            raise DamageError(f"{path} is missing. {_REMEDY}") from None
        except DamageError as error:
            raise DamageError(f"{path} is damaged: {error}. {_REMEDY}") from error
    data = {name[5:]: to_tensor(a) for name, a in found.arrays.items() if name.startswith("data.")}
    return data, found.metadata
