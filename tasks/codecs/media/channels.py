"""Mix a sound's channels into one, without letting them cancel."""

from collections.abc import Iterator

import numpy as np

from tensorprep.storage.keys import Array

_LEAST_FRAMES = 1024  # in a block that can be judged
_FRAMES_COMPARED = 8192
_OPPOSED = -0.9  # a correlation
_MOSTLY_LOST = 0.15  # the share of the channels' power that is left in their mean
_AUDIBLE = 1e-3


def mono(blocks: Iterator[Array]) -> Iterator[Array]:
    """Yield the mean of each block's channels, after inverting any that is wired the wrong way."""
    inverted: set[int] = set()
    for block in blocks:
        if (found := inverted_channels(block)) is not None:
            inverted = found
        total = np.full(len(block), -0.0, np.float32)  # 0.0 would change a sample of -0.0
        for at, channel in enumerate(block.T):  # `mean` is slow over a short last axis
            (np.subtract if at in inverted else np.add)(total, channel, out=total)
        total *= 1 / block.shape[1] / _full_scale(block)
        yield total


def inverted_channels(block: Array) -> set[int] | None:
    """Return the channels that would cancel the loudest, or None if the block cannot tell."""
    if block.shape[1] == 1:
        return set()
    sample = block[:: len(block) // _FRAMES_COMPARED | 1].astype(np.float64) / _full_scale(block)
    products = np.einsum("ti,tj->ij", sample, sample) / max(len(sample), 1)
    powers = products.diagonal()
    if len(block) < _LEAST_FRAMES or not powers.max() > _AUDIBLE**2:
        return None
    if products.mean() > _MOSTLY_LOST * powers.mean():
        return set()
    loudest = np.argmax(powers > powers.max() / 2)
    is_opposed = products[loudest] < _OPPOSED * np.sqrt(powers * powers[loudest])
    return set(np.flatnonzero(is_opposed).tolist())


def _full_scale(block: Array) -> int:
    return 2**15 if block.dtype == np.int16 else 1
