"""Tell whether YOLO's long lines are polygons, or boxes with points after them.

One line fits both, so the whole set decides.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, TypeAlias

import numpy as np

from tensorprep.tasks.core.remarks import UnclearError

# `even` and `odd` are polygons without and with a confidence, in a set that has few of the other.
Form: TypeAlias = Literal["boxes", "polygons", "even", "odd"]

LONGEST_BOX = 5  # numbers after the class, with a confidence
_MOST = 0.8
_MARGIN = 0.1  # of a box's side; a point may lie a little outside
_FEWEST_LINES, _MANY_CORNERS = 3, 8
_FEW_CORNERS = ("6", "8")  # numbers in a triangle, and in a turned box


def evidence_of(lines: Iterable[list[float]]) -> Counter[str]:
    """Count the long lines that look like a box with points, and those of each length."""
    found = Counter[str]()
    for numbers in lines:
        is_inside = any(_lie_in_box(numbers, step) for step in (2, 3)) and not _is_outline(numbers)
        marks = {
            "long": True,
            f"length {len(numbers)}": True,
            "odd": len(numbers) % 2,
            "flagged": _has_flags_or_id(numbers),
            "inside": is_inside,
            "apart": is_inside and _has_size_apart(numbers),
        }
        found.update(name for name, is_marked in marks.items() if is_marked)
    return found


def form_of(evidence: Counter[str], has_keypoints: bool | None) -> Form:
    """Return the lines' form. `has_keypoints` is what the YAML file or the settings say of it."""
    if has_keypoints or not (count := evidence["long"]):
        return "boxes" if has_keypoints else "polygons"
    if has_keypoints is None:
        length = max(
            (name for name in evidence if name.startswith("length")), key=evidence.__getitem__
        )
        are_alike = evidence[length] >= _MOST * count
        are_points = are_alike and evidence["inside"] >= _MOST * count
        if evidence["flagged"] >= _MOST * count or (are_points and 2 * evidence["apart"] >= count):
            return "boxes"
        may_be_points = are_alike and 2 * evidence["inside"] >= count >= _FEWEST_LINES
        if may_be_points and (numbers := length.split()[1]) not in _FEW_CORNERS:
            readings = {
                "Each is a box with keypoints or landmarks.": {"keypoints": True},
                "Each is a polygon.": {"keypoints": False},
            }
            raise UnclearError(
                (
                    f"YOLO's lines have {numbers} numbers after the class, which fit two forms.",
                    readings,
                )
            )
    if 0 < 10 * min(evidence["odd"], count - evidence["odd"]) < count:
        return "odd" if 2 * evidence["odd"] > count else "even"
    return "polygons"


def _has_flags_or_id(numbers: list[float]) -> bool:
    """Return whether each point has a visibility of 0, 1 or 2, or the box a tracker's id."""
    if min(numbers[2:4]) <= 0:
        return False
    if len(numbers) == LONGEST_BOX + 1:
        return max(numbers[4:]) >= 1 and max(numbers[4:]).is_integer()
    flags = numbers[6::3]
    return (len(numbers) - 4) % 3 < 2 and {*flags} <= {0, 1, 2} and (len(flags) > 1 or 2 in flags)


def _lie_in_box(numbers: list[float], step: int) -> bool:
    """Return whether most points, of `step` numbers each, lie in the box. Hidden ones are at 0."""
    x, y, width, height, *rest = numbers
    points = [p for p in zip(rest[::step], rest[1::step], strict=False) if max(p) > 0]
    reach = 0.5 + _MARGIN
    inside = sum(abs(a - x) <= reach * width and abs(b - y) <= reach * height for a, b in points)
    return len(rest) % step < 2 and inside >= _MOST * len(points)


def _has_size_apart(numbers: list[float]) -> bool:
    """Return whether the size, taken for a point, lies too far from the box to be a corner."""
    x, y, width, height, *_ = numbers
    return abs(width - x) > width or abs(height - y) > height


def _is_outline(numbers: list[float]) -> bool:
    """Return whether the numbers, as points, go round: closed, convex, or in many even steps."""
    points = np.reshape(numbers[: len(numbers) // 2 * 2], (-1, 2))
    edges = np.roll(points, -1, 0) - points
    lengths, following = np.hypot(*edges.T), np.roll(edges, -1, 0)
    turns = np.sign(edges[:, 0] * following[:, 1] - edges[:, 1] * following[:, 0])
    may_be_convex = len(points) == 4 or (len(points) > 4 and not _has_size_apart(numbers))
    is_convex = may_be_convex and not {1, -1} <= {*turns} and turns.any()
    is_even = len(points) >= _MANY_CORNERS and lengths.max() < 4 * np.median(lengths)
    return bool(not lengths[-1] or is_convex or is_even)
