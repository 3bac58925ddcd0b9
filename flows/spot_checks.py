"""Choose the reused rows of own steps that a run computes again, to compare them."""

import random
from collections.abc import Callable

import numpy as np

from tensorprep.errors import StaleError
from tensorprep.flows.job import Job
from tensorprep.flows.planner import Plan, StepPlan
from tensorprep.storage.keys import as_keys, find
from tensorprep.tasks.work import Work

_ROWS = 4
_SUSPECTS = "rows that failed a spot check"


def spot_check(job: Job, plan: Plan, check: Callable[[Work], None]) -> None:
    """Before a run computes, so that one key never holds old and new values side by side."""
    for name, step in plan.steps.items():
        if name in job.spot_checked or not is_checked(step):
            continue
        if len(work := _sample(job, plan, step)):
            try:
                check(work)
            except StaleError:  # other rows may be sound, and the next run must not get lucky
                job.store.index.put(_SUSPECTS, {step.node.key: work.keys().tobytes()})
                raise
            job.spot_checked[name] = len(work)


def is_checked(step: StepPlan) -> bool:
    """An own step with `keep: false` shows in the rows of the first stored step below it."""
    codes = [node.code for node in step.node.task_steps() if node.code]
    return step.node.stores_rows and bool(codes) and all(code.is_spot_checked for code in codes)


def _sample(job: Job, plan: Plan, step: StepPlan) -> Work:
    """One from each part of the dataset, and others in each run."""
    work, inside = step.everything, list(step.node.task_steps())
    if any(plan.steps[node.name].lacks_params for node in inside):
        return work[:0]
    is_reused = ~step.needed & (find(step.keys, job.ledger.computed(step.node.name)) < 0)
    if above := inside[-1].parent:  # its rows may be lost, or new to the store
        inputs = plan.steps[above.name]
        is_reused &= ~np.isin(work.rows, inputs.everything.rows[inputs.needed])
    reused = np.flatnonzero(is_reused)
    suspects = find(as_keys([job.store.index.get(_SUSPECTS, step.node.key) or b""]), step.keys)
    chosen = {row for row in suspects.tolist() if row >= 0 and is_reused[row]}
    if len(chosen) < _ROWS:
        parts = filter(len, np.array_split(reused, _ROWS))
        chosen |= {int(random.SystemRandom().choice(part)) for part in parts}
    return work[np.array(sorted(chosen), np.int64)]
