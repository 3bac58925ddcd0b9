"""Resize a picture in NumPy, to the very bytes that torch's antialiased `interpolate` gives.

It is slower than torch, but for a few pictures faster than importing it. Pillow rounds otherwise,
so its pixels would not be those of the stored rows.
"""

import math

import numpy as np

from tensorprep.storage.keys import Array

_MOST_BITS = 22  # of the weights' fractions, as long as each weight fits into 16


def resampled(pixels: Array, size: tuple[int, int], kept: tuple[slice, slice], mode: str) -> Array:
    """Scale uint8 [H, W, C] to `size`, and return the rows and columns that are `kept`."""
    across = _along_first_axis(pixels.swapaxes(0, 1), size[1], kept[1], mode)
    return _along_first_axis(across.swapaxes(0, 1), size[0], kept[0], mode)


def _along_first_axis(pixels: Array, scaled: int, kept: slice, mode: str) -> Array:
    if len(pixels) == scaled:
        return pixels[kept]
    lines, weights = _taps(len(pixels), scaled, mode)
    bits = next(
        (n for n in range(_MOST_BITS) if weights.max() * 2 ** (n + 1) + 0.5 >= 2**15), _MOST_BITS
    )
    whole = (weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)[kept]
    flat = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    sums = np.full((len(whole), flat.shape[1]), 2 ** (bits - 1), np.int32)
    for line, weight in zip(lines[kept].T, whole.T, strict=True):
        sums += flat[line] * weight[:, None]
    return np.asarray((sums >> bits).clip(0, 255), np.uint8).reshape(-1, *pixels.shape[1:])


def _taps(side: int, scaled: int, mode: str) -> tuple[Array, Array]:
    """Return, for each new line, the old lines that it mixes and their weights."""
    scale = side / scaled
    reach = max(scale, 1) * (1 if mode == "bilinear" else 2)
    centres = scale * (np.arange(scaled)[:, None] + 0.5)
    first, end = ((centres + shift + 0.5).astype(int).clip(0, side) for shift in (-reach, reach))
    lines = first + np.arange(min(2 * math.ceil(reach) + 1, (end - first).max()))
    x = np.abs((lines - centres + 0.5) * (1 / max(scale, 1)))
    if mode == "bilinear":
        weights = np.maximum(1 - x, 0)
    else:  # Keys' kernel, with a = -0.5
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    weights[(lines >= end) | (x >= 2)] = 0
    return lines.clip(max=side - 1), weights / weights.cumsum(1)[:, -1:]
