"""Submit a plan's work as Prefect tasks, and watch over them."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from prefect import State
from prefect.futures import PrefectFuture

from tensorprep.errors import CancelledError, TensorprepError, counted
from tensorprep.flows.execute.executor import Executor
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.plan.fits import training_rows
from tensorprep.flows.plan.partitions import partitions
from tensorprep.flows.plan.planner import Plan, StepPlan
from tensorprep.flows.plan.rejections import remember_rejections
from tensorprep.storage.keys import as_keys, find
from tensorprep.tasks import prefect_tasks
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Task


@dataclass
class _Chain:
    """Tasks that follow one another: a partition's way through the steps, or a single task."""

    title: str
    tasks: deque[Task]
    result: Result = field(default_factory=Result)  # of the task in flight
    done: dict[str, State[Any]] = field(default_factory=dict)  # by step


class Dispatcher:
    def __init__(self, run: RunState, heartbeat: Callable[[], None]) -> None:
        self._run, self._heartbeat = run, heartbeat
        self._running: dict[PrefectFuture[Result], _Chain] = {}
        self._scan: list[State[Any]] = []
        self._last: list[State[Any]] = []
        self._tasks: dict[str, list[State[Any]]] = {}  # by step
        self._cached: dict[str, State[Any]] = {}
        self._fits: dict[str, State[Any]] = {}
        self.started = 0

    def rows_done(self, step: str) -> int:
        results = self._run.result, *(chain.result for chain in self._running.values())
        return sum(result.counts[step] for result in results)

    def scan(self, title: str, body: Callable[[], object]) -> None:
        self._scan = [self._call("scan", title, body, [])]

    def finish(self, title: str, body: Callable[[], object], plan: Plan) -> None:
        """Run the task that builds the loaders, below each step that no other step reads."""
        read = {step.node.input.name for step in plan.steps.values() if step.node.input}
        leaves = [task for name in plan.steps.keys() - read for task in self._tasks.get(name, [])]
        self._last = [self._call("loaders", title, body, leaves or self._scan)]

    def report(self, title: str, body: Callable[[], object], ending: str) -> None:
        self._call("report", title, body, self._last, ending)

    def show_cached(self, steps: list[StepPlan]) -> None:
        """One task for all of a step's reused rows."""
        for step in steps:
            node, reused = step.node, step.distinct - len(step.missing)
            # A step with `keep: false` has no task of its own to show that it has just run.
            if reused and node.name not in self._tasks and not self.rows_done(node.name):
                title, above = (
                    f"{node.name}: {counted(reused, 'row')} cached",
                    self._cached_above(node),
                )
                state = self._call(node.step.kind, title, lambda: None, above, "Cached")
                self._cached[node.name], self._tasks[node.name] = state, [state]

    def spot_check(self, executor: Executor, task: Task) -> None:
        self._work_off(executor, [_Chain(": spot check of", deque([task]))])

    def compute(self, executor: Executor, plan: Plan, steps: list[StepPlan]) -> None:
        """Fit what needs it, then take each partition through the steps."""
        for node in (step.node for step in steps if step.lacks_fit):
            task = self._run.task("fit", training_rows(node, plan.graph.table, plan.accepted))
            self._work_off(executor, [fit := _Chain(": fit on", deque([task]))])
            self._fits |= fit.done
            if not task.store.catalog.has_state(*node.address):
                return  # the fit met rejected rows; the next plan has its new key
        missing = [step.missing for step in steps if step.node.keep or step.node.needs.view]
        divided = partitions(missing, executor.slots)
        tasks = (deque(self._run.task("compute", rows) for rows in part) for part in divided)
        self._work_off(
            executor, (_Chain(f" {n}/{len(divided)}:", t) for n, t in enumerate(tasks, 1))
        )

    def _work_off(self, executor: Executor, chains: Iterable[_Chain]) -> None:
        waiting, running, stop = deque(chains), self._running, self._run.stop
        ended: queue.SimpleQueue[PrefectFuture[Any]] = queue.SimpleQueue()
        try:
            while waiting or running:
                while waiting and len(running) < executor.slots:
                    future = self._submit(executor, chain := waiting.popleft())
                    running[future] = chain
                    threading.Thread(target=_await, args=(future, ended), daemon=True).start()
                with suppress(queue.Empty):
                    if (chain := self._note(ended.get(timeout=0.1))).tasks:
                        waiting.appendleft(chain)
                self._heartbeat()
                if stop.is_set():
                    raise CancelledError("The run was cancelled; finished work is kept.")
        except BaseException:
            stop.set()
            if executor.is_in_process:  # let them store what they have
                for future, chain in running.items():
                    future.wait()
                    self._absorb(chain.result)
            running.clear()
            raise

    def _submit(self, executor: Executor, chain: _Chain) -> PrefectFuture[Result]:
        task, chain.result = chain.tasks[0], Result()
        rows, node = task.rows, task.rows.node
        names = [above.name for above in node.lineage()]
        if task.action == "fit":
            after = next((self._tasks[name] for name in names if name in self._tasks), [])
        else:
            after = [chain.done[name] for name in names if name in chain.done][:1]
            after += [self._fits[node.name]] if node.name in self._fits else []
        title = f"{node.name}{chain.title} {counted(len(rows), 'row')}"
        if task.action == "compute":  # the tasks before it may have rejected some
            by_step, nodes = self._run.result.rejected, self._run.graph.nodes
            rejected = as_keys(key for other in nodes for key in by_step.get(other.key, ()))
            task = replace(task, rows=rows[find(rows.source_keys, rejected) < 0])
        self.started += 1
        return executor.submit(task, chain.result, title, list(after or self._cached_above(node)))

    def _note(self, future: PrefectFuture[Result]) -> _Chain:
        name = (chain := self._running[future]).tasks.popleft().rows.node.name
        try:
            result = future.result(raise_on_failure=False)
        except Exception as error:  # the task's own failures come as its state
            raise TensorprepError(
                f"A task of '{name}' was lost: {error!r}. Finished work is kept; run again."
            ) from error
        _require_success(state := future.state)
        del self._running[future]
        self._absorb(result)
        chain.done[name] = state
        self._tasks.setdefault(name, []).append(state)
        return chain

    def _absorb(self, result: Result) -> None:
        self._run.result.merge(result)
        remember_rejections(self._run.job.store.index, result.rejected)

    def _cached_above(self, node: Node) -> list[State[Any]]:
        above = [n.name for n in node.lineage() if n is not node and n.name in self._cached]
        return [self._cached[above[0]]] if above else self._scan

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
