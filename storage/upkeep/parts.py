"""Which live rows each artifact of a step answers for, and which artifacts are worth merging."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.format.artifact import MAX_BYTES
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.locating import Entry, held_rows
from tensorprep.storage.keys import Keys, offsets_of

_SMALL = MAX_BYTES // 4
_LEAST_LIVE_SHARE = 0.9


class Part(NamedTuple):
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
    """Give each live row to one artifact: a preferred one before any other, then the largest.

    None if some are in none.
    """
    sound = [entry for entry in entries if entry.holds == "rows" and not entry.problem]
    sound.sort(key=lambda e: (e.name not in preferred, -e.rows, e.name))
    starts, found = offsets_of([entry.rows for entry in sound]), 0
    is_chosen = np.zeros(starts[-1], bool)
    for rows, files, offsets in held_rows(sound, live, catalog.keys):
        is_chosen[starts[files] + offsets], found = True, found + len(rows)
    pairs = zip(sound, np.split(is_chosen, starts[1:]), strict=False)
    return [Part(*pair) for pair in pairs if pair[1].any()] if found == len(live) else None


def is_worth_merging(parts: list[Part]) -> bool:
    return len(parts) > 1 or any(part.is_sparse for part in parts)


def smallest_within(parts: list[Part], room: float) -> list[Part]:
    """In their own order."""
    sizes = np.array([part.size for part in parts])
    order = np.argsort(sizes)
    return [parts[at] for at in sorted(order[np.cumsum(sizes[order]) <= room])]
