"""Turn a plan's work into Prefect tasks, each below those that it reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from prefect import State

from tensorprep.errors import counted
from tensorprep.flows.execute.executor import Errand, Executor
from tensorprep.flows.execute.flight import Flight, Work, require_success
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain import titles
from tensorprep.flows.plan.checks.due import Check
from tensorprep.flows.plan.partitions import MAX_PARTITIONS, Piece, pieces
from tensorprep.flows.plan.plan import Plan, StepPlan
from tensorprep.storage.backend.scratch import page_rows
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import as_keys
from tensorprep.tasks import dag
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.task import CHECKS, Action, Rows


class Dispatcher:
    def __init__(self, run: RunState, heartbeat: Callable[[], None]) -> None:
        self._run, self.flight = run, Flight(run, heartbeat)
        self._works: dict[Piece, Work] = {}
        self._scan: list[State[Any]] = []
        self._last: list[State[Any]] = []
        self._tasks: dict[str, list[State[Any]]] = {}  # by step
        self._cached: dict[str, State[Any]] = {}
        self._fits: dict[str, State[Any]] = {}
        self._written: dict[str, list[Entry]] = {}  # by step key: one artifact that it has

    def scan(self, body: Callable[[], object], above: Sequence[State[Any]] = ()) -> State[Any]:
        self._scan = [self._call("scan", titles.scan(self._run.job.name), body, above)]
        return self._scan[0]

    def finish(self, body: Callable[[], object], plan: Plan) -> None:
        """Run the task that builds the loaders, below each step that no other step reads."""
        leaves = [task for name in plan.leaves for task in self._tasks.get(name, [])]
        self._last = [self._call("loaders", titles.LOADERS, body, leaves or self._scan)]

    def report(self, title: str, body: Callable[[], object], ending: str) -> None:
        self._call("report", title, body, self._last, ending)

    def show_cached(self, steps: list[StepPlan]) -> None:
        """One task for all of a step's reused rows."""
        for step in steps:
            node, reused = step.node, step.distinct - len(step.missing)
            # A step with `keep: false` has no task of its own to show that it has just run.
            if reused and node.name not in self._tasks and not self._run.result.keys[node.name]:
                title, above = titles.cached(node.name, reused), self._edges(node, [])
                state = self._call(node.step.kind, title, lambda: None, above, "Cached")
                self._cached[node.name], self._tasks[node.name] = state, [state]

    def check(self, executor: Executor, check: Check) -> None:
        self._work_off(executor, check.action, [Piece(check.rows)])

    def compute(self, executor: Executor, steps: list[StepPlan]) -> None:
        """Fit what needs it, then take each partition through the steps."""
        for rows in (step.fitted_on for step in steps if step.lacks_fit and step.fitted_on):
            self._fit(executor, rows)
            if not self._run.job.store.catalog.has_state(*rows.node.address):
                return  # the fit met rejected rows; the next plan has its new key
        missing = [step.missing for step in steps if step.node.stores_rows or step.node.needs.view]
        self._work_off(executor, "compute", self._pieces(executor, missing))

    def _fit(self, executor: Executor, rows: Rows) -> None:
        """In parts if it can be, and that is worth it; each then reads rows that lie together."""
        node, parts = rows.node, []
        if node.needs.fit_merges and (len(rows) > page_rows() or not executor.is_in_process):
            parts = self._pieces(executor, [rows[np.argsort(rows.positions, kind="stable")]])
        if len(parts) < 2:
            self._work_off(executor, "fit", [Piece(rows)])
        elif all(tallies := [w.result.found for w in self._work_off(executor, "tally", parts)]):
            from tensorprep.tasks.worker.compute import merge_tallies

            merge = partial(merge_tallies, self._run.task("fit", rows), tallies)
            title, above = _title("fit", Piece(rows)), self._tasks[node.name][-len(parts) :]
            self._tasks[node.name].append(self._call(node.step.kind, title, merge, above))
        self._fits[node.name] = self._tasks[node.name][-1]

    def _pieces(self, executor: Executor, missing: list[Rows]) -> list[Piece]:
        catalog = None if executor.is_in_process else self._run.job.store.catalog
        return pieces(missing, executor.slots, catalog)

    def _work_off(self, executor: Executor, action: Action, parts: list[Piece]) -> list[Work]:
        def note(work: Work) -> None:
            assert work.state
            if action not in CHECKS:  # no other task waits for one of those
                self._tasks.setdefault(work.name, []).append(work.state)
            self._written |= {entry.step_key: [entry] for entry in work.result.written[:1]}
            if not executor.is_in_process:
                self._run.job.store.catalog.remember(work.result.written)

        works = self._works = {
            piece: Work(piece.rows.node.name, partial(self._start, executor, action, piece))
            for piece in parts
        }
        for piece, work in works.items():
            work.node, work.after = piece.rows.node, [works[other] for other in piece.after]
        self.flight.work_off(executor, [*works.values()], note)
        self._works = {}
        return [*works.values()]

    def _start(
        self, executor: Executor, action: Action, piece: Piece
    ) -> tuple[Errand, list[State[Any]]]:
        from tensorprep.tasks.worker.perform import perform  # a run without work needs no torch

        rows, node = piece.rows, piece.rows.node
        after = self._edges(node, piece.after, from_all=action in ("fit", "tally"))
        if action == "compute":
            if node.name in self._fits:
                after = [*map(self._state, piece.after), self._fits[node.name]]
            rows = self._still_planned(rows)
        written = [entry for other in piece.after for entry in self._works[other].result.written]
        inputs = {
            k: own + [e for e in written if e.step_key == k] for k, own in piece.inputs.items()
        }
        stored = self._written.get(node.key) if piece.of > MAX_PARTITIONS else None
        task = executor.ready(replace(self._run.task(action, rows), inputs=inputs, stored=stored))
        body = partial(perform, task)
        return Errand(node.step.kind, _title(action, piece), body, task.device), after

    def _still_planned(self, rows: Rows) -> Rows:
        """Less the rows that the tasks above have rejected, or given other keys."""
        result = self._run.result
        for above in (node for node in rows.node.aligned[1:] if node.needs.rows == "map"):
            for keys in filter(
                None, (result.rejected.get(above.key), result.rekeyed.get(above.key))
            ):
                rows = rows[~contains(as_keys(keys), rows.keys(above))]
        return rows

    def _state(self, piece: Piece) -> State[Any]:
        state = self._works[piece].state
        assert state
        return state

    def _edges(self, node: Node, after: list[Piece], *, from_all: bool = False) -> list[State[Any]]:
        """For each input, the tasks that computed these rows of it, or else any that it has."""
        found: list[State[Any]] = []
        for above in (given.node for given in node.inputs):
            own = [self._state(piece) for piece in after if piece.rows.node is above]
            cached = (
                [] if from_all or above.name not in self._cached else [self._cached[above.name]]
            )
            is_passed = any(piece.rows.node in above.lineage[1:] for piece in after)
            shown = (
                [] if is_passed and not above.stores_rows else cached or self._tasks.get(above.name)
            )
            found += own or shown or self._edges(above, after, from_all=from_all)
        return list({id(state): state for state in found}.values()) or self._scan

    def _call(
        self,
        kind: str,
        title: str,
        body: Callable[[], object],
        above: Sequence[State[Any]],
        ending: str = "Completed",
    ) -> State[Any]:
        self.flight.started += 1
        state: State[Any] = dag.task(kind, title, ending)(
            body, wait_for=list(above), return_state=True
        )
        require_success(state)
        return state


def _title(action: Action, piece: Piece) -> str:
    node, share = piece.rows.node, f"{piece.number}/{piece.of}"
    what = {"compute": f" {share}:", "tally": f": fit {share} on", "check": ": spot check of"}
    what |= {"probe": ": probe with", "retry": ": another try of"}
    how = what.get(action, ": compare" if node.judges_all else ": fit on")
    return f"{node.name}{how} {counted(len(piece.rows), 'row')}"
