"""Turn a plan's work into tasks, each below those whose results it reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Self

import numpy as np
from rich.console import Console

from tensorprep.errors import counted
from tensorprep.flows.execute.engine import Engine
from tensorprep.flows.execute.executor import CACHED, Errand, TaskRun
from tensorprep.flows.execute.flight import Flight, Work
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.execute.survey import list_source, read_unread
from tensorprep.flows.explain.reporting import store_report, stored_report
from tensorprep.flows.plan.checks.due import Check
from tensorprep.flows.plan.partitions import MAX_PARTITIONS, Piece, pieces
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.plan.space import require_room
from tensorprep.storage.backend.scratch import page_rows
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import as_keys
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import CHECKS, Action, Rows, Task

_MANY_ROWS = 1000


class Orchestration:
    """Draws a run's graph of tasks, which is the same under every engine."""

    def __init__(self, run: RunState, engine: Engine, console: Console) -> None:
        self._run, self._flight = run, Flight(engine, console)
        self.progress = self._flight.progress
        self._works: dict[Piece, Work] = {}
        self._scan: list[TaskRun] = []
        self._loaders: list[TaskRun] = []
        self._tasks: dict[str, list[TaskRun]] = {}  # by step
        self._cached: dict[str, list[TaskRun]] = {}
        self._fits: dict[str, TaskRun] = {}
        self._written: dict[str, list[Entry]] = {}  # by step key: one artifact that it has

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flight.close()

    def scan(self) -> None:
        """Find the source's rows, and make the first plan. Workers help with a large source."""
        run, flight = self._run, self._flight

        def scan_and_plan() -> None:
            if run.scan():
                run.plan()

        title = f"scan {run.job.name}"
        above = list_source(run, flight) if run.lists_by_tasks else []
        while True:
            self._scan = [flight.call(Errand("scan", title, scan_and_plan, above))]
            if not run.unread:
                return
            above = read_unread(run, flight, self._scan)

    def check(self, check: Check) -> None:
        """Make sure that some stored rows still hold."""
        self._work_off(check.action, [Piece(check.rows)])

    def show_cached(self, plan: Plan) -> None:
        """Give each step that can run now a task for its reused rows, and one for a head start."""
        run = self._run
        for step in plan.stage():
            node, name = step.node, step.node.name
            early = run.head_start.get(name, 0)
            # A step with `keep: false` has no task of its own to show that it has just run.
            if name in self._tasks or len(run.result.keys[name]) > early:
                continue
            stored = step.distinct - len(step.missing)
            early, errands = min(early, stored), []
            if reused := stored - early:
                errands.append((CACHED, f"{name}: {counted(reused, 'row')} cached"))
            if early:
                errands.append(
                    (node.step.kind, f"{name}: {counted(early, 'row')} computed before the flow")
                )
            if errands:
                above = self._edges(node, [])
                self._cached[name] = [self._show(*errand, above) for errand in errands]
                self._tasks[name] = [*self._cached[name]]

    def compute(self, plan: Plan) -> None:
        """Fit the steps that need it, then take each partition through those that can run now."""
        require_room(plan)
        self._flight.executor()  # before any progress is shown, since it may refuse the work
        self.progress.expect({name: len(step.missing) for name, step in plan.steps.items()})
        steps = plan.stage()
        self._run.warm_up(
            s.node for s in steps if not s.node.inputs and len(s.missing) > _MANY_ROWS
        )
        for rows in (step.fitted_on for step in steps if step.lacks_fit and step.fitted_on):
            self._fit(rows)
            if not self._run.job.store.catalog.has_state(*rows.node.address):
                return  # the fit met rejected rows; the next plan has its new key
        missing = [step.missing for step in steps if step.node.stores_rows or step.node.needs.view]
        paid = [Piece(rows) for rows in missing if rows.node.needs.external and len(rows)]
        free = [rows for rows in missing if not rows.node.needs.external]
        self._work_off("compute", paid + self._pieces(free))

    def build_loaders(self, work: Callable[[], RunRecord], plan: Plan) -> RunRecord:
        """Run the last task, below each step that no other step reads."""
        leaves = [task for name in plan.leaves for task in self._tasks.get(name, [])]
        errand = Errand("build_loaders", "build loaders", work, leaves or self._scan)
        self._loaders = [self._flight.call(errand)]
        record: RunRecord = self._loaders[0].result
        return record

    def report(self, record: RunRecord) -> None:
        about = self._run.job.store, self._run.job.name, record
        if stored_report(*about):
            self._show(CACHED, "report: cached", self._loaders)
        else:
            work = partial(store_report, *about)
            self._flight.call(Errand("report", "report", work, self._loaders))

    def _show(self, kind: str, title: str, above: Sequence[TaskRun]) -> TaskRun:
        """Run a task that only stands for work which is done already."""
        return self._flight.call(Errand(kind, title, lambda: None, above))

    def _fit(self, rows: Rows) -> None:
        """Fit a step. A large fit that can be merged is shared among tasks, by adjacent rows."""
        node, parts = rows.node, []
        is_worth_sharing = len(rows) > page_rows() or not self._flight.executor().is_in_process
        if node.needs.fit_merges and is_worth_sharing:
            parts = self._pieces([rows[np.argsort(rows.positions, kind="stable")]])
        if len(parts) < 2:
            self._work_off("fit", [Piece(rows)])
        elif all(tallies := [work.result.found for work in self._work_off("tally", parts)]):
            from tensorprep.tasks.worker.compute import merge_tallies

            merge = partial(merge_tallies, self._run.task("fit", rows), tallies)
            title, tasks = _title("fit", Piece(rows)), self._tasks[node.name]
            errand = Errand(node.step.kind, title, merge, tasks[-len(parts) :])
            tasks.append(self._flight.call(errand))
        self._fits[node.name] = self._tasks[node.name][-1]

    def _pieces(self, missing: list[Rows]) -> list[Piece]:
        executor = self._flight.executor()
        catalog = None if executor.is_in_process else self._run.job.store.catalog
        return pieces(missing, executor.slots, catalog)

    def _work_off(self, action: Action, parts: list[Piece]) -> list[Work]:
        executor = self._flight.executor()

        def note(work: Work) -> None:
            assert work.node and work.task_run
            if action not in CHECKS:  # no other task waits for one of those
                self._tasks.setdefault(work.node.name, []).append(work.task_run)
            self._written |= {entry.step_key: [entry] for entry in work.result.written[:1]}
            if not executor.is_in_process:
                self._run.job.store.catalog.remember(work.result.written)

        def start(piece: Piece, result: Result) -> Errand:
            from tensorprep.tasks.worker.perform import perform  # only a run with work needs it

            task = self._flight.executor(piece.rows.node).ready(self._task(action, piece))
            work, above = partial(perform, task, result), self._above(action, piece)
            kind = piece.rows.node.step.kind
            return Errand(kind, _title(action, piece), work, above, task.device)

        works = {piece: Work(partial(start, piece), piece.rows.node) for piece in parts}
        for piece, work in works.items():
            work.after = [works[other] for other in piece.after]
        self._works = works
        self._flight.work_off([*works.values()], note, is_resumable=action == "compute")
        self._works = {}
        return [*works.values()]

    def _task(self, action: Action, piece: Piece) -> Task:
        """Return a piece's task, which knows where the tasks above it have put its inputs."""
        rows = self._still_planned(piece.rows) if action == "compute" else piece.rows
        written = [entry for other in piece.after for entry in self._works[other].result.written]
        inputs = {
            key: entries + [entry for entry in written if entry.step_key == key]
            for key, entries in piece.inputs.items()
        }
        stored = self._written.get(rows.node.key) if piece.of > MAX_PARTITIONS else None
        return replace(self._run.task(action, rows), inputs=inputs, stored=stored)

    def _still_planned(self, rows: Rows) -> Rows:
        """Return the rows without those that the tasks above have rejected or given other keys."""
        result = self._run.result
        for above in (node for node in rows.node.aligned[1:] if node.needs.rows == "map"):
            for keys in filter(
                None, (result.rejected.get(above.key), result.rekeyed.get(above.key))
            ):
                rows = rows[~contains(as_keys(keys), rows.keys(above))]
        return rows

    def _above(self, action: Action, piece: Piece) -> list[TaskRun]:
        node = piece.rows.node
        if action == "compute" and node.name in self._fits:
            return [*map(self._task_run, piece.after), self._fits[node.name]]
        return self._edges(node, piece.after, from_all=action in ("fit", "tally"))

    def _task_run(self, piece: Piece) -> TaskRun:
        task_run = self._works[piece].task_run
        assert task_run
        return task_run

    def _edges(self, node: Node, after: list[Piece], *, from_all: bool = False) -> list[TaskRun]:
        """For each input, find the tasks that computed these rows of it, or else any it has."""

        def of_inputs(below: Node) -> list[TaskRun]:
            found = (task for given in below.inputs for task in of(given.node))
            return list(dict.fromkeys(found)) or self._scan

        @cache  # the ways up may be far more than the nodes
        def of(above: Node) -> list[TaskRun]:
            computed = [self._task_run(piece) for piece in after if piece.rows.node is above]
            cached = [] if from_all else self._cached.get(above.name)
            is_passed = any(piece.rows.node in above.lineage[1:] for piece in after)
            shown = (
                [] if is_passed and not above.stores_rows else cached or self._tasks.get(above.name)
            )
            return computed or shown or of_inputs(above)

        return of_inputs(node)


def _title(action: Action, piece: Piece) -> str:
    node, share = piece.rows.node, f"{piece.number}/{piece.of}"
    what = {"compute": f" {share}:", "tally": f": fit {share} on", "check": ": spot check of"}
    what |= {"probe": ": probe with", "retry": ": another try of"}
    how = what.get(action, ": compare" if node.judges_all else ": fit on")
    return f"{node.name}{how} {counted(len(piece.rows), 'row')}"
