"""Tell row counters and ids from features. In a sorted file they give the label away."""

import re

import numpy as np

from tensorprep.storage.keys import Array
from tensorprep.tasks.core.remarks import UnclearError

_FEWEST_ROWS = 10
_LEAST_UNBROKEN = 0.8  # of the rows
_ID = re.compile(
    r"(.*[\W_])?(id|uuid|guid)|id[\W_].*|(?!.*(paid|bid|acid|lid|quid|oid))[a-z]{4,}id"
)
_COUNTER = re.compile(
    r"(.*[\W_])?(no|nr|idx|index|num)\.?|.*(id|number)|#|sno|slno|row.?(names?|num(ber)?)?|level_0"
)


def identifies_rows(name: str, values: Array) -> bool:
    """Return whether a column is an id, by its name and its numbers or the codes of its words."""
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


def counts_rows(name: str, values: Array, files: Array) -> bool:
    """Return whether numbers count from 0 or 1, though rows have gone or files start anew."""
    if not (_is_long_and_whole(name, values) and values.min() in (0, 1)):
        return False
    steps = np.diff(values)[np.diff(files) == 0]
    if not len(steps) or max((steps == 1).mean(), (steps == -1).mean()) < _LEAST_UNBROKEN:
        return False
    # Hours and months go up by one too, but come round again.
    return len(np.unique(values + files * (values.max() + 1))) >= _LEAST_UNBROKEN * len(values)


def was_shuffled(name: str, values: Array) -> bool:
    """Return whether numbers would count the rows in another order, as a rank does too."""
    is_in_range = _is_long_and_whole(name, values) and values.min() in (0, 1)
    return is_in_range and bool((np.diff(np.sort(values)) == 1).all())


def require_unsorted(labels: Array, name: str, counter: Array) -> None:
    """Stop if rows with neighbouring numbers share their class, so that a number gives it away."""
    labels = labels[np.argsort(counter, kind="stable")]
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    by_chance = 1 - (shares**2).sum()
    if (labels[1:] != labels[:-1]).mean() < by_chance / 2:
        readings = {
            "It is no feature.": {"columns": {name: "ignore"}},
            "It is an amount, such as a day or a rank.": {"columns": {name: "number"}},
        }
        evidence = f"The column '{name}' counts the rows in the order of their labels."
        raise UnclearError((f"{evidence} So it gives the label away.", readings))


def names_groups(name: str, values: Array) -> bool:
    """Return whether numbers are named like an id, such as a patient's, and are no flag."""
    return (
        bool(_ID.fullmatch(name))
        and _is_long_and_whole(name, values)
        and len(np.unique(values)) > 2
    )


def _is_long_and_whole(name: str, values: Array) -> bool:
    return len(values) >= 2 * _FEWEST_ROWS and not name.endswith("]") and _are_whole(values)


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _counts_up(values: Array) -> bool:
    return bool((np.diff(values) == 1).mean() > 0.95)
