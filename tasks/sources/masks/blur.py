"""Undo the blur that lossy formats and smooth resizing give to masks.

The classes are the colours that fill areas. All other colours are put down to the blur.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.sources.masks.traits import WHITE, Traits, channels, is_flat

_NOISE = 24  # how far a channel strays from its class's, inside an area
_RARE = 0.02
_PURE = 4  # JPEG turns 255 into 254
_MOST_CLASSES = 32
_FEWEST_BLENDS = 3  # one or two thin colours may be a class for borders
_REACH = 7  # pixels; an edge lies within such a square of both its classes


def blurred(masks: Sequence[Traits]) -> list[int]:
    """The places of the masks that show blur."""
    filling = {0, WHITE}.union(colour for mask in masks for colour, _ in mask.areas)
    blends = [{*mask.blends} - filling for mask in masks]
    count = len(set().union(*blends))
    are_smoothed = count >= _FEWEST_BLENDS and count > len(filling) - 2
    return [
        at
        for at, mask in enumerate(masks)
        if (mask.is_lossy and len(mask.colours) > 2) or (are_smoothed and blends[at])
    ]


def drawn_colours(
    masks: Sequence[Traits], listed: dict[str, int] | None, rare: float = _RARE
) -> list[int] | None:
    """The colours of the classes, or None if they are too near each other to undo a blur.

    A colour is noise if it is near another, and fills less than a `rare` share of that one's area.
    """
    drawn = [int(colour[1:], 16) for colour in listed] if listed else _filling(masks, rare)
    distances = _distances(drawn, drawn)[np.triu_indices(len(drawn), 1)]
    is_clear = 1 < len(drawn) <= _MOST_CLASSES and (distances >= 2 * _NOISE).all()
    return sorted(drawn) if is_clear else None


def sharpened(colours: Array, drawn: list[int]) -> Array:
    """Each pixel gets the nearest colour that was drawn. An edge gets one of those beside it."""
    from scipy.ndimage import maximum_filter

    found, places = np.unique(colours, return_inverse=True)
    distances = _distances(found, drawn)
    nearest = distances.argmin(1).astype(np.uint8)[places]
    if (is_flat(colours) & (distances.min(1) > 2 * _NOISE)[places]).any():
        raise Reject("the file is blurred, and has an area whose colour is near no class's")
    # Between black and white lies grey, which may be a third class.
    if len(present := np.unique(nearest)) > 2:
        inner = np.where(is_flat(nearest), nearest, len(drawn))
        beside = np.stack([maximum_filter(inner == at, _REACH) for at in present], axis=-1)
        is_edge = beside.sum(-1) > 1
        choices = np.where(beside[is_edge], distances[places[is_edge]][:, present], np.inf)
        nearest[is_edge] = present[choices.argmin(1)]
    return np.asarray(np.take(drawn, nearest))


def _filling(masks: Sequence[Traits], rare: float) -> list[int]:
    areas = Counter[int]()
    for mask in masks:
        areas.update(dict(mask.areas))
    classes: dict[int, int] = {}
    for colour, area in areas.most_common(_MOST_CLASSES**2):
        near = (own for own in classes if _distances([colour], [own]) <= _NOISE)
        if not any(area < rare * classes[own] for own in near):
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
    """The greatest difference of a channel, for each pair."""
    return np.asarray(np.abs(channels(colours)[:, None] - channels(others)).max(-1))
