"""Content hashes, and joins on arrays of them. Stored data depends on every value made here."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

KEY_BYTES = 16
KEY = np.dtype(f"V{KEY_BYTES}")

Keys: TypeAlias = NDArray[np.void]
Positions: TypeAlias = NDArray[np.int64]
Array: TypeAlias = NDArray[Any]


def content_key(content: bytes) -> bytes:
    return blake3(content).digest(KEY_BYTES)


def as_keys(digests: Iterable[bytes]) -> Keys:
    return np.frombuffer(b"".join(digests), KEY)


def as_bytes(array: Array) -> NDArray[np.uint8]:
    """An array's values as one run of bytes."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest(description: object, *arrays: Array) -> str:
    """Hash a JSON value, and the shapes and bytes of some arrays."""
    hasher = blake3(canonical([description, [[*a.shape, a.itemsize] for a in arrays]]))
    for array in arrays:
        hasher.update(as_bytes(array).data)
    return hasher.hexdigest(KEY_BYTES)


def row_keys(rows: Array, description: object) -> Keys:
    """A key for each row of an array, from its bytes and a description that all rows share."""
    prefix = canonical(description)
    content = as_bytes(rows).data
    width = len(content) // max(len(rows), 1)
    starts = range(0, len(content), width) if width else [0] * len(rows)
    return as_keys([blake3(prefix + content[at : at + width]).digest(KEY_BYTES) for at in starts])


def mix(keys: Keys, what: str, values: Array) -> Keys:
    """New keys that also depend on one more value for each row, such as its label."""
    if not len(keys):
        return keys
    columns = [as_bytes(part).reshape(len(keys), -1) for part in (keys, values)]
    return row_keys(np.hstack(columns), [what, values.dtype.name])


def prefixes(keys: Keys) -> NDArray[np.uint64]:
    return np.ascontiguousarray(keys).view("<u8")[::2]


def scramble(numbers: NDArray[np.uint64], *seeds: object) -> NDArray[np.uint64]:
    """Seeded random bits for each number. SplitMix64, since NumPy's streams may change."""
    salt = int.from_bytes(content_key(canonical(seeds))[:8], "little")
    bits = numbers * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))


def find(wanted: Keys, held: Keys) -> Positions:
    """Where each wanted key first stands in `held`, or -1."""
    if not len(held) or not len(wanted):
        return np.full(len(wanted), -1)
    # Sorting 64-bit prefixes is many times faster than sorting whole keys.
    wanted_prefixes, held_prefixes = prefixes(wanted), prefixes(held)
    found = _first_matches(wanted_prefixes, held_prefixes)
    same = _equal(held[found], wanted)
    if (~same & (held_prefixes[found] == wanted_prefixes)).any():
        found = _first_matches(wanted, held)
        same = _equal(held[found], wanted)
    return np.where(same, found, -1)


def firsts(keys: Keys) -> NDArray[np.bool_]:
    """True for the first of each distinct key."""
    ordered = np.sort(prefixes(keys))
    if (ordered[1:] != ordered[:-1]).all():
        return np.ones(len(keys), bool)
    return np.equal(find(keys, keys), np.arange(len(keys)))


def key_order(keys: Keys) -> Positions:
    """The positions of the keys in an order that depends on their values alone."""
    order = np.argsort(prefixes(keys))
    ordered = keys[order]
    tied = np.flatnonzero(np.diff(prefixes(ordered)) == 0)
    if _equal(ordered[tied], ordered[tied + 1]).all():
        return order
    return np.lexsort((np.ascontiguousarray(keys).view("<u8")[1::2], prefixes(keys)))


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


def offsets_of(counts: Array | Sequence[int]) -> Positions:
    """Where each of these runs starts when they lie end to end, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def runs_at(offsets: Positions, chosen: Positions) -> Positions:
    """The positions of all that is in the chosen runs."""
    counts = offsets[chosen + 1] - offsets[chosen]
    shifts = offsets[chosen] - offsets_of(counts)[:-1]
    return np.asarray(np.repeat(shifts, counts) + np.arange(counts.sum()))


def groups_of(numbers: Array) -> list[Positions]:
    """The positions of each distinct number, from the least up."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []


def combined(parts: Sequence[Keys], names: Sequence[str] = ()) -> Keys:
    """One key for each row, from several in their order."""
    columns = [as_bytes(keys).reshape(-1, KEY_BYTES) for keys in parts]
    return row_keys(np.hstack(columns), ["several", *names])


@dataclass(frozen=True)
class KeyLists:
    """Any number of keys for each row, such as those of its children."""

    keys: Keys
    offsets: Positions

    @property
    def counts(self) -> Positions:
        return np.diff(self.offsets)

    def take(self, rows: Positions) -> "KeyLists":
        return KeyLists(self.keys[runs_at(self.offsets, rows)], offsets_of(self.counts[rows]))

    def digests(self) -> Keys:
        spans = pairwise(self.offsets.tolist())
        return as_keys(content_key(b"list" + self.keys[a:b].tobytes()) for a, b in spans)
