"""Tell row counters and ids from features. In a sorted file they give the label away."""

import re

import numpy as np

from tensorprep.storage.keys import Array

_FEWEST_ROWS = 10
_ID = re.compile(r"(.*[\W_])?(id|uuid|guid)|id[\W_].*|(?!.*(paid|bid|acid|lid|quid))[a-z]{4,}id")
_COUNTER = re.compile(
    r"(.*[\W_])?(no|nr|idx|index|num)\.?|.*(id|number)|#|sno|slno|row.?(names?|num(ber)?)?|level_0"
)


def identifies_rows(name: str, values: Array) -> bool:
    """By its name, and by `values`, which are numbers or the codes of words."""
    is_named = _ID.fullmatch(name) or _COUNTER.fullmatch(name)
    if not is_named or len(values) < _FEWEST_ROWS or not _are_whole(values):
        return False
    distinct = np.unique(values)
    if _ID.fullmatch(name):
        return len(distinct) == len(values)
    # Some rows may have been filtered out, and each file may count from the start.
    is_dense = distinct[-1] - distinct[0] < 2 * len(distinct)
    is_rising = bool((np.diff(values) > 0).all()) and not name.endswith("id")
    return is_rising or (is_dense and (len(distinct) == len(values) or _counts_up(values)))


def doubt_about(name: str, values: Array) -> str | None:
    """Of a column of numbers that stays a feature."""
    if len(values) < 2 * _FEWEST_ROWS or name.endswith("]") or not _are_whole(values):
        return None
    if _ID.fullmatch(name):
        return (
            f"The column '{name}' is named like an id, but is used as a number. Set it to ignore, "
            "category or number in `columns:`, or keep its rows together with `group:`."
        )
    if values[0] in (0, 1) and (np.diff(values) == 1).all():
        return (
            f"The column '{name}' counts the rows, which may give the label away. Set it to "
            "ignore or number in `columns:`."
        )
    return None


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _counts_up(values: Array) -> bool:
    return bool((np.diff(values) == 1).mean() > 0.95)
