"""Tell what a box's four numbers mean, from its outline, its area, its photo and all the others."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tensorprep.errors import Reject
from tensorprep.tasks.codecs.objects.annotation import Annotation, Object, bounds
from tensorprep.tasks.core.remarks import Doubt, UnclearError

ORDERS = {
    "xywh": "a corner and a size",
    "xyxy": "two corners",
    "cxcywh": "a centre and a size",
}
UNIT = [1, 1]  # the size of a photo, in shares of its sides
MOST_OUTSIDE = 0.5  # of a side; tools overshoot a little, and pixels by far more
_MOST = 0.8  # the share of the boxes that outlines or areas must bear out
_TOUCHING, _SAME_BOX, _VERY_SAME_BOX = 0.25, 0.7, 0.95  # overlaps
_SAME_AREA, _OVERSHOOT = 0.02, 0.02  # shares
_MANY_BACKWARDS = 0.3  # of the boxes; hands draw fewer so
_FEWEST_MISFITS, _MISFIT_SHARE, _PROOF = 3, 0.03, 8


class Written(NamedTuple):
    """An object as its file has it."""

    name: str
    numbers: list[float] | None  # of its box; without them, its outline gives the box
    outline: list[list[float]] | dict[str, object] | None = None
    is_crowd: bool = False
    area: float = np.nan
    degrees: float = 0  # by which its box is turned about the centre
    is_difficult: bool = False


class Reading(NamedTuple):
    """How the boxes of a file, or of a whole set, are written."""

    order: str
    is_flipped: bool = False  # y counts from the bottom
    in_shares: bool = False  # of the photo's sides, as most boxes are; so 1 is a whole side
    has_outlines: bool = True  # false if all objects have the same stand-in for one

    def note(self, usual: str, place: str) -> list[str]:
        """Return a note on how this reading departs from the format's usual one, if it does."""
        ways = [f"as {ORDERS[self.order]}"] * (self.order != usual)
        ways += ["with y from the bottom, as their outlines show"] * self.is_flipped
        ways += ["in shares of the photo's sides"] * self.in_shares
        return [f"The boxes of {place} are read {', and '.join(ways)}."] * bool(ways)

    def annotation(
        self, objects: list[Written], size: list[int] | None, image: str = ""
    ) -> Annotation:
        """Return one image's objects as corners. Raise `Reject` if one contradicts itself."""
        numbers = [number for each in objects for number in each.numbers or ()]
        in_shares = size is not UNIT and _are_shares(numbers, by_default=self.in_shares)
        sides = size or UNIT
        found = [self._object(each, sides, sides if in_shares else UNIT) for each in objects]
        frame = "unit" if size is UNIT or (in_shares and not size) else size
        return Annotation.of(found, frame, image, [each.is_difficult for each in objects])

    def _object(self, written: Written, size: list[int], unit: list[int]) -> Object:
        outline = written.outline
        around = _bounds(outline, size) if self.has_outlines and written.numbers else None
        if isinstance(outline, list) and size is not UNIT and _is_in_shares(outline):
            outline = [[x * size[at % 2] for at, x in enumerate(polygon)] for polygon in outline]
        if written.numbers is None:
            assert isinstance(outline, list)
            return Object(written.name, bounds(outline), outline, written.is_crowd)
        numbers = [number * unit[at % 2] for at, number in enumerate(written.numbers)]
        left, top, right, bottom = _corners(self.order, *numbers)
        if self.is_flipped:
            top, bottom = size[1] - bottom, size[1] - top
        box = [*sorted([left, right]), *sorted([top, bottom])]
        box[1:3] = box[2], box[1]
        if written.degrees % 180 and not (around and _overlap(box, around) > _SAME_BOX):
            box = _hull(box, written.degrees)
        elif box[0] < box[2] and box[1] < box[3]:
            others = [_corners(order, *numbers) for order in ORDERS if order != self.order]
            _require_agreement(written, box, around, others)
        return Object(written.name, box, outline, written.is_crowd)


