"""Which live rows each artifact of a step answers for, and which artifacts are worth merging."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.backend.scratch import joined, picked, spans
from tensorprep.storage.format.artifact import MAX_BYTES
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.locating import Entry, held_rows
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import Array, Keys, offsets_of

_SMALL = MAX_BYTES // 4
_LEAST_LIVE_SHARE = 0.9


class Part(NamedTuple):
    """An artifact, and which of its rows it is to keep."""

    entry: Entry
    is_live: NDArray[np.bool_]  # for each of its rows

    @property
    def share(self) -> float:
        return np.count_nonzero(self.is_live) / self.entry.rows

    @property
    def size(self) -> float:
        return self.entry.size * self.share

    @property
    def is_sparse(self) -> bool:
        return self.share < _LEAST_LIVE_SHARE

    @property
    def is_small(self) -> bool:
        return self.entry.size < _SMALL


def cover(
    catalog: Catalog, entries: list[Entry], live: Keys, preferred: set[str]
) -> list[Part] | None:
    """Assign each live row to one artifact: a preferred one before any other, then the largest.

    Return None if some row is in no artifact.
    """
    sound = [entry for entry in entries if entry.holds == "rows" and not entry.problem]
    sound.sort(key=lambda e: (e.name not in preferred, -e.rows, e.name))
    if not (located := catalog.locate_in(sound, live)).is_whole:
        return None
    pages = ((located.files[rows], located.offsets[rows]) for rows in spans(len(live)))
    parts = _parts(located.entries, pages)
    unused = (picked(catalog.keys(p.entry), ~p.is_live) for p in parts if p.share < 1)
    if contains(live, joined(chain([live[:0]], unused))).any():  # only then is there a choice
        parts = _parts(sound, (found[1:] for found in held_rows(sound, live, catalog.keys)))
    if sum(np.count_nonzero(part.is_live) for part in parts) < len(live):
        return None
    order = {entry.name: at for at, entry in enumerate(sound)}
    return sorted((part for part in parts if part.share), key=lambda part: order[part.entry.name])


def _parts(entries: list[Entry], chosen: Iterable[Sequence[Array]]) -> list[Part]:
    """Mark the chosen rows of each artifact. `chosen` yields the files and offsets of rows."""
    starts = offsets_of([entry.rows for entry in entries])
    is_chosen = np.zeros(starts[-1], bool)
    for files, offsets in chosen:
        is_chosen[starts[files] + offsets] = True
    return [*map(Part, entries, np.split(is_chosen, starts[1:]))]


def is_worth_merging(parts: list[Part]) -> bool:
    return len(parts) > 1 or any(part.is_sparse for part in parts)


def smallest_within(parts: list[Part], room: float) -> list[Part]:
    """Return the smallest parts that together fit in `room` bytes, in their original order."""
    sizes = np.array([part.size for part in parts])
    order = np.argsort(sizes)
    return [parts[at] for at in sorted(order[np.cumsum(sizes[order]) <= room])]
