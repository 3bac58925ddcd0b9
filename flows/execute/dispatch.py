"""Submit a plan's work as Prefect tasks, and watch over them."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from prefect import State
from prefect.futures import PrefectFuture

from tensorprep.errors import CancelledError, TensorprepError, counted
from tensorprep.flows.execute.executor import Executor
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain import titles
from tensorprep.flows.plan.partitions import Piece, pieces
from tensorprep.flows.plan.plan import Plan, StepPlan
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import as_keys
from tensorprep.tasks import prefect_tasks
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Action, Rows


@dataclass(eq=False)
class _Work:
    action: Action
    piece: Piece
    result: Result = field(default_factory=Result)

    @property
    def node(self) -> Node:
        return self.piece.rows.node

    @property
    def title(self) -> str:
        piece = self.piece
        what = {"compute": f" {piece.number}/{piece.of}:", "check": ": spot check of"}
        how = what.get(self.action, ": compare" if self.node.judges_all else ": fit on")
        return f"{self.node.name}{how} {counted(len(piece.rows), 'row')}"


class Dispatcher:
    def __init__(self, run: RunState, heartbeat: Callable[[], None]) -> None:
        self._run, self._heartbeat = run, heartbeat
        self._running: dict[PrefectFuture[Result], _Work] = {}
        self._done: dict[Piece, State[Any]] = {}
        self._scan: list[State[Any]] = []
        self._last: list[State[Any]] = []
        self._tasks: dict[str, list[State[Any]]] = {}  # by step
        self._cached: dict[str, State[Any]] = {}
        self._fits: dict[str, State[Any]] = {}
        self.started = 0

    def rows_done(self, step: str) -> int:
        results = self._run.result, *(work.result for work in self._running.values())
        return sum(result.counts[step] for result in results)

    def scan(self, body: Callable[[], object]) -> None:
        self._scan = [self._call("scan", titles.scan(self._run.job.name), body, [])]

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
            if reused and node.name not in self._tasks and not self.rows_done(node.name):
                title, above = titles.cached(node.name, reused), self._edges(node, [])
                state = self._call(node.step.kind, title, lambda: None, above, "Cached")
                self._cached[node.name], self._tasks[node.name] = state, [state]

    def spot_check(self, executor: Executor, rows: Rows) -> None:
        self._work_off(executor, [_Work("check", Piece(rows))])

    def compute(self, executor: Executor, steps: list[StepPlan]) -> None:
        """Fit what needs it, then take each partition through the steps."""
        for rows in (step.fitted_on for step in steps if step.lacks_fit and step.fitted_on):
            self._work_off(executor, [fit := _Work("fit", Piece(rows))])
            self._fits[rows.node.name] = self._done.pop(fit.piece)
            if not self._run.job.store.catalog.has_state(*rows.node.address):
                return  # the fit met rejected rows; the next plan has its new key
        missing = [step.missing for step in steps if step.node.stores_rows or step.node.needs.view]
        self._work_off(executor, [_Work("compute", p) for p in pieces(missing, executor.slots)])
        self._done.clear()

    def _work_off(self, executor: Executor, waiting: list[_Work]) -> None:
        running, stop = self._running, self._run.stop
        ended: queue.SimpleQueue[PrefectFuture[Any]] = queue.SimpleQueue()
        try:
            while waiting or running:
                while work := self._next(executor, waiting):
                    waiting.remove(work)
                    running[future := self._submit(executor, work)] = work
                    threading.Thread(target=_await, args=(future, ended), daemon=True).start()
                with suppress(queue.Empty):
                    self._note(ended.get(timeout=0.1))
                self._heartbeat()
                if stop.is_set():
                    raise CancelledError("The run was cancelled; finished work is kept.")
        except BaseException:
            stop.set()
            if executor.is_in_process:  # let them store what they have
                for future, work in running.items():
                    future.wait()
                    self._run.result.merge(work.result)
            running.clear()
            raise

    def _next(self, executor: Executor, waiting: list[_Work]) -> _Work | None:
        if not waiting or len(self._running) >= executor.slots:
            return None
        busy = [work.node for work in self._running.values()]
        ready = (work for work in waiting if all(map(self._done.__contains__, work.piece.after)))
        return next((work for work in ready if executor.allows(work.node, busy)), None)

    def _submit(self, executor: Executor, work: _Work) -> PrefectFuture[Result]:
        rows, node = work.piece.rows, work.node
        after = self._edges(node, work.piece.after, from_all=work.action == "fit")
        if work.action == "compute":
            if node.name in self._fits:
                after = [*map(self._done.__getitem__, work.piece.after), self._fits[node.name]]
            for above in node.aligned[1:]:  # the tasks before it may have rejected some
                if above.needs.rows == "map" and (keys := self._run.result.rejected.get(above.key)):
                    rows = rows[~contains(as_keys(keys), rows.keys(above))]
        self.started += 1
        return executor.submit(self._run.task(work.action, rows), work.result, work.title, after)

    def _note(self, future: PrefectFuture[Result]) -> None:
        name = (work := self._running[future]).node.name
        try:
            result = future.result(raise_on_failure=False)
        except Exception as error:  # the task's own failures come as its state
            raise TensorprepError(
                f"A task of '{name}' was lost: {error!r}. Finished work is kept; run again."
            ) from error
        _require_success(state := future.state)
        del self._running[future]
        self._run.result.merge(result)
        self._done[work.piece] = state
        self._tasks.setdefault(name, []).append(state)

    def _edges(self, node: Node, after: list[Piece], *, from_all: bool = False) -> list[State[Any]]:
        """For each input, the tasks that computed these rows of it, or else any that it has."""
        found: list[State[Any]] = []
        for above in (given.node for given in node.inputs):
            own = [self._done[piece] for piece in after if piece.rows.node is above]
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
        above: list[State[Any]],
        ending: str = "Completed",
    ) -> State[Any]:
        self.started += 1
        state: State[Any] = prefect_tasks.task(kind, title, ending)(
            body, wait_for=list(above), return_state=True
        )
        _require_success(state)
        return state


def _await(future: PrefectFuture[Any], ended: queue.SimpleQueue[PrefectFuture[Any]]) -> None:
    """In a thread: Prefect's timeouts use a signal that can strike inside a lock."""
    with suppress(BaseException):  # asking for its result raises this again
        future.wait()
    ended.put(future)


def _require_success(state: State[Any]) -> None:
    if not state.is_completed():
        error = (
            state.data
            if isinstance(state.data, BaseException)
            else state.result(raise_on_failure=False)
        )
        raise error if isinstance(error, BaseException) else TensorprepError(str(state.message))
