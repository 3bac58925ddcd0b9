"""Turn the shapes that someone has drawn in an annotation tool into an image's objects."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.objects.annotation import (
    MALFORMED,
    Annotation,
    Object,
    bounds,
    class_name,
    stated_size,
)
from tensorprep.tasks.codecs.objects.outlines import mask_of

_MOST_PIXELS = 2**30
_ELLIPSE_CORNERS = 64
_DECIMALS = 3  # so that no key depends on how a machine rounds a sine
_SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


class Shape(NamedTuple):
    """A box, with the polygon or the pixels that fill it, if it is more than a box."""

    box: list[float]
    polygon: list[float] | None = None
    pixels: Array | None = None


_FLAT = Shape([0, 0, 0, 0])
# A label, a group or None, and a shape. One that gives no object is just the name of its kind.
Drawn: TypeAlias = tuple[Any, Any, Shape | str]


def box(points: Any, degrees: float = 0) -> Shape:
    """Return the box around some points. If it is turned, return the upright box around that."""
    corners = np.reshape(around := bounds([_places(points)]), (2, 2))
    if not degrees % 180:
        return Shape(around)
    turned = _turned(_SQUARE * np.diff(corners, axis=0) / 2, degrees) + corners.mean(0)
    return Shape(bounds([_places(turned.round(_DECIMALS))]))


def polygon(points: Any) -> Shape:
    """Return the polygon through some points."""
    places = _places(points)
    return Shape(bounds([places]), places) if len(points) > 2 else _FLAT


def ellipse(centre: Any, radii: Any, degrees: float = 0) -> Shape:
    """Return a polygon that stands for an ellipse, with the exact box around that."""
    centre, axes = np.array(_places([centre])), _turned(np.diag(_places([radii])), degrees)
    angles = np.linspace(0, math.tau, _ELLIPSE_CORNERS, endpoint=False)
    rim = centre + np.stack([np.cos(angles), np.sin(angles)], 1) @ axes
    corners = centre + [[-1], [1]] * np.hypot(*axes)
    return Shape(_places(corners.round(_DECIMALS)), _places(rim.round(_DECIMALS)))


def patch(pixels: Array, left: int, top: int) -> Shape:
    """Return the marked pixels of a small mask, whose corner lies at that place in the image."""
    if not pixels.any():
        return _FLAT
    (x, right), (y, bottom) = (np.flatnonzero(pixels.any(a))[[0, -1]] + [0, 1] for a in (0, 1))
    corners = [[left + x, top + y], [left + right, top + bottom]]
    return Shape(_places(corners), pixels=pixels[y:bottom, x:right])


def require_small(width: int, height: int) -> None:
    """Reject a mask that is too large to be unpacked."""
    if width * height > _MOST_PIXELS:
        raise Reject(f"a mask has {width} x {height} pixels, which are too many")


def annotation_of(drawn: Iterable[Drawn], width: Any, height: Any, image: str = "") -> Annotation:
    """Return an image's objects, or their problem if reading the shapes raises one."""
    groups: dict[tuple[str, object], list[Shape]] = {}
    skipped = Counter[str]()
    try:
        for label, group, shape in drawn:
            if isinstance(shape, str):
                skipped[f"'{shape}' annotations"] += 1
            else:
                is_alone = group is None or shape is _FLAT
                key = class_name(label), len(groups) if is_alone else str(group)
                groups.setdefault(key, []).append(shape)
        size = stated_size(width, height)
        objects = [o for (name, _), shapes in groups.items() for o in _joined(name, shapes, size)]
        return Annotation.of(objects, size, image)._replace(skipped=dict(skipped))
    except Reject as reason:
        return Annotation(image, problem=str(reason))
    except MALFORMED:
        return Annotation(image, problem="a shape or the image's size is malformed")


def _joined(name: str, shapes: list[Shape], size: list[int] | None) -> list[Object]:
    """Return the shapes of one group as one object. Boxes without any outline stay apart."""
    polygons = [shape.polygon for shape in shapes if shape.polygon]
    patches = [(shape.pixels, shape.box) for shape in shapes if shape.pixels is not None]
    if not (polygons or patches):
        return [Object(name, shape.box) for shape in shapes]
    outline = _runs(polygons, patches, size) if patches else polygons
    return [Object(name, bounds([shape.box for shape in shapes]), outline)]


def _runs(
    polygons: list[list[float]], patches: list[tuple[Array, list[float]]], size: list[int] | None
) -> dict[str, list[int]]:
    """Return the union of polygons and patches as COCO's runs, which go column after column."""
    if not size:
        raise Reject("it has a mask, but the image's size is not stated")
    width, height = size
    require_small(width, height)
    columns = np.ascontiguousarray(mask_of(polygons, width, height).T, bool)
    for pixels, corners in patches:
        x, y = np.add(np.nonzero(pixels.T), [[int(corners[0])], [int(corners[1])]])
        is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        columns[x[is_inside], y[is_inside]] = True
    switches = np.flatnonzero(np.diff(columns.ravel(), prepend=False))
    counts = np.diff(switches, prepend=0, append=columns.size)
    return {"size": [height, width], "counts": counts.tolist()}


def _places(points: Any) -> list[float]:
    """Return points as [x, y, x, y, ...], and raise unless they are pairs of finite numbers."""
    pairs = np.array(points, float)
    if pairs.shape[1:] != (2,) or not np.isfinite(pairs).all():
        raise ValueError
    return [*(pairs.ravel() + 0.0).tolist()]  # which makes 0.0 of -0.0


def _turned(points: Array, degrees: float) -> Array:
    """Return points that are turned about the origin, clockwise on a screen."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.asarray(points @ [[cosine, sine], [-sine, cosine]])
