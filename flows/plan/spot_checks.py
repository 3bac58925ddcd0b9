"""Choose the reused rows of own steps that a run computes again, to compare them."""

import random
from collections.abc import Callable

import numpy as np

from tensorprep.errors import StaleError
from tensorprep.flows.plan.planner import Plan, StepPlan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.keys import as_keys, find
from tensorprep.tasks.work import Work

_ROWS = 4
_SUSPECTS = "rows that failed a spot check"


def spot_check(job: Job, plan: Plan, check: Callable[[Work], None]) -> None:
    """Before a run computes, so that one key never holds old and new values side by side."""
    for name, step in plan.steps.items():
        if name not in job.spot_checked and len(work := sample(job, plan, step)):
            try:
                check(work)
            except StaleError:  # other rows may be sound, and the next run must not get lucky
                job.store.index.put(_SUSPECTS, {step.node.key: work.keys().tobytes()})
                raise
            job.store.index.forget(_SUSPECTS, [step.node.key])
            job.spot_checked[name] = len(work)


def sample(job: Job, plan: Plan, step: StepPlan) -> Work:
    """One row from each part of the dataset, and others in each run."""
    work, node = step.everything, step.node
    inside = list(node.task_steps())
    own = [above for above in node.lineage() if above.code]
    is_ready = node.stores_rows and not any(plan.steps[n.name].lacks_params for n in inside)
    if not (is_ready and own and own[0].code.is_spot_checked):
        return work[:0]
    is_reused = ~step.needed & (find(step.keys, job.ledger.computed(node.name)) < 0)
    if above := inside[-1].parent:  # its rows may be lost, or new to the store
        inputs = plan.steps[above.name]
        is_reused &= ~np.isin(work.rows, inputs.everything.rows[inputs.needed])
    suspects = find(as_keys([job.store.index.get(_SUSPECTS, node.key) or b""]), step.keys)
    chosen = {row for row in suspects.tolist() if row >= 0 and is_reused[row]}
    # An own step shows in the first stored step at or below it. Further down, rows are in doubt
    # only where they have outlived the input that they were made from.
    if own[0] not in inside:
        remade = job.ledger.computed(own[0].name)
        is_reused &= len(remade) > 0 and find(work.keys(own[0]), remade) >= 0
    if len(chosen) < _ROWS:
        parts = filter(len, np.array_split(np.flatnonzero(is_reused), _ROWS))
        chosen |= {int(random.SystemRandom().choice(part)) for part in parts}
    return work[np.array(sorted(chosen), np.int64)]
