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
from tensorprep.tasks.core.remarks import Remarks

Key = TypeVar("Key")

# What reading JSON or XML raises where a value is missing, or of another type.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)


class Object(NamedTuple):
    """One object in an image."""

    name: str
    box: list[float]  # left, top, right and bottom
    outline: Any = None  # polygons as [x, y, x, y, ...], or COCO's runs
    is_crowd: bool = False


class Annotation(NamedTuple):
    """One image's objects as a sample, and what a scan has to know of them.

    The sample is JSON with the `objects`, and with the `size` that their places are meant for: a
    width and a height, "unit" for shares of the upright image, or null if it is not stated.
    If any object is marked as difficult, `difficult` has a flag for each.
    """

    image: str = ""  # as the annotations name it, if they do
    sample: str = '{"size":null,"objects":[]}'
    counts: dict[str, int] = {}  # by class  # noqa: RUF012
    flat: int = 0  # boxes of no area, which the sample lacks
    problem: str | None = None
    extent: tuple[float, ...] = (math.nan,) * 6  # as in a scan's `extents`
    skipped: dict[str, int] = {}  # shapes that are no objects, by their kind  # noqa: RUF012
    subset: str = ""  # the part of the data set in which the file puts the image

    @classmethod
    def of(
        cls, objects: list[Object], size: Any, image: str = "", difficult: Sequence[bool] = ()
    ) -> "Annotation":
        """Return the annotation of the objects that have an area. Raise if none can be seen."""
        if not all(math.isfinite(place) for each in objects for place in each.box):
            raise Reject("a box is not four finite numbers")
        has_area = [box[0] < box[2] and box[1] < box[3] for _, box, *_ in objects]
        if not (kept := [*compress(objects, has_area)]):
            if objects:
                raise Reject("no box has an area, though the image is said to show something")
            return cls(image)
        content: dict[str, Any] = {"size": size, "objects": kept}
        if any(difficult):
            content["difficult"] = [*compress(difficult, has_area)]
        around = bounds([each.box for each in kept])
        if min(around[2:]) <= 0 or (size == "unit" and max(around[:2]) >= 1):
            raise Reject("its boxes all lie outside it")
        counts, flat = dict(Counter(each.name for each in kept)), len(objects) - len(kept)
        found = cls(image, json.dumps(content, separators=(",", ":")), counts, flat)
        return found if size == "unit" else found._replace(extent=(*(size or (0, 0)), *around))


@dataclass
class Parsed(Remarks):
    """The annotations in one file, and remarks on them. A file of another format has none."""

    annotations: list[Annotation] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # if it lists them
    evidence: dict[str, int] = field(default_factory=dict)  # of how the whole set is written


def distinct(names: dict[Key, str]) -> dict[Key, str]:
    """Return the classes' names, with its number after each name that an earlier class has."""
    taken, found = set[str](), {}
    for number, name in names.items():
        found[number] = f"{name} ({number})" if name in taken else name
        taken.add(name)
    return found


def class_name(given: Any) -> str:
    """Return a class's name with single spaces. Raise `Reject` if it has none."""
    if given is None or not (name := " ".join(clean_text(str(given)).split())):
        raise Reject("a class has no name")
    return name


def stated_size(width: Any, height: Any) -> list[int] | None:
    """Return the width and the height that a file gives, or None if either is missing or 0."""
    size = [int(float(side or 0)) for side in (width, height)]
    return size if all(size) else None


def bounds(polygons: list[list[float]]) -> list[float]:
    """Return the left, top, right and bottom of some polygons or boxes."""
    xs, ys = ([place for polygon in polygons for place in polygon[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs), max(ys)]
