"""Read the small artifacts that a plan stands on, without torch."""

from contextlib import suppress
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import DamageError, explained
from tensorprep.storage.format import artifact
from tensorprep.storage.format.outputs import DATA
from tensorprep.storage.index.catalog import CONTENTS, Catalog
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.joins import find
from tensorprep.storage.keys import Array, KeyLists, Keys, Positions, as_keys, offsets_of

_SMALL_BYTES = 2**15  # up to this size, opening a file costs more than reading it

Arrays: TypeAlias = dict[str, Array]  # an artifact's, by dotted path


def stored_numbers(catalog: Catalog, kind: str, step_key: str, keys: Keys) -> Array | None:
    """Return the number stored for each of the rows, or None if any is missing."""
    found = stored_rows(catalog, kind, step_key)
    if not found or ((at := _find(keys, found)) < 0).any():
        return None
    return np.concatenate([each[DATA] for each in found])[at]


def stored_children(
    catalog: Catalog, kind: str, step_key: str, parents: Keys
) -> tuple[KeyLists, NDArray[np.bool_]]:
    """Return the keys of each parent's children, and a mask of the parents that are stored."""
    found = stored_rows(catalog, kind, artifact.children_key(step_key))
    counts = [each["data.shapes"][:, 0] for each in found]
    keys = as_keys(each["data.values"].tobytes() for each in found)
    at = _find(parents, found)
    with_an_empty_list = KeyLists(keys, offsets_of(np.concatenate([[0], *counts])))
    return with_an_empty_list.take(at + 1), at >= 0


def stored_rejections(catalog: Catalog, step_key: str) -> dict[bytes, str]:
    """Return the reason for each row that a step has rejected, by the row's key in that step."""
    reasons: dict[bytes, str] = {}
    for found in stored_rows(catalog, artifact.REJECTED, artifact.rejections_key(step_key)):
        content, offsets = found["data.utf8"].tobytes(), found["data.offsets"]
        for key, (start, end) in zip(found["keys"], pairwise(offsets), strict=True):
            reasons.setdefault(key.tobytes(), content[start:end].decode())
    return reasons


def stored_state(catalog: Catalog, kind: str, step_key: str) -> Arrays | None:
    for entry in _newest_first(catalog.sound(kind, step_key, artifact.STATE)):
        if found := _read(catalog, entry):
            return {name.removeprefix("data."): array for name, array in found.items()}
    return None


def stored_rows(catalog: Catalog, kind: str, step_key: str) -> list[Arrays]:
    """Return the arrays of each undamaged artifact of rows under that key, newest first.

    Each increment leaves a small one, so the index has those together, by their names and stamps.
    """
    if not (entries := _newest_first(catalog.sound(kind, step_key, "rows"))):
        return []
    known, small, found = catalog.index.get(CONTENTS, step_key) or {}, {}, []
    for entry in entries:
        if packed := known.get(file := (entry.name, entry.stamp)):
            small[file] = packed
            found.append({name: np.ndarray(*fields) for name, fields in packed.items()})
        elif arrays := _read(catalog, entry):
            if entry.size <= _SMALL_BYTES:
                small[file] = {n: (a.shape, a.dtype.str, a.tobytes()) for n, a in arrays.items()}
            found.append(arrays)
    if small.keys() != known.keys():
        catalog.index.put(CONTENTS, {step_key: small})
    return found


def _newest_first(entries: list[Entry]) -> list[Entry]:
    """Sort artifacts by age, since a recomputed parent may have other children."""
    return sorted(entries, key=lambda entry: (entry.stamp or (0, 0))[1], reverse=True)


def _read(catalog: Catalog, entry: Entry) -> Arrays | None:
    path = catalog.folder / entry.name
    with explained(f"read {path}"), suppress(FileNotFoundError):  # gc has merged it
        try:
            return artifact.read(path).arrays
        except DamageError as error:
            catalog.condemn(entry, str(error))
    return None


def _find(wanted: Keys, found: list[Arrays]) -> Positions:
    return find(wanted, as_keys(each["keys"].tobytes() for each in found))
