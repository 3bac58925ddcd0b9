"""One image's objects, whatever format they came in."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorprep.errors import Reject
from tensorprep.tasks.sources.base.encodings import clean_text


class Object(NamedTuple):
    name: str
    box: list[float]  # left, top, right and bottom
    outline: Any = None  # polygons as [x, y, x, y, ...], or COCO's runs
    is_crowd: bool = False


class Annotation(NamedTuple):
    """A sample is JSON with the `objects`, and with the `size` that their places are meant for.

    That is a width and a height, "unit" for shares of the upright image, or null if it is not said.
    """

    image: str = ""  # as the annotations name it, if they do
    sample: str = '{"size":null,"objects":[]}'
    counts: dict[str, int] = {}  # by class  # noqa: RUF012
    flat: int = 0  # boxes of no area, which the sample lacks
    problem: str | None = None

    @classmethod
    def of(cls, objects: list[Object], size: Any, image: str = "") -> "Annotation":
        if not all(math.isfinite(place) for own in objects for place in own.box):
            raise Reject("a box is not four finite numbers")
        kept = [own for own in objects if own.box[0] < own.box[2] and own.box[1] < own.box[3]]
        content = {"size": size if kept else None, "objects": kept}
        sample = json.dumps(content, separators=(",", ":"))
        return cls(image, sample, dict(Counter(own.name for own in kept)), len(objects) - len(kept))


@dataclass
class Parsed:
    """A file of annotations. One of another kind has none."""

    annotations: list[Annotation] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # if it lists them
    warnings: list[str] = field(default_factory=list)


def class_name(given: Any) -> str:
    if given is None or not (name := " ".join(clean_text(str(given)).split())):
        raise Reject("a class has no name")
    return name


def bounds(polygons: list[list[float]]) -> list[float]:
    xs, ys = ([place for own in polygons for place in own[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs), max(ys)]
