"""Key the rows of large arrays. A block that an earlier scan has seen is not keyed again."""

from collections.abc import Iterable, Iterator

import numpy as np

from tensorprep.storage.backend import scratch
from tensorprep.storage.format.cuts import cut
from tensorprep.storage.index.arrays import recall, remember
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Array, Keys, as_bytes, as_keys, digest
from tensorprep.tasks.sources.base.scan import sample_keys

_SPACE = "blocks of rows"
_NARROW_BYTES = 1024  # a wider row takes as long to hash within a block as alone
_BLOCKS_IN_A_PAGE = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)


def keys_of_rows(chunks: Iterable[Array], index: Index | None, name: str) -> Keys:
    """Those that `sample_keys` gives. The chunks have rows of one form."""
    index, keys, starts = index or Index(None), scratch.Pile(as_keys([])), dict[str, int]()
    known, stored = recall(index, _SPACE, name)
    old = stored.arrays() if known else None
    for block in _blocks(chunks):
        if block[:1].nbytes > _NARROW_BYTES:
            keys.add(sample_keys(block))
            continue
        starts[seen := digest([block.dtype.name, "rows"], block)] = len(keys)
        keys.add(
            old["keys"][known[seen] :][: len(block)]
            if old and seen in known
            else sample_keys(block)
        )
    if starts and len(keys) > scratch.page_rows():
        remember(index, _SPACE, name, starts, {"keys": keys.array()})
    return keys.array()


def _blocks(chunks: Iterable[Array]) -> Iterator[Array]:
    """Cut by their content, so that an insertion moves no other cut."""
    rest: Array | None = None
    for chunk in filter(len, chunks):
        if chunk[:1].nbytes > _NARROW_BYTES:
            yield chunk
            continue
        # A copy: a mapped file may change between a block's hash and its rows' keys.
        chunk = chunk.copy() if rest is None else np.concatenate([rest, chunk])
        *whole, last = cut(_marks(chunk), scratch.page_rows() // _BLOCKS_IN_A_PAGE + 1)
        yield from (chunk[rows] for rows in whole)
        rest = chunk[last]
    if rest is not None:
        yield rest


def _marks(rows: Array) -> Array:
    """Random bits from all of each row's bytes. Nothing but speed depends on them."""
    content = as_bytes(rows).reshape(len(rows), -1)
    words = content.view(f"u{np.gcd(content.shape[1], 8)}")
    factors = (np.arange(words.shape[1], dtype=np.uint64) * np.uint64(2) + np.uint64(1)) * _ODD
    marks = words @ factors
    return np.asarray((marks ^ (marks >> np.uint64(29))) * _ODD)
