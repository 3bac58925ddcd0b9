"""Cross-validation: the stored rows under other splits."""

import io
from numbers import Integral

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.format.table import TEST, TRAIN, VAL
from tensorprep.storage.keys import Positions
from tensorprep.tasks.data.opened import Opened, View
from tensorprep.tasks.sources.base.strata import draws, leaders_of, ranked, strata


def folds(data: View, count: int) -> list[View]:
    if data._fold:
        raise UsageError("A fold cannot be divided again. Call folds() on the dataset itself.")
    table = data._version.rows
    rows = np.flatnonzero(table.splits != TEST)
    _, firsts, group, sizes = np.unique(
        _leaders(data)[rows], return_index=True, return_inverse=True, return_counts=True
    )
    if not isinstance(count, Integral) or not 2 <= count <= len(firsts):
        raise UsageError(
            f"There can be 2 to {len(firsts):,} folds, which is the number of rows or groups "
            f"outside test, and not {count!r}."
        )
    _require_known_groups(data)
    # Each class is dealt out in turn, the largest groups first.
    by_class, order = strata(table.labels[rows], table.classes), draws(table.keys[rows], "folds")
    numbers = ranked(by_class, firsts[group], -sizes[group], order).overall % count
    made = []
    for number in range(count):
        splits = np.where(numbers == number, VAL, TRAIN).astype(np.uint8)
        fold = data._part(rows, splits)
        fold._fold, fold._fits = f"fold {number + 1} of {count}", {}
        fold._look_at(data._table)
        made.append(fold)
    return made


def _leaders(data: Opened) -> Positions:
    """Return a number for each row, which the rows of a group share, as do copies."""
    if groups := data._attached("groups"):
        leaders = np.load(io.BytesIO(groups))
        return np.asarray(leaders if data._chosen is None else leaders[data._chosen])
    return leaders_of(data._version.rows.keys)


def _require_known_groups(data: Opened) -> None:
    if (data._provenance.get("exported") or {}).get("had_groups"):
        raise UsageError(
            "An export does not keep groups, or which rows are children of one parent, so those "
            "would lie on both sides of a fold. Take the folds from the dataset that was exported."
        )
    if not data._run.attached:
        raise UsageError(
            "This version does not record its groups, which folds must keep together. Run its "
            "pipeline again; that computes nothing."
        )
