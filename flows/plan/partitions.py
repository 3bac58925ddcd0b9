"""Divide the missing rows into shards, each of which passes through all steps in turn."""

import math
from collections.abc import Iterator

import numpy as np

from tensorprep.storage.format.artifact import MAX_BYTES
from tensorprep.storage.keys import find, firsts
from tensorprep.tasks.work import Work

MAX_SHARDS = 64  # keeps task runs in the hundreds, however large the data
_SHARDS_PER_SLOT = 8  # so that a cluster's workers end at about the same time
SLOW_SHARD_ROWS = 256  # the most that a crash loses, until MAX_SHARDS makes shards larger


def shards(works: list[Work], *, decodes: bool, slots: int) -> list[list[Work]]:
    works, most = [work for work in works if len(work)], max(MAX_SHARDS, _SHARDS_PER_SLOT * slots)
    return list(_shards(works, decodes, most)) if works else []


def _shards(works: list[Work], decodes: bool, most: int) -> Iterator[list[Work]]:
    # Rows with equal content share a shard, since one's input may be computed for the other.
    keys = works[0].source.keys
    leader = np.arange(len(keys)) if firsts(keys).all() else find(keys, keys)
    busy = np.zeros(len(keys), bool)
    for work in works:
        busy[leader[work.rows]] = True
    is_slow = decodes or any(work.node.kind not in ("load", "normalise") for work in works)
    size = SLOW_SHARD_ROWS if is_slow else max(MAX_BYTES // works[0].node.row_bytes, 1)
    count = min(math.ceil(busy.sum() / size), most)
    shard_of_row = ((np.cumsum(busy) - 1) * count // busy.sum())[leader]
    for shard in range(count):
        parts = (work[shard_of_row[work.rows] == shard] for work in works)
        yield [part for part in parts if len(part)]
