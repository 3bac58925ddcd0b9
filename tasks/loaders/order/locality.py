"""Read data that outgrows the cache or the memory a few artifacts at a time, and ahead."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tensorprep.storage.downloads import cap, fetch
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.keys import Positions, scramble
from tensorprep.tasks.core.runtime.machine import usable_memory
from tensorprep.tasks.loaders.dataset import RowDataset

_DOWNLOADS_AT_ONCE = 2


class Locality:
    """Decides how many artifacts a shuffled order may mix, so that they fit the cache or memory."""

    def __init__(self, dataset: RowDataset, ranks: int) -> None:
        self._dataset = dataset
        # Ranks must agree on it, and their machines may differ in memory.
        limits = [cap()] * dataset._store.catalog.is_remote + [usable_memory()] * (ranks == 1)
        self.room = min(limits, default=None)

    def window(self, epoch: int) -> tuple[Positions, int] | None:
        """Return each row's artifact and how many to mix at a time, or None if all fit at once."""
        stored = (
            e.size for column in self._dataset._of_steps for e in column._rows.located.entries
        )
        if self.room is None or sum(stored) <= self.room // 2:
            return None
        columns = [column._files(self._dataset._rows, epoch) for column in self._dataset._of_steps]
        sizes = [
            np.array([entry.size for entry in entries])
            * (np.bincount(files, minlength=len(entries)) > 0)
            for files, entries in columns
        ]
        total = sum(int(column_sizes.sum()) for column_sizes in sizes)
        if total <= self.room // 2:
            return None
        largest = int(np.argmax([column_sizes.sum() for column_sizes in sizes]))
        at_once = np.count_nonzero(sizes[largest]) * (self.room // 4) // total
        return columns[largest][0], max(int(at_once), 1)


def fixed_turns(dataset: RowDataset, seed: int, parts: int = 1) -> Positions | None:
    """Return the turn in which each row is read, or None if all rows fit the cache.

    A bucket or a packed sequence holds only rows of one turn. A mix has a turn of each of its
    `parts` in the cache.
    """
    if not (window := Locality(dataset, 2).window(0)):  # as for several ranks, which must agree
        return None
    used, numbers = np.unique(window[0], return_inverse=True)
    order = np.argsort(scramble(np.arange(len(used), dtype=np.uint64), "turns", seed))
    return np.asarray((order // max(window[1] // parts, 1))[numbers])


def fetched_ahead(
    dataset: RowDataset, order: Positions, numbers: Positions, epoch: int, batches: Iterator[Any]
) -> Iterator[Any]:
    """Yield the batches, while a quarter of the cache fills with the artifacts needed next.

    `order` has their rows, and `numbers` the batch that each of those is in.
    """
    needs = []
    for column in dataset._of_steps:
        files, entries = column._files(dataset._rows[order], epoch)
        used, first = np.unique(files, return_index=True)
        needs += [(numbers[at], entries[file]) for at, file in zip(first, used, strict=True)]
    waiting = deque(sorted(needs, key=lambda need: need[0]))
    ahead: list[tuple[int, Entry]] = []
    room, pool = cap() // 4, ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        for number, batch in enumerate(batches):
            ahead = [need for need in ahead if need[0] > number]
            while waiting and waiting[0][0] <= number:
                waiting.popleft()
            while waiting and sum(entry.size for _, entry in [*ahead, waiting[0]]) <= room:
                ahead.append(waiting.popleft())
                # A failure is left for the reader to meet, which can explain it.
                pool.submit(fetch, dataset._store.catalog, ahead[-1][1])
            yield batch
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
