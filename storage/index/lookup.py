"""Read the small artifacts that a plan stands on, without torch."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import DamageError, explained
from tensorprep.storage.format import artifact
from tensorprep.storage.format.outputs import DATA
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.joins import find
from tensorprep.storage.keys import Array, KeyLists, Keys, Positions, as_keys, offsets_of


def stored_numbers(catalog: Catalog, kind: str, step_key: str, keys: Keys) -> Array | None:
    """Return the number stored for each of the rows, or None if any is missing."""
    found = list(stored_rows(catalog, kind, step_key))
    if not found or ((at := _find(keys, found)) < 0).any():
        return None
    return np.concatenate([each.arrays[DATA] for each in found])[at]


def stored_children(
    catalog: Catalog, kind: str, step_key: str, parents: Keys
) -> tuple[KeyLists, NDArray[np.bool_]]:
    """Return the keys of each parent's children, and a mask of the parents that are stored."""
    found = list(stored_rows(catalog, kind, artifact.children_key(step_key)))
    counts = [each.arrays["data.shapes"][:, 0] for each in found]
    keys = as_keys(each.arrays["data.values"].tobytes() for each in found)
    at = _find(parents, found)
    with_an_empty_list = KeyLists(keys, offsets_of(np.concatenate([[0], *counts])))
    return with_an_empty_list.take(at + 1), at >= 0


def stored_rejections(catalog: Catalog, step_key: str) -> dict[bytes, str]:
    """Return the reason for each row that a step has rejected, by the row's key in that step."""
    reasons: dict[bytes, str] = {}
    for found in stored_rows(catalog, artifact.REJECTED, artifact.rejections_key(step_key)):
        content, offsets = found.arrays["data.utf8"].tobytes(), found.arrays["data.offsets"]
        for key, (start, end) in zip(found.keys.tolist(), pairwise(offsets), strict=True):
            reasons.setdefault(key, content[start:end].decode())
    return reasons


def stored_state(catalog: Catalog, kind: str, step_key: str) -> dict[str, Array] | None:
    for found in _read(catalog, catalog.sound(kind, step_key, artifact.STATE)):
        return {name.removeprefix("data."): array for name, array in found.arrays.items()}
    return None


def stored_rows(catalog: Catalog, kind: str, step_key: str) -> Iterator[artifact.Artifact]:
    """Read each undamaged artifact of rows under that key."""
    return _read(catalog, catalog.sound(kind, step_key, "rows"))


def _read(catalog: Catalog, entries: list[Entry]) -> Iterator[artifact.Artifact]:
    """Read artifacts newest first, since a recomputed parent may have other children."""
    for entry in sorted(entries, key=lambda entry: (entry.stamp or (0, 0))[1], reverse=True):
        path = catalog.folder / entry.name
        with explained(f"read {path}"), suppress(FileNotFoundError):  # gc has merged it
            try:
                yield artifact.read(path)
            except DamageError as error:
                catalog.condemn(entry, str(error))


def _find(wanted: Keys, found: list[artifact.Artifact]) -> Positions:
    return find(wanted, as_keys(each.keys.tobytes() for each in found))