def _require_agreement(
    written: Written, box: list[float], around: list[float] | None, others: list[list[float]]
) -> None:
    """Reject a box that misses its outline, or whose outline or area fits one of its `others`."""
    others = [other for other in others if other[0] < other[2] and other[1] < other[3]]
    if around and _overlap(box, around) < _SAME_BOX:
        is_apart = _overlap(box, around, of_smaller=True) < _TOUCHING
        if is_apart or any(_overlap(other, around) > _VERY_SAME_BOX for other in others):
            raise Reject(f"the box of a {written.name} misses its own outline")
    elif not written.outline and written.area > 0:
        fits = [math.isclose(_area(each), written.area, rel_tol=1e-6) for each in [box, *others]]
        if any(fits) and not math.isclose(_area(box), written.area, rel_tol=_SAME_AREA):
            raise Reject(f"the area of a {written.name} fits its box only as two corners")


def evidence_of(images: Sequence[tuple[list[Written], list[int] | None]]) -> dict[str, int]:
    """Count the boxes that each order would fit, given each image's objects and its size."""
    unknown = [np.nan] * 4
    rows = [
        [*box.numbers, *(size or unknown[:2]), box.area, *(_bounds(box.outline, size) or unknown)]
        for objects, size in images
        for box in objects
        if box.numbers and not box.degrees
    ]
    if not rows:
        return {}
    numbers, size, area, around = np.split(np.array(rows, float).T, [4, 6, 7])
    in_shares = (np.abs(numbers - 0.5) <= 0.5 + MOST_OUTSIDE).all(0) & (numbers % 1 > 0).any(0)
    unit = np.where(in_shares, np.nan_to_num(size, nan=1), 1)
    size, numbers = np.where(in_shares, unit, size), numbers * np.tile(unit, (2, 1))
    found = {"boxes": np.ones(len(rows)), "shares": in_shares}
    if len(rows) > 2 and (around == around[:, :1]).all() and (numbers != numbers[:, :1]).any():
        found["stand-ins"], around = found["boxes"], around * np.nan
    found |= {"outlines": np.isfinite(around[0]), "areas": area[0] > 0}
    for order in ORDERS:
        box = np.array(_corners(order, *numbers))
        sides, slack = box[2:] - box[:2], _OVERSHOOT * size + (size > 1)
        is_over = ((box < -np.tile(slack, (2, 1))) | (box > np.tile(size + slack, (2, 1)))).any(0)
        found |= {f"{order} over": is_over, f"{order} misfits": is_over | (sides < 0).any(0)}
        found[f"{order} holds"] = _overlap(box, around, of_smaller=True) > _VERY_SAME_BOX
        areas = np.abs(sides.prod(0)) / [np.ones(len(rows)), unit.prod(0)]
        found[f"{order} areas"] = np.isclose(areas, area, rtol=_SAME_AREA, atol=0).any(0)
        flipped = [box[0], size[1] - box[3], box[2], size[1] - box[1]]
        found[f"{order} outlines"] = _overlap(box, around) > _SAME_BOX
        found[f"{order} flipped"] = _overlap(flipped, around) > _SAME_BOX
    return {name: count for name, marks in found.items() if (count := int(marks.sum()))}


def reading_of(evidence: Counter[str], usual: str, given: str | None, place: str) -> Reading:
    """Return the format's `usual` reading, unless the evidence or the `given` order differs."""
    order, is_flipped = _by_outlines(evidence, usual, given) or (
        given or _by_areas_and_photos(evidence, usual, place),
        False,
    )
    in_shares = 2 * evidence["shares"] > evidence["boxes"]
    return Reading(order, is_flipped, in_shares, has_outlines=not evidence["stand-ins"])


def _by_outlines(evidence: Counter[str], usual: str, given: str | None) -> tuple[str, bool] | None:
    """Return the order that the outlines bear out, and whether y then counts from the bottom."""
    orders = [given] if given else [usual, *ORDERS]
    # An outline may cover just the part of its box that can be seen.
    for way, order in [*product(("outlines", "flipped"), orders), ("holds", orders[0])]:
        if evidence[f"{order} {way}"] >= _MOST * evidence["outlines"] > 0:
            return order, way == "flipped"
    return None


