"""Which live rows each artifact of a step answers for, and which artifacts are worth merging."""

from typing import NamedTuple

import numpy as np

from tensorprep.storage.format.artifact import MAX_BYTES
from tensorprep.storage.index.catalog import Entry
from tensorprep.storage.keys import Keys, Positions, as_keys, find

_SMALL = MAX_BYTES // 4
_LEAST_LIVE_SHARE = 0.9


class Part(NamedTuple):
    entry: Entry
    rows: Positions  # the live ones in it

    @property
    def size(self) -> float:
        return self.entry.size * len(self.rows) / len(self.entry.keys)

    @property
    def is_sparse(self) -> bool:
        return len(self.rows) < _LEAST_LIVE_SHARE * len(self.entry.keys)

    @property
    def is_small(self) -> bool:
        return self.entry.size < _SMALL


def cover(entries: list[Entry], live: Keys, preferred: set[str]) -> list[Part]:
    """Give each live row to one artifact: a preferred one before any other, then the largest."""
    sound = [entry for entry in entries if entry.holds == "rows" and not entry.problem]
    sound.sort(key=lambda e: (e.name not in preferred, -len(e.key_bytes), e.name))
    held = as_keys(entry.key_bytes for entry in sound)
    is_chosen = np.zeros(len(held) + 1, bool)
    is_chosen[find(live, held)] = True  # -1 marks the spare
    chosen = np.split(is_chosen, np.cumsum([len(entry.keys) for entry in sound], dtype=int))
    pairs = zip(sound, chosen, strict=False)
    return [Part(entry, np.flatnonzero(own)) for entry, own in pairs if own.any()]


def is_worth_merging(parts: list[Part]) -> bool:
    return len(parts) > 1 or any(part.is_sparse for part in parts)


def smallest_within(parts: list[Part], room: float) -> list[Part]:
    """In their own order."""
    sizes = np.array([part.size for part in parts])
    order = np.argsort(sizes)
    return [parts[at] for at in sorted(order[np.cumsum(sizes[order]) <= room])]
