"""Turn COCO's polygons and runs into masks, pixel for pixel as COCO's own tools do."""

from typing import Any

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array, offsets_of

_FINE = 5  # edges are traced on a grid that is so much finer than the pixels
_MAX_TRACED = 2**24


def mask_of(outline: Any, width: int, height: int) -> Array:
    """Return the mask that some polygons or runs fill."""
    if isinstance(outline, dict):
        return _filled(_run_ends(outline, width, height), width, height)
    mask = np.zeros((height, width), np.uint8)
    for polygon in (places for places in outline if len(places) > 5):
        mask |= _filled(_crossings(polygon, width, height), width, height)
    return mask


def _filled(switches: Array, width: int, height: int) -> Array:
    """Return the mask that switches on and off at those places, counted column after column."""
    lengths = np.diff(np.sort(switches), prepend=0, append=width * height)
    values = (np.arange(len(lengths)) % 2).astype(np.uint8)
    return np.repeat(values, lengths).reshape(width, height).T


def _run_ends(outline: dict[str, Any], width: int, height: int) -> Array:
    counts = outline["counts"]
    try:
        runs = np.array(_unpacked(counts) if isinstance(counts, str) else counts, np.int64)
    except (ValueError, TypeError, OverflowError):
        runs = np.array([-1])
    is_whole = runs.ndim == 1 and ((runs >= 0) & (runs <= width * height)).all()
    if outline["size"] != [height, width] or not is_whole or runs.sum() != width * height:
        raise Reject(f"a mask's runs do not fill {width} x {height} pixels")
    return np.cumsum(runs)


def _unpacked(text: str) -> list[int]:
    """Return runs from their text: five bits in each character, and a sixth if more follow."""
    runs, number, bits = list[int](), 0, 0
    for code in (ord(character) - 48 for character in text):
        number, bits = number | (code & 31) << bits, bits + 5
        if bits > 64:
            raise ValueError
        if not code & 32:
            number -= (1 << bits) * bool(code & 16)
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = bits = 0
    return runs


def _crossings(polygon: list[float], width: int, height: int) -> Array:
    """Return the places where a polygon's edges cross the middles of the columns."""
    x, y = _traced(polygon)
    moves = np.flatnonzero(np.diff(x))
    before = np.where(x[moves + 1] < x[moves], x[moves + 1], x[moves + 1] - 1)
    column, offset = np.divmod(before, _FINE)
    row = np.ceil((np.minimum(y[moves], y[moves + 1]) + 0.5) / _FINE - 0.5).clip(0, height)
    counts = (offset == _FINE // 2) & (column >= 0) & (column < width)
    return np.asarray((column * height + row.astype(np.int64))[counts])


def _traced(polygon: list[float]) -> tuple[Array, Array]:
    """Return every point of the fine grid along a polygon's edges."""
    if len(polygon) % 2 or not (np.abs(polygon) < _MAX_TRACED).all():
        raise Reject("a polygon is not pairs of places in the image")
    starts = (_FINE * np.reshape(polygon, (-1, 2)) + 0.5).astype(np.int64)
    ends = np.roll(starts, -1, axis=0)
    steps, along = np.abs(ends - starts).max(1), np.abs(ends - starts).argmax(1)
    if steps.sum() > _MAX_TRACED:
        raise Reject("a polygon runs far outside the image")
    # An edge is rounded from its lower end, whichever way the polygon goes round.
    edges = np.arange(len(starts))
    is_reversed = starts[edges, along] > ends[edges, along]
    low = np.where(is_reversed[:, None], ends, starts)
    slopes = (starts + ends - 2 * low) / np.maximum(steps, 1)[:, None]
    edge = np.repeat(edges, steps + 1)
    walked = np.arange(len(edge)) - offsets_of(steps + 1)[edge]
    walked = np.where(is_reversed[edge], steps[edge] - walked, walked)
    points = low[edge] + slopes[edge] * walked[:, None]
    x, y = np.where(along[edge, None] == [0, 1], points, points + 0.5).astype(np.int64).T
    return x, y