def _by_areas_and_photos(evidence: Counter[str], usual: str, place: str) -> str:
    count, over = evidence["boxes"], evidence[f"{usual} over"]
    misfits = {order: evidence[f"{order} misfits"] for order in ORDERS}
    by_area = [o for o in ORDERS if evidence[f"{o} areas"] >= _MOST * evidence["areas"] > 0]
    if by_area and usual not in by_area and misfits[by_area[0]] <= misfits[usual]:
        return by_area[0]
    are_over = over >= max(min(_FEWEST_MISFITS, count), 2, _MISFIT_SHARE * count)
    are_backwards = misfits[usual] - over >= max(2, _MANY_BACKWARDS * count)
    rivals = [order for order in ORDERS if 10 * misfits[order] <= misfits[usual]]
    if not (rivals and (are_over or are_backwards)):
        return usual
    if len(rivals) == 1 and over >= max(_PROOF, count / 2) and not by_area:
        return rivals[0]
    what = f"{misfits[usual]:,} of the {count:,} boxes in {place}"
    raise UnclearError(_order_doubt(what, usual, rivals))


def _order_doubt(boxes: str, usual: str, rivals: list[str]) -> Doubt:
    """Return the doubt about some boxes that do not fit their photos."""
    readings = {f"Their numbers are {ORDERS[order]}.": {"boxes": order} for order in rivals}
    return (
        f"Read as {ORDERS[usual]}, {boxes} run backwards, or beyond their photos' pixels.",
        readings
        | {"They do: put their corners in order, and cut them at the edge.": {"boxes": usual}},
    )


def _corners(order: str, x: Any, y: Any, third: Any, fourth: Any) -> list[Any]:
    if order == "cxcywh":
        return [x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2]
    return [x, y, third, fourth] if order == "xyxy" else [x, y, x + third, y + fourth]


def _are_shares(numbers: list[float], *, by_default: bool = False) -> bool:
    """Return whether the numbers are shares of the sides: no one draws within the first pixel."""
    fit = bool(numbers) and all(-MOST_OUTSIDE <= number <= 1 + MOST_OUTSIDE for number in numbers)
    return fit and (by_default or any(number % 1 for number in numbers))


def _is_in_shares(polygons: list[list[float]]) -> bool:
    return all(map(_are_shares, polygons))


def _bounds(outline: object, size: list[int] | None) -> list[float] | None:
    """Return the box around polygons in pixels, or None if a converter has just filled them in."""
    if not isinstance(outline, list) or max(map(len, outline)) < 6 or min(map(len, outline)) < 2:
        return None
    box = bounds(outline)
    if size and _is_in_shares(outline):
        box = [place * size[at % 2] for at, place in enumerate(box)]
    is_dummy = box[0] == box[2] or box[1] == box[3] or box == [0, 0, 1, 1]
    return None if is_dummy else box


def _overlap(one: Any, other: Any, *, of_smaller: bool = False) -> Any:
    """Return the area that two boxes share, as a share of the larger. Corners may be arrays."""
    across, down = (
        np.maximum(np.minimum(one[at + 2], other[at + 2]) - np.maximum(one[at], other[at]), 0)
        for at in (0, 1)
    )
    whole = (np.minimum if of_smaller else np.maximum)(_area(one), _area(other))
    return across * down / np.maximum(whole, 1e-12)


def _area(box: Any) -> Any:
    return (box[2] - box[0]) * (box[3] - box[1])


def _hull(box: list[float], degrees: float) -> list[float]:
    """Return the upright box around one that is turned about its centre."""
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = box[2] - box[0], box[3] - box[1]
    sides = width * cosine + height * sine, width * sine + height * cosine
    return _corners("cxcywh", box[0] + width / 2, box[1] + height / 2, *sides)
