"""Choose the checks that a run owes before it reuses stored rows, and the rows to check."""

import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import StaleError
from tensorprep.flows.plan.checks.resting import is_resting
from tensorprep.flows.plan.plan import Plan, StepPlan
from tensorprep.storage.backend.scratch import where
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.lookup import stored_rejections
from tensorprep.storage.index.probes import Libraries, Probe
from tensorprep.storage.joins import contains, find
from tensorprep.storage.keys import Positions, as_keys
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Action, Rows

_PROBED_ROWS = 16

_ROWS = 4
_SUSPECTS = "rows that failed a spot check"


class Check(NamedTuple):
    """A probe after an upgrade, another try of rejected rows, or a spot check of a user's step."""

    action: Action
    rows: Rows

    def premise(self, plan: Plan) -> object:
        """Return the stored fact that the plan rests on, and that this check may overturn."""
        store, key = plan.job.store, self.rows.node.key
        if self.action == "retry":
            return stored_rejections(store.catalog, key)
        probe = store.probes.get(key) if self.action == "probe" else None
        return bool(probe and probe.rules_out(plan.graph.libraries))


class Checks:
    """Remembers the checks that one run has made. `result` is what it has computed so far."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self.spot_checked: dict[str, int] = {}  # rows, by step
        self._retried: dict[str, set[bytes]] = defaultdict(set)  # by step key
        self._probed: set[str] = set()

    @property
    def are_made(self) -> bool:
        """Whether any check has been made, which may have run the user's code."""
        return bool(self.spot_checked or self._probed or self._retried)

    def due(self, plan: Plan) -> Iterator[Check]:
        """Yield the checks that are still due, in the order in which to make them."""
        for step in filter(plan.can_run, plan.steps.values()):
            store, node = plan.job.store, step.node
            if node.key in self._probed or node.needs.external:
                continue
            if needs_probing(store, node, plan.graph.libraries):
                yield Check("probe", self._probed_rows(plan, step))
            elif _has_untried_rows(plan, node) and len(rows := self._probed_rows(plan, step)):
                yield Check("probe", rows)
        for rows in plan.rejected_by_own_code:
            tried = self._retried[rows.node.key].union(self._result.rejected.get(rows.node.key, ()))
            untried = rows[np.array([key not in tried for key in rows.keys().tolist()], bool)]
            is_due = len(untried) and plan.can_run(plan.steps[rows.node.name])
            if is_due and not is_resting(plan, rows.node, self._result):
                yield Check("retry", untried)
        for name, step in plan.steps.items():
            if name not in self.spot_checked and len(
                rows := _spot_checked_rows(plan, step, self._result)
            ):
                yield Check("check", rows)

    def note(self, check: Check) -> None:
        node = check.rows.node
        if check.action == "probe":
            self._probed.add(node.key)
        elif check.action == "retry":
            self._retried[node.key].update(check.rows.keys().tolist())
        else:
            self.spot_checked[node.name] = len(check.rows)

    def _probed_rows(self, plan: Plan, step: StepPlan) -> Rows:
        if not step.node.stores_rows:
            return step.everything[:0]
        is_reused = _reused_rows(plan, step, self._result)
        if step.node.runs_own_code:  # it may be dear
            return step.everything[_spread(is_reused)]
        return step.everything[_spread(is_reused, _PROBED_ROWS)]


def _has_untried_rows(plan: Plan, node: Node) -> bool:
    """Whether this dataset's rows may come from other libraries, and were not probed themselves."""
    previous = plan.job.previous
    if previous and any(step.key == node.key for step in previous.steps.values()):
        before = previous.summary.get("libraries")
        return before is None or (before != plan.graph.libraries and not node.step.own_code)
    probe = plan.job.store.probes.get(node.key)
    return bool(probe and len(probe.agreeing) > 1 and not node.step.own_code)


def needs_probing(store: Store, node: Node, libraries: Libraries) -> bool:
    """Whether it is still unknown if these libraries give the rows that the step has stored."""
    if node.needs.view or node.judges_all:
        return False
    if not (probe := store.probes.get(node.key) or Probe()).agreeing:
        return node.stores_rows and bool(store.catalog.sound(*node.address, "rows"))
    return not node.step.own_code and libraries not in probe.agreeing


def _spot_checked_rows(plan: Plan, step: StepPlan, result: Result) -> Rows:
    """Choose the reused rows of a user's step to compute again: a few, and others in each run."""
    rows, node = step.everything, step.node
    inside = list(node.task_nodes)
    user_step = next((above for above in node.aligned if above.step.own_code), None)
    is_checked = user_step and user_step.step.own_code and user_step.step.own_code.is_spot_checked
    if not (user_step and is_checked and node.stores_rows and plan.can_run(step)):
        return rows[:0]
    if node.needs.external or is_resting(plan, node, result):
        return rows[:0]
    is_reused = _reused_rows(plan, step, result)
    suspects = find(as_keys([plan.job.store.index.get(_SUSPECTS, node.key) or b""]), step.keys)
    chosen = {row for row in suspects.tolist() if row >= 0 and is_reused[row]}
    # A user's step shows in the first stored step at or below it. Further down, rows are in doubt
    # only where they have outlived the input that they were made from.
    if user_step not in inside:
        remade = result.computed(
            user_step.name
        )  # an expansion's children have new keys if they differ
        is_reused &= (
            len(remade) > 0
            and user_step.needs.rows != "expand"
            and contains(remade, rows.keys(user_step))
        )
    if len(chosen) < _ROWS:
        chosen.update(_spread(is_reused).tolist())
    return rows[np.array(sorted(chosen), np.int64)]


def _reused_rows(plan: Plan, step: StepPlan, result: Result) -> NDArray[np.bool_]:
    """Mark the rows of a step that an earlier run has stored, and whose inputs are stored too."""
    is_reused = ~step.needed & ~contains(result.computed(step.node.name), step.keys)
    for above in (given.node for given in step.node.stored_inputs):  # they may be lost, or new
        if (inputs := plan.steps[above.name]).needed.any():
            is_lacking = above.needs.rows == "expand" or contains(
                inputs.missing.keys(), step.everything.keys(above)
            )
            is_reused &= np.logical_not(is_lacking)
    return is_reused


def _spread(is_eligible: NDArray[np.bool_], count: int = _ROWS) -> Positions:
    """Cut the eligible rows into `count` parts, and draw one row from each."""
    parts = filter(len, np.array_split(where(is_eligible), count))
    return np.array([random.SystemRandom().choice(part) for part in parts], np.int64)


@contextmanager
def suspected_on_failure(index: Index, rows: Rows) -> Iterator[None]:
    """Remember the rows of a failed spot check, so that the next run checks the same ones."""
    try:
        yield
    except StaleError:
        index.put(_SUSPECTS, {rows.node.key: rows.keys().tobytes()})
        raise
    index.forget(_SUSPECTS, [rows.node.key])
