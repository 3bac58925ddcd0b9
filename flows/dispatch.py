"""Submit a plan's work as Prefect tasks, and watch over them."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from prefect import State
from prefect.futures import PrefectFuture

from tensorprep.errors import CancelledError, TensorprepError, counted
from tensorprep.flows.fitting import training_work
from tensorprep.flows.planner import Plan, StepPlan
from tensorprep.flows.shards import shards
from tensorprep.tasks import prefect_tasks
from tensorprep.tasks.compute import compute_rows, fit_params
from tensorprep.tasks.ledger import Ledger
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.work import Context

_Upstream = PrefectFuture[Any] | State[Any]


class Dispatcher:
    def __init__(self, ledger: Ledger, heartbeat: Callable[[], None]) -> None:
        self._ledger, self._heartbeat = ledger, heartbeat
        self._scan: list[_Upstream] = []
        self._tasks: dict[str, list[_Upstream]] = {}  # by step
        self._cached: dict[str, _Upstream] = {}
        self._running: list[tuple[PrefectFuture[Any], threading.Event]] = []
        self.started = 0

    def scan(self, title: str, body: Callable[[], object]) -> None:
        self._scan = [self._call("scan", title, body, [])]

    def finish(self, title: str, body: Callable[[], object], plan: Plan) -> None:
        """Run the last task, below each step that no other step reads."""
        read = {step.node.parent.name for step in plan.steps.values() if step.node.parent}
        leaves = [task for name in plan.steps.keys() - read for task in self._tasks.get(name, [])]
        self._call("loaders", title, body, leaves or self._scan)

    def show_cached(self, steps: list[StepPlan]) -> None:
        """One task for all of a step's reused rows."""
        for step in steps:
            node, reused = step.node, step.distinct - len(step.missing)
            if reused and node.name not in self._tasks:
                title = f"{node.name}: {counted(reused, 'row')} cached"
                state = self._call(
                    node.kind, title, lambda: None, self._cached_above(node), "Cached"
                )
                self._cached[node.name], self._tasks[node.name] = state, [state]

    def compute(self, context: Context, plan: Plan, steps: list[StepPlan]) -> None:
        """Fit what needs it, then take each shard through the steps."""
        fits: dict[str, _Upstream] = {}
        for step in steps:
            if step.lacks_params and (node := step.node).fit:
                work = training_work(node, plan.source, plan.accepted)
                title = f"{node.name}: fit on {counted(len(work), 'row')}"
                inputs = [self._tasks[n.name] for n in node.lineage() if n.name in self._tasks]
                body = partial(fit_params, context, work)
                fits[node.name] = self._submit(node, title, body, (inputs or [self._scan])[0])
                self._wait_until(0)
                if not context.store.catalog.sound(node.kind, node.key, "params"):
                    return  # the fit met rejected rows; the next plan has its new key
        works = [step.missing for step in steps if step.node.keep or step.node.view]
        divided = shards(works, decodes=context.scan.modality == "images")
        # On a CPU one task has all cores. An accelerator works while the next shard is decoded.
        overlap = len(works) if context.device.type != "cpu" else 0
        for number, shard in enumerate(divided, 1):
            own: dict[str, _Upstream] = {}
            for work in shard:
                node = work.node
                above = [own[n.name] for n in node.lineage() if n.name in own][:1]
                above += [fits[node.name]] if node.name in fits else []
                title = f"{node.name} {number}/{len(divided)}: {counted(len(work), 'row')}"
                body = partial(compute_rows, context, work)
                own[node.name] = self._submit(node, title, body, above or self._cached_above(node))
                self._wait_until(overlap)
        self._wait_until(0)

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        """After a failure, let the running tasks store what they have, and end."""
        if failure:
            self._ledger.stop.set()
            for _future, ended in self._running:
                ended.wait()
            self._running = []

    def _cached_above(self, node: Node) -> list[_Upstream]:
        above = [n.name for n in node.lineage() if n is not node and n.name in self._cached]
        return [self._cached[above[0]]] if above else self._scan

    def _submit(
        self, node: Node, title: str, body: Callable[[], None], above: list[_Upstream]
    ) -> PrefectFuture[Any]:
        task = prefect_tasks.task(node.kind, title)
        future: PrefectFuture[Any] = task.submit(body, wait_for=list(above), return_state=False)
        self.started += 1
        # Prefect's own wait() times out by a signal, which can strike inside a lock.
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())
        self._running.append((future, ended))
        self._tasks.setdefault(node.name, []).append(future)
        return future

    def _call(
        self,
        kind: str,
        title: str,
        body: Callable[[], object],
        above: list[_Upstream],
        ending: str = "Completed",
    ) -> State[Any]:
        self.started += 1
        state: State[Any] = prefect_tasks.task(kind, title, ending)(
            body, wait_for=list(above), return_state=True
        )
        _require_success(state)
        return state

    def _wait_until(self, still_running: int) -> None:
        while len(self._running) > still_running:
            if self._running[0][1].wait(0.1):
                future, _ = self._running.pop(0)
                future.wait()
                _require_success(future.state)
            self._heartbeat()
            if self._ledger.stop.is_set():
                raise CancelledError("The run was cancelled; finished work is kept.")


def _require_success(state: State[Any]) -> None:
    if not state.is_completed():
        error = (
            state.data
            if isinstance(state.data, BaseException)
            else state.result(raise_on_failure=False)
        )
        raise error if isinstance(error, BaseException) else TensorprepError(str(state.message))
