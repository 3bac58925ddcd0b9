"""Undo the blur that lossy formats and smooth resizing give to masks.

The classes are the colours that fill areas. All other colours are put down to the blur.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.masks.traits import WHITE, Traits, channels, is_flat

_NOISE = 24  # how far a channel strays from its class's, inside an area
_RARE = 0.02  # of its class's area, which is the most that noise fills
_PURE = 4  # JPEG turns 255 into 254
_MOST_CLASSES = 32
_FEWEST_BLENDS, _SURE_BLENDS = 3, 8  # a few thin colours may be classes for borders
_FEWEST_ODD = 8  # pixels
_REACH = 7  # pixels; an edge lies within such a square of both its classes


def blurred(masks: Sequence[Traits], listed: Sequence[int] = ()) -> list[int]:
    """Return the positions of the masks that show blur. `listed` colours are surely classes."""
    blends = _blends(masks, listed)
    return [
        at
        for at, mask in enumerate(masks)
        if (mask.is_lossy and len(mask.colours) > 2) or blends[at]
    ]


def drawn_colours(
    masks: Sequence[Traits], listed: Sequence[int] = (), *, is_a_guess: bool = False
) -> list[int] | None:
    """Return the colours of the classes, or None if the blur cannot be told from them for sure."""
    drawn = [*listed]
    if not listed:
        if 0 < len(set().union(*_blends(masks, ()))) < _SURE_BLENDS and not is_a_guess:
            return None
        rows = {*blurred(masks)}
        sharp = (m for at, m in enumerate(masks) if not (at in rows or m.is_lossy))
        drawn = _filling(masks, 1 if is_a_guess else _RARE)  # two may have come to one colour
        drawn += {colour for mask in sharp for colour in mask.colours} - {*drawn}
    if not 1 < len(drawn) <= _MOST_CLASSES:
        return None
    distances = _distances(drawn, drawn)[np.triu_indices(len(drawn), 1)]
    return sorted(drawn) if (distances >= 2 * _NOISE).all() else None


def sharpened(colours: Array, drawn: list[int], *, are_listed: bool) -> Array:
    """Give each pixel the nearest colour that was drawn, and an edge one of those beside it."""
    from scipy.ndimage import maximum_filter

    found, places = np.unique(colours, return_inverse=True)
    distances = _distances(found, drawn)
    nearest, off = distances.argmin(1).astype(np.uint8)[places], distances.min(1)[places]
    present = np.unique(nearest)

    def beside(is_sure: Array) -> Array:
        return np.stack([maximum_filter(is_sure & (nearest == at), _REACH) for at in present], -1)

    # A blend lies between two classes. Any other odd colour may be a class that fills no area.
    is_odd = is_flat(colours) if are_listed else beside(off <= 2 * _NOISE).sum(-1) < 2
    if (is_odd & (off > 3 * _NOISE)).sum() >= _FEWEST_ODD:
        raise Reject(
            "the file is blurred, and has a colour that is near no class's; list all classes in "
            "the field's `colours:`"
        )
    if len(present) > 2:  # between black and white lies grey, which may be a third class
        is_edge = (near := beside(is_flat(nearest))).sum(-1) > 1
        choices = np.where(near[is_edge], distances[places[is_edge]][:, present], np.inf)
        nearest[is_edge] = present[choices.argmin(1)]
    return np.asarray(np.take(drawn, nearest))


def _blends(masks: Sequence[Traits], listed: Sequence[int]) -> list[set[int]]:
    """Return for each lossless mask the colours that smoothing has given it."""
    filling = {0, WHITE, *listed}.union(colour for mask in masks for colour, _ in mask.areas)
    blends = [set() if mask.is_lossy else {*mask.blends} - filling for mask in masks]
    count = len(set().union(*blends))
    return blends if count >= max(_FEWEST_BLENDS, len(filling) - 1) else [set() for _ in masks]


def _filling(masks: Sequence[Traits], rare: float) -> list[int]:
    """Return the colours that fill areas, less those with a `rare` share of a similar one's."""
    areas = Counter[int]()
    for mask in masks:
        areas.update(dict(mask.areas))
    classes: dict[int, int] = {}
    for colour, area in areas.most_common(_MOST_CLASSES**2):
        near = (other for other in classes if _distances([colour], [other]) <= _NOISE)
        if not any(area < rare * classes[other] for other in near):
            classes[colour] = area
        if len(classes) > _MOST_CLASSES:
            break
    parts = channels([*classes])
    if any(mask.is_lossy for mask in masks):
        parts = np.where(parts < _PURE, 0, np.where(parts > 255 - _PURE, 255, parts))
    drawn = (parts @ [2**16, 2**8, 1]).tolist()
    # Thin lines, such as vessels, fill no area.
    thin = {0, WHITE}.intersection(colour for mask in masks for colour in mask.colours)
    return [*drawn, *(end for end in thin if (_distances([end], drawn) > 2 * _NOISE).all())]


def _distances(colours: Sequence[int] | Array, others: Sequence[int]) -> Array:
    """Return for each pair of colours the greatest difference of a channel."""
    return np.asarray(np.abs(channels(colours)[:, None] - channels(others)).max(-1))
