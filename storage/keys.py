"""Content hashes. Stored data depends on every value made here."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

KEY_BYTES = 16
KEY = np.dtype(f"V{KEY_BYTES}")
_PIECE_BYTES = 2**18

Keys: TypeAlias = NDArray[np.void]
Positions: TypeAlias = NDArray[np.int64]
Array: TypeAlias = NDArray[Any]


def content_key(content: bytes) -> bytes:
    """Return the 128-bit BLAKE3 hash of some bytes."""
    return blake3(content).digest(KEY_BYTES)


def as_keys(digests: Iterable[bytes]) -> Keys:
    return np.frombuffer(b"".join(digests), KEY)


def as_bytes(array: Array) -> NDArray[np.uint8]:
    """Return an array's values as one flat array of bytes."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_lines(keys: Keys) -> NDArray[np.uint8]:
    """Return keys as uint8[N, 16], which a tensor can hold."""
    return as_bytes(keys).reshape(-1, KEY_BYTES)


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


class Implied(NamedTuple):
    """Stands for an array that is hashed without ever being whole in memory."""

    shape: tuple[int, ...]
    itemsize: int
    pieces: Iterable[Array]


def digest(description: object, *arrays: Array | Implied) -> str:
    """Hash a JSON value, and the shapes and bytes of some arrays."""
    hasher = blake3(canonical([description, [[*a.shape, a.itemsize] for a in arrays]]))
    for array in arrays:
        if isinstance(array, Implied):
            pieces = array.pieces
        else:
            pieces = [array] if array.flags.c_contiguous else _pieces(array)
        for piece in pieces:
            hasher.update(as_bytes(piece).data)
    return hasher.hexdigest(KEY_BYTES)


def digest_of_bytes(description: object, size: int, parts: Iterable[NDArray[np.uint8]]) -> str:
    """Return the `digest` that these parts would have as one flat array of `size` bytes."""
    hasher = blake3(canonical([description, [[size, 1]]]))
    for part in parts:
        hasher.update(part.data)
    return hasher.hexdigest(KEY_BYTES)


def row_keys(rows: Array, description: object) -> Keys:
    """Return a key for each row of an array, from its bytes and a description that all share."""
    start, content = canonical(description), as_bytes(rows).reshape(len(rows), -1 * bool(rows.size))

    def described(piece: Array) -> Any:
        whole = np.hstack([np.tile(np.frombuffer(start, np.uint8), (len(piece), 1)), piece])
        return whole.view(f"V{whole.shape[1]}").ravel().tolist()

    return content_keys(chain.from_iterable(map(described, _pieces(content))))


def _pieces(array: Array) -> Iterator[Array]:
    rows = max(_PIECE_BYTES // max(array[:1].nbytes, 1), 1)
    return (array[start : start + rows] for start in range(0, len(array), rows))


def text_keys(texts: Iterable[str]) -> Keys:
    return content_keys(map(str.encode, texts))


def content_keys(contents: Iterable[bytes]) -> Keys:
    """Return the `content_key` of each."""
    hasher, keys = blake3(), bytearray()
    reset, update, finish = hasher.reset, hasher.update, hasher.digest  # thrice as fast as new ones
    for content in contents:
        reset()
        update(content)
        keys += finish(KEY_BYTES)
    return np.frombuffer(keys, KEY)


def mix(keys: Keys, what: str, values: Array) -> Keys:
    """Return new keys that also depend on one more value for each row, such as its label."""
    if not len(keys):
        return keys
    columns = [as_bytes(part).reshape(len(keys), -1) for part in (keys, values)]
    return row_keys(np.hstack(columns), [what, values.dtype.name])


def prefixes(keys: Keys) -> NDArray[np.uint64]:
    """Return the first 64 bits of each key."""
    return np.ascontiguousarray(keys).view("<u8")[::2]


def scramble(numbers: NDArray[np.uint64], *seeds: object) -> NDArray[np.uint64]:
    """Return seeded random bits for each number, by SplitMix64. NumPy's streams may change."""
    salt = int.from_bytes(content_key(canonical(seeds))[:8], "little")
    bits = numbers * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))


def offsets_of(counts: Array | Sequence[int]) -> Positions:
    """Return where runs of these lengths start when laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def runs_at(offsets: Positions, chosen: Positions) -> Positions:
    """Return the positions of all items in the chosen runs, given every run's offset."""
    counts = offsets[chosen + 1] - offsets[chosen]
    shifts = offsets[chosen] - offsets_of(counts)[:-1]
    return np.asarray(np.repeat(shifts, counts) + np.arange(counts.sum()))


def groups_of(numbers: Array) -> list[Positions]:
    """Return the positions of each distinct number, from the least number up."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []


def combined(parts: Sequence[Keys], names: Sequence[str] = ()) -> Keys:
    """Return one key for each row, which hashes its keys in all `parts`, in their order."""
    columns = [*map(as_lines, parts)]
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
