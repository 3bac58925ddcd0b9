"""Key the rows of large arrays. A block that an earlier scan has seen is not keyed again."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tensorprep.storage.backend import scratch
from tensorprep.storage.format.cuts import cut
from tensorprep.storage.index.database import Index
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import KEY, Array, Keys, Positions, as_bytes, digest
from tensorprep.tasks.core.samples import sample_keys
from tensorprep.tasks.sources.base.blocks import BlockMemo, Made

_NARROW_BYTES = 1024  # a wider row takes as long to hash within a block as alone
_BLOCKS_IN_A_PAGE = 32
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class RowKeys:
    keys: Keys  # those that `sample_keys` gives
    edges: Positions  # of the blocks, if rows are narrow
    digests: list[str]

    def read(self, fetch: Callable[[Positions], Array], rows: Positions) -> Array | None:
        """Return the rows that `fetch` copies, or None if that is not what was keyed."""
        if not (self.digests and len(rows) > _block_rows() and scratch.is_run(rows)):
            samples = fetch(rows)
            return samples if are_equal(sample_keys(samples), self.keys[rows]) else None
        first, last = np.searchsorted(self.edges, rows[[0, -1]], "right") - 1
        edges = self.edges[first : last + 2]
        samples = fetch(np.arange(edges[0], edges[-1]))
        found = [*map(_digest, np.split(samples, edges[1:-1] - edges[0]))]
        is_same = found == self.digests[first : last + 1]
        return samples[rows[0] - edges[0] :][: len(rows)] if is_same else None


def keys_of_rows(chunks: Iterable[Array], index: Index | None, name: str) -> RowKeys:
    """Return the keys of the chunks' rows, which all have one dtype and shape."""
    memo, edges, digests = BlockMemo(index or Index(None), name, KEY), [0], list[str]()
    for block in _blocks(chunks):
        if key := _digest(block) if block[:1].nbytes <= _NARROW_BYTES else None:
            digests.append(key)
            edges.append(edges[-1] + len(block))
        memo.add(key, None if key in memo else Made(sample_keys(block)))
    return RowKeys(memo.finish(), np.array(edges), digests)


def _digest(block: Array) -> str:
    return digest([block.dtype.name, "rows"], block)


def _block_rows() -> int:
    return scratch.page_rows() // _BLOCKS_IN_A_PAGE + 1


def _blocks(chunks: Iterable[Array]) -> Iterator[Array]:
    """Yield the rows in blocks that end where their content says, so an insertion moves no end."""
    rest: Array | None = None
    for chunk in filter(len, chunks):
        if chunk[:1].nbytes > _NARROW_BYTES:
            yield chunk
            continue
        # A copy: a mapped file may change between a block's hash and its rows' keys.
        chunk = chunk.copy() if rest is None else np.concatenate([rest, chunk])
        *whole, last = cut(_marks(chunk), _block_rows())
        yield from (chunk[rows] for rows in whole)
        rest = chunk[last]
    if rest is not None:
        yield rest


def _marks(rows: Array) -> Array:
    """Return random bits from all of each row's bytes. Nothing but speed depends on them."""
    content = as_bytes(rows).reshape(len(rows), -1)
    words = content.view(f"u{np.gcd(content.shape[1], 8)}")
    factors = (np.arange(words.shape[1], dtype=np.uint64) * np.uint64(2) + np.uint64(1)) * _ODD
    marks = words @ factors
    return np.asarray((marks ^ (marks >> np.uint64(29))) * _ODD)
