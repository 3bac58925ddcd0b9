"""One image's objects, whatever format they came in."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from tensorprep.errors import Reject
from tensorprep.tasks.core.files.text import clean_text

Key = TypeVar("Key")


class Object(NamedTuple):
    name: str
    box: list[float]  # left, top, right and bottom
    outline: Any = None  # polygons as [x, y, x, y, ...], or COCO's runs
    is_crowd: bool = False


class Annotation(NamedTuple):
    """A sample is JSON with the `objects`, and with the `size` that their places are meant for.

    That is a width and a height, "unit" for shares of the upright image, or null if it is not said.
    If any object is marked as difficult, `difficult` has a flag for each.
    """

    image: str = ""  # as the annotations name it, if they do
    sample: str = '{"size":null,"objects":[]}'
    counts: dict[str, int] = {}  # by class  # noqa: RUF012
    flat: int = 0  # boxes of no area, which the sample lacks
    problem: str | None = None
    extent: tuple[float, ...] = (math.nan,) * 6  # as in a scan's `extents`

    @classmethod
    def of(
        cls, objects: list[Object], size: Any, image: str = "", difficult: Sequence[bool] = ()
    ) -> "Annotation":
        if not all(math.isfinite(place) for own in objects for place in own.box):
            raise Reject("a box is not four finite numbers")
        has_area = [own.box[0] < own.box[2] and own.box[1] < own.box[3] for own in objects]
        if not (kept := [*compress(objects, has_area)]):
            if objects:
                raise Reject("no box has an area, though the image is said to show something")
            return cls(image)
        content: dict[str, Any] = {"size": size, "objects": kept}
        if any(difficult):
            content["difficult"] = [*compress(difficult, has_area)]
        around = bounds([own.box for own in kept])
        if min(around[2:]) <= 0 or (size == "unit" and max(around[:2]) >= 1):
            raise Reject("its boxes all lie outside it")
        counts, flat = dict(Counter(own.name for own in kept)), len(objects) - len(kept)
        found = cls(image, json.dumps(content, separators=(",", ":")), counts, flat)
        return found if size == "unit" else found._replace(extent=(*(size or (0, 0)), *around))


@dataclass
class Parsed:
    """A file of annotations. One of another kind has none."""

    annotations: list[Annotation] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # if it lists them
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: dict[str, int] = field(default_factory=dict)  # of how the whole set is written


def distinct(names: dict[Key, str]) -> dict[Key, str]:
    """Classes that share a name stay apart: each later one gets its number after it."""
    taken, found = set[str](), {}
    for number, name in names.items():
        found[number] = f"{name} ({number})" if name in taken else name
        taken.add(name)
    return found


def class_name(given: Any) -> str:
    if given is None or not (name := " ".join(clean_text(str(given)).split())):
        raise Reject("a class has no name")
    return name


def bounds(polygons: list[list[float]]) -> list[float]:
    xs, ys = ([place for own in polygons for place in own[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs), max(ys)]
