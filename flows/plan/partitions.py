"""Divide the missing rows into partitions, each of which passes through all steps in turn."""

import math

import numpy as np

from tensorprep.storage.format.artifact import MAX_BYTES
from tensorprep.storage.keys import find, firsts
from tensorprep.tasks.core.task import Rows

_MAX_PARTITIONS = 64  # keeps task runs in the hundreds, however large the data
_PER_SLOT = 8  # so that a cluster's workers end at about the same time
_SLOW_ROWS = 256  # the most that a crash loses, until _MAX_PARTITIONS makes them larger


def partitions(missing: list[Rows], slots: int) -> list[list[Rows]]:
    """`missing` has each step's rows, and so has each partition."""
    if not (missing := list(filter(len, missing))):
        return []
    # Rows with equal content stay together, since one's input may be computed for the other.
    keys = missing[0].table.keys
    leader = np.arange(len(keys)) if firsts(keys).all() else find(keys, keys)
    busy = np.zeros(len(keys), bool)
    for rows in missing:
        busy[leader[rows.positions]] = True
    is_slow = any(rows.node.needs.slow or rows.node.root.needs.slow for rows in missing)
    size = _SLOW_ROWS if is_slow else max(MAX_BYTES // missing[0].node.row_bytes, 1)
    count = min(math.ceil(busy.sum() / size), max(_MAX_PARTITIONS, _PER_SLOT * slots))
    number = ((np.cumsum(busy) - 1) * count // busy.sum())[leader]
    parts = ((rows[number[rows.positions] == at] for rows in missing) for at in range(count))
    return [list(filter(len, part)) for part in parts]
