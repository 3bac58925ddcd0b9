"""The checks that a run still owes before it reuses stored rows, in the order to make them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorprep.flows.plan.checks.spot_checks import reused_rows, sample, spread
from tensorprep.flows.plan.plan import Plan, StepPlan
from tensorprep.storage.index.lookup import stored_rejections
from tensorprep.storage.index.probes import Libraries, Probe
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Action, Rows

_PROBED_ROWS = 16


class Check(NamedTuple):
    action: Action
    rows: Rows

    def premise(self, plan: Plan) -> object:
        """What the plan takes from the store, and the check may overturn."""
        store, key = plan.job.store, self.rows.node.key
        if self.action == "retry":
            return stored_rejections(store.catalog, key)
        probe = store.probes.get(key) if self.action == "probe" else None
        return bool(probe and probe.rules_out(plan.graph.libraries))


class Checks:
    """Those of one run. `result` is what it has computed so far."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self.spot_checked: dict[str, int] = {}  # rows, by step
        self._retried: dict[str, set[bytes]] = defaultdict(set)  # by step key
        self._probed: set[str] = set()

    @property
    def are_made(self) -> bool:
        """Whether any has been made, which may have run the user's code."""
        return bool(self.spot_checked or self._probed or self._retried)

    def due(self, plan: Plan) -> Iterator[Check]:
        for step in filter(plan.can_run, plan.steps.values()):
            store, node = plan.job.store, step.node
            if node.key in self._probed:
                continue
            if needs_probing(store, node, plan.graph.libraries):
                yield Check("probe", self._probed_rows(plan, step))
            elif _has_untried_rows(plan, node) and len(rows := self._probed_rows(plan, step)):
                yield Check("probe", rows)
        for rows in plan.rejected_by_own_code:
            tried = self._retried[rows.node.key].union(self._result.rejected.get(rows.node.key, ()))
            untried = rows[np.array([key not in tried for key in rows.keys().tolist()], bool)]
            if len(untried) and plan.can_run(plan.steps[rows.node.name]):
                yield Check("retry", untried)
        for name, step in plan.steps.items():
            if name not in self.spot_checked and len(rows := sample(plan, step, self._result)):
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
        is_reused = reused_rows(plan, step, self._result)
        if step.node.runs_own_code:  # it may be dear
            return step.everything[spread(is_reused)]
        return step.everything[spread(is_reused, _PROBED_ROWS)]


def _has_untried_rows(plan: Plan, node: Node) -> bool:
    """Whether this dataset's rows may come from other libraries, which others' rows have passed."""
    previous = plan.job.previous
    if previous and any(step.key == node.key for step in previous.steps.values()):
        before = previous.summary.get("libraries")
        return before is None or (before != plan.graph.libraries and not node.step.own_code)
    probe = plan.job.store.probes.get(node.key)
    return bool(probe and len(probe.agreeing) > 1 and not node.step.own_code)


def needs_probing(store: Store, node: Node, libraries: Libraries) -> bool:
    """Whether nothing says yet that those libraries give the rows that the step has stored."""
    if node.needs.view or node.judges_all:
        return False
    if not (probe := store.probes.get(node.key) or Probe()).agreeing:
        return node.stores_rows and bool(store.catalog.sound(*node.address, "rows"))
    return not node.step.own_code and libraries not in probe.agreeing
