"""Find keys among other keys. Large sets are joined a part at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.backend import scratch
from tensorprep.storage.keys import Array, Keys, Positions, prefixes

_PAGES_AT_ONCE = 16
_MOST_PARTS = 32  # each takes a pass over all keys
_NO_PART = 255
_MOST_TABLE_BITS = 25
_FEW = 8  # a set is sifted by one that is so many times smaller


def find(wanted: Keys, held: Keys) -> Positions:
    """Return the first position of each wanted key in `held`, or -1 where it is absent."""
    found = scratch.empty((len(wanted),), np.int64)
    found[:] = -1
    for rows, places in matches(wanted, held):
        found[rows] = places
    return found


def contains(held: Keys, wanted: Keys) -> NDArray[np.bool_]:
    """Return a mask of the wanted keys that are in `held`."""
    if are_equal(wanted, held):
        return np.ones(len(wanted), bool)
    found = np.zeros(len(wanted), bool)
    # Most keys stay in their places from one version to the next, and need no sorting.
    for page in scratch.spans(min(len(wanted), len(held))):
        found[page] = _equal(wanted[page], held[page])
    moved = scratch.where(~found)
    for rows, _ in matches(scratch.picked(wanted, moved), held):
        found[moved[rows]] = True
    return found


def matches(wanted: Keys, held: Keys) -> Iterator[tuple[Positions, Positions]]:
    """Yield, in parts, the positions of the wanted keys that are held, and their first places."""
    if not len(wanted) or not len(held):
        return
    fewer, more = sorted((len(wanted), len(held)))
    is_sifted, at_once = _FEW * fewer < more, _PAGES_AT_ONCE * scratch.page_rows()
    count = min(-(-(fewer if is_sifted else more) // at_once), _MOST_PARTS)
    parts = [_parts(keys, count) for keys in (wanted, held)]
    if is_sifted:
        small, large = sorted((wanted, held), key=len)
        parts[large is held][~_may_be_among(large, _low_bits(small))] = _NO_PART
    for part in range(count):
        rows, places = (np.flatnonzero(numbers == part) for numbers in parts)
        if len(rows) and len(places):
            found = _find(wanted[rows], held[places])
            yield rows[found >= 0], places[found[found >= 0]]


def repeats(keys: Keys) -> tuple[Positions, Positions]:
    """Return the positions of the keys that repeat an earlier one, and that one's position."""
    (bits := _low_bits(keys)).sort()
    tied = bits[1:][bits[1:] == bits[:-1]]
    rows = scratch.where(_may_be_among(keys, tied)) if len(tied) else np.arange(0)
    first = find(suspects := scratch.picked(keys, rows), suspects)
    is_repeat = first != np.arange(len(rows))
    return rows[is_repeat], rows[first[is_repeat]]


def firsts(keys: Keys) -> NDArray[np.bool_]:
    """Return a mask that is true at the first occurrence of each distinct key."""
    is_first = np.ones(len(keys), bool)
    is_first[repeats(keys)[0]] = False
    return is_first


def are_equal(left: Keys, right: Keys) -> bool:
    if left.ctypes.data == right.ctypes.data and left.strides == right.strides:
        return len(left) == len(right)  # they are views of one array
    pages = scratch.spans(len(left))
    return len(left) == len(right) and all(left[p].tobytes() == right[p].tobytes() for p in pages)


def key_order(keys: Keys) -> Positions:
    """Return positions that sort the keys into an order that depends on their values alone."""
    order = np.argsort(prefixes(keys))
    ordered = keys[order]
    tied = np.flatnonzero(np.diff(prefixes(ordered)) == 0)
    if _equal(ordered[tied], ordered[tied + 1]).all():
        return order
    return np.lexsort((np.ascontiguousarray(keys).view("<u8")[1::2], prefixes(keys)))


def _low_bits(keys: Keys) -> NDArray[np.uint32]:
    return np.ascontiguousarray(keys).view("<u4")[::4].copy()


def _parts(keys: Keys, count: int) -> NDArray[np.uint8]:
    parts = np.zeros(len(keys), np.uint8)
    for rows in scratch.spans(len(keys)) if count > 1 else ():
        parts[rows] = (prefixes(keys[rows]) >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)
    return parts


def _may_be_among(keys: Keys, bits: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """Return a mask that is true for all keys with those low bits, and for few others."""
    last = np.uint32(2 ** min(len(bits).bit_length() + 8, _MOST_TABLE_BITS) - 1)
    table, found = np.zeros(last + 1, bool), np.empty(len(keys), bool)
    table[bits & last] = True
    for rows in scratch.spans(len(keys)):
        found[rows] = table.take(_low_bits(keys[rows]) & last)
    return found


def _find(wanted: Keys, held: Keys) -> Positions:
    # Sorting 64-bit prefixes is many times faster than sorting whole keys.
    wanted_prefixes, held_prefixes = prefixes(wanted), prefixes(held)
    found = _first_matches(wanted_prefixes, held_prefixes)
    same = _equal(held[found], wanted)
    if (~same & (held_prefixes[found] == wanted_prefixes)).any():
        found = _first_matches(wanted, held)
        same = _equal(held[found], wanted)
    return np.where(same, found, -1)


def _equal(left: Keys, right: Keys) -> NDArray[np.bool_]:
    halves = np.ascontiguousarray(left).view("u8") == np.ascontiguousarray(right).view("u8")
    return np.asarray(halves[::2] & halves[1::2])


def _first_matches(wanted: Array, held: Array) -> Positions:
    held_order, wanted_order = np.argsort(held), np.argsort(wanted)
    ordered = held[held_order]
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    first = np.minimum.reduceat(held_order, starts)
    at = np.searchsorted(ordered[starts], wanted[wanted_order]).clip(max=len(starts) - 1)
    found = np.empty(len(wanted), np.int64)
    found[wanted_order] = first[at]
    return found
