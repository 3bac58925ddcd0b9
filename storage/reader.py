"""Gather one step's rows from memory-mapped artifacts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import DamageError, counted, explained, some
from tensorprep.storage import artifact
from tensorprep.storage.catalog import Entry, Located, locate
from tensorprep.storage.files import stamp
from tensorprep.storage.keys import Array, Keys, Positions
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Batch, to_array, to_tensor, unpack_texts

_REMEDY = "Run the dataset's pipeline again to rebuild what is lost."


@dataclass(frozen=True)
class _Mapped:
    """One artifact as arrays, which index several times faster than tensors."""

    values: Array
    dtype: torch.dtype | None  # None for text
    targets: Tensor | None

    @classmethod
    def of(cls, content: dict[str, Any]) -> "_Mapped":
        data, targets = content["data"], content.get("targets")
        if isinstance(data, Tensor):
            return cls(to_array(data), data.dtype, targets)
        return cls(np.array(unpack_texts(data), object), None, targets)


class _ReplacedError(Exception):
    """An artifact is no longer the file that was checked."""


class StoredRows:
    """The rows of one step that have the given keys, in that order."""

    def __init__(self, store: Store, kind: str, step_key: str, keys: Keys) -> None:
        self._store, self._kind, self._step_key, self._keys = store, kind, step_key, keys
        self._found: tuple[Located, dict[int, _Mapped]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A pickled mapping would become a copy of the data in each worker.
        return vars(self) | {"_found": None}

    def take(self, positions: Positions) -> Batch:
        """A fresh copy of the rows, which the caller may change."""
        while True:
            located, mapped = self._found = self._found or (self._locate(), {})
            try:
                return self._gather(located, mapped, positions)
            except _ReplacedError:  # gc merged it, or it was damaged
                self._found = None

    def _gather(self, located: Located, mapped: dict[int, _Mapped], positions: Positions) -> Batch:
        def part(file: int) -> _Mapped:
            if file not in mapped:
                mapped[file] = self._map(located.entries[file])
            return mapped[file]

        files, offsets = located.files[positions], located.offsets[positions]
        order = np.argsort(files, kind="stable")
        first = part(int(files[0] if len(files) else located.files[0]))
        values = np.empty((len(files), *first.values.shape[1:]), first.values.dtype)
        targets = first.targets
        if targets is not None:
            targets = targets.new_empty((len(files), *targets.shape[1:]))
        for group in (
            np.split(order, np.flatnonzero(np.diff(files[order])) + 1) if len(files) else ()
        ):
            source = part(int(files[group[0]]))
            values[group] = source.values[offsets[group]]
            if targets is not None and source.targets is not None:
                targets[group] = source.targets[offsets[group]]
        if first.dtype is None:
            return Batch(values.tolist(), targets)
        return Batch(torch.from_numpy(values).view(first.dtype), targets)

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

    def _map(self, entry: Entry) -> _Mapped:
        path = self._store.catalog.folder / entry.name

        def require_unchanged() -> None:
            if not path.exists() or stamp(path.stat()) != entry.stamp:
                raise _ReplacedError

        with explained(f"read {path}"):
            require_unchanged()
            try:
                return _Mapped.of(torch.load(path, "cpu", weights_only=True, mmap=True))
            except Exception as error:
                require_unchanged()
                if isinstance(error, OSError):
                    raise
                raise DamageError(
                    f"{path} is damaged. Run `tensorprep verify`, then the dataset's pipeline."
                ) from error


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
