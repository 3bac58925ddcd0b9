"""Cut rows into pages where their content says so. An insertion then changes one page."""

from itertools import pairwise

import numpy as np

from tensorprep.storage.backend import scratch
from tensorprep.storage.keys import Array, Positions

_LEAST_SHARE, _MOST_TIMES = 8, 4


def cut(marks: Array, size: int | None = None, weights: Positions | None = None) -> list[slice]:
    """Cut rows into pages of about `size`, each ending at a row whose mark is unusually low.

    `marks` are 64 random bits for each row. With `weights`, a row counts as that many.
    """
    size = size or scratch.page_rows()
    ends = None if weights is None else np.cumsum(weights)
    if (len(marks) if ends is None else ends[-1:].sum()) <= size:
        return [slice(0, len(marks))]
    limit = np.uint64((2**64 - 1) // size)
    is_low = marks <= limit if weights is None else marks // weights.astype(np.uint64) <= limit
    low, edges = scratch.where(is_low), [0]

    def end_after(rows: int) -> int:
        if ends is None:
            return edges[-1] + rows
        return int(np.searchsorted(ends, rows + (edges[-1] and ends[edges[-1] - 1]))) + 1

    while edges[-1] < len(marks):  # the bounds are for content that repeats
        first = np.searchsorted(low, end_after(size // _LEAST_SHARE + 1) - 1)
        end = int(low[first]) + 1 if first < len(low) else len(marks)
        edges.append(min(end, end_after(size * _MOST_TIMES)))
    return [slice(*pair) for pair in pairwise(edges)]


def marks_of(keys: Array) -> Array:
    """Return 64 random bits for each key, from the half that splits and seeds do not use."""
    return np.ascontiguousarray(keys).view("<u8")[1::2]
