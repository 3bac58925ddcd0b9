"""Submit a plan's work as Prefect tasks, and watch over them."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from prefect import State
from prefect.futures import PrefectFuture

from tensorprep.errors import CancelledError, TensorprepError, counted
from tensorprep.flows.execute.executor import Crew, Function
from tensorprep.flows.plan.fits import training_work
from tensorprep.flows.plan.partitions import shards
from tensorprep.flows.plan.planner import Plan, StepPlan
from tensorprep.tasks import prefect_tasks
from tensorprep.tasks.compute import compute_rows, fit_params
from tensorprep.tasks.ledger import Ledger, Receipt
from tensorprep.tasks.spot_check import check_rows
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.work import Context, Work


@dataclass
class _Chain:
    """Tasks that follow one another: a shard's way through the steps, or a single fit."""

    function: Function
    title: str
    works: deque[Work]
    done: dict[str, State[Any]] = field(default_factory=dict)  # by step


class Dispatcher:
    def __init__(self, ledger: Ledger, heartbeat: Callable[[], None]) -> None:
        self._ledger, self._heartbeat = ledger, heartbeat
        self._scan: list[State[Any]] = []
        self._last: list[State[Any]] = []
        self._tasks: dict[str, list[State[Any]]] = {}  # by step
        self._cached: dict[str, State[Any]] = {}
        self._fits: dict[str, State[Any]] = {}
        self.started = 0

    def scan(self, title: str, body: Callable[[], object]) -> None:
        self._scan = [self._call("scan", title, body, [])]

    def finish(self, title: str, body: Callable[[], object], plan: Plan) -> None:
        """Run the task that builds the loaders, below each step that no other step reads."""
        read = {step.node.parent.name for step in plan.steps.values() if step.node.parent}
        leaves = [task for name in plan.steps.keys() - read for task in self._tasks.get(name, [])]
        self._last = [self._call("loaders", title, body, leaves or self._scan)]

    def report(self, title: str, body: Callable[[], object], ending: str) -> None:
        self._call("report", title, body, self._last, ending)

    def show_cached(self, steps: list[StepPlan]) -> None:
        """One task for all of a step's reused rows."""
        for step in steps:
            node, reused = step.node, step.distinct - len(step.missing)
            # A step with `keep: false` has no task of its own to show that it has just run.
            if reused and node.name not in self._tasks and not self._ledger.progress[node.name]:
                title = f"{node.name}: {counted(reused, 'row')} cached"
                state = self._call(
                    node.kind, title, lambda: None, self._cached_above(node), "Cached"
                )
                self._cached[node.name], self._tasks[node.name] = state, [state]

    def spot_check(self, crew: Crew, context: Context, work: Work) -> None:
        self._run(crew, context, [_Chain(check_rows, ": spot check of", deque([work]))])

    def compute(self, crew: Crew, context: Context, plan: Plan, steps: list[StepPlan]) -> None:
        """Fit what needs it, then take each shard through the steps."""
        for step in steps:
            if step.lacks_params and (node := step.node).fit:
                work = training_work(node, plan.source, plan.accepted)
                self._run(crew, context, [fit := _Chain(fit_params, ": fit on", deque([work]))])
                self._fits |= fit.done
                if not context.store.catalog.sound(node.kind, node.key, "params"):
                    return  # the fit met rejected rows; the next plan has its new key
        works = [step.missing for step in steps if step.node.keep or step.node.view]
        divided = shards(works, decodes=context.scan.modality == "images", slots=crew.slots)
        titles = (f" {number}/{len(divided)}:" for number in range(1, len(divided) + 1))
        self._run(
            crew,
            context,
            (_Chain(compute_rows, t, deque(s)) for t, s in zip(titles, divided, strict=True)),
        )

    def _run(self, crew: Crew, context: Context, chains: Iterable[_Chain]) -> None:
        """A chain's next task is made only then: it has to know which rows were rejected."""
        waiting = deque(chains)
        running: dict[PrefectFuture[Any], _Chain] = {}
        ended: queue.SimpleQueue[PrefectFuture[Any]] = queue.SimpleQueue()
        try:
            while waiting or running:
                while waiting and len(running) < crew.slots:
                    future = self._submit(crew, context, chain := waiting.popleft())
                    running[future] = chain
                    threading.Thread(target=_await, args=(future, ended), daemon=True).start()
                with suppress(queue.Empty):
                    chain = running.pop(future := ended.get(timeout=0.1))
                    self._note(chain, future)
                    if chain.works:
                        waiting.appendleft(chain)
                self._heartbeat()
                if self._ledger.stop.is_set():
                    raise CancelledError("The run was cancelled; finished work is kept.")
        except BaseException:
            self._ledger.stop.set()
            for future in running if crew.is_here else ():  # let them store what they have
                future.wait()
            raise

    def _submit(self, crew: Crew, context: Context, chain: _Chain) -> PrefectFuture[Any]:
        work = chain.works[0]
        node, names = work.node, [node.name for node in work.node.lineage()]
        if chain.function is fit_params:
            above = next((self._tasks[name] for name in names if name in self._tasks), [])
        else:
            above = [chain.done[name] for name in names if name in chain.done][:1]
            above += [self._fits[node.name]] if node.name in self._fits else []
        task = prefect_tasks.task(
            node.kind, f"{node.name}{chain.title} {counted(len(work), 'row')}"
        )
        self.started += 1
        body = crew.body(chain.function, context, work)
        return crew.submit(node, task, {"body": body}, list(above or self._cached_above(node)))

    def _note(self, chain: _Chain, future: PrefectFuture[Any]) -> None:
        name = chain.works.popleft().node.name
        try:
            result = future.result(raise_on_failure=False)
        except Exception as error:  # the task's own failures come as its state
            raise TensorprepError(
                f"A task of '{name}' was lost: {error!r}. Finished work is kept; run again."
            ) from error
        _require_success(state := future.state)
        if isinstance(result, Receipt):
            self._ledger.absorb(result)
        chain.done[name] = state
        self._tasks.setdefault(name, []).append(chain.done[name])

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
