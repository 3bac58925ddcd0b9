"""Choose the reused rows of own steps that a run computes again, to compare them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import StaleError
from tensorprep.flows.plan.plan import Plan, StepPlan
from tensorprep.storage.backend.scratch import where
from tensorprep.storage.index.database import Index
from tensorprep.storage.joins import contains, find
from tensorprep.storage.keys import Positions, as_keys
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Rows

_ROWS = 4
_SUSPECTS = "rows that failed a spot check"


def sample(plan: Plan, step: StepPlan, result: Result) -> Rows:
    """One row from each part of the dataset, and others in each run."""
    rows, node = step.everything, step.node
    inside = list(node.task_nodes)
    own = next((above for above in node.aligned if above.step.own_code), None)
    is_checked = own and own.step.own_code and own.step.own_code.is_spot_checked
    if not (own and is_checked and node.stores_rows and plan.can_run(step)):
        return rows[:0]
    is_reused = reused_rows(plan, step, result)
    suspects = find(as_keys([plan.job.store.index.get(_SUSPECTS, node.key) or b""]), step.keys)
    chosen = {row for row in suspects.tolist() if row >= 0 and is_reused[row]}
    # An own step shows in the first stored step at or below it. Further down, rows are in doubt
    # only where they have outlived the input that they were made from.
    if own not in inside:
        remade = result.computed(own.name)  # an expansion's children have new keys if they differ
        is_reused &= (
            len(remade) > 0 and own.needs.rows != "expand" and contains(remade, rows.keys(own))
        )
    if len(chosen) < _ROWS:
        chosen.update(spread(is_reused).tolist())
    return rows[np.array(sorted(chosen), np.int64)]


def reused_rows(plan: Plan, step: StepPlan, result: Result) -> NDArray[np.bool_]:
    """Which of a step's rows an earlier run has stored, with the inputs to compute them again."""
    is_reused = ~step.needed & ~contains(result.computed(step.node.name), step.keys)
    for above in (given.node for given in step.node.stored_inputs):  # they may be lost, or new
        if (inputs := plan.steps[above.name]).needed.any():
            is_lacking = above.needs.rows == "expand" or contains(
                inputs.missing.keys(), step.everything.keys(above)
            )
            is_reused &= np.logical_not(is_lacking)
    return is_reused


def spread(is_eligible: NDArray[np.bool_], count: int = _ROWS) -> Positions:
    """One of the eligible rows from each part of them, and others each time."""
    parts = filter(len, np.array_split(where(is_eligible), count))
    return np.array([random.SystemRandom().choice(part) for part in parts], np.int64)


@contextmanager
def suspected_on_failure(index: Index, rows: Rows) -> Iterator[None]:
    """Other rows may be sound, and the next run must not get lucky."""
    try:
        yield
    except StaleError:
        index.put(_SUSPECTS, {rows.node.key: rows.keys().tobytes()})
        raise
    index.forget(_SUSPECTS, [rows.node.key])
