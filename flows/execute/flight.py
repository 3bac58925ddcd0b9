"""Start a run's tasks, keep an executor's slots filled, and watch over them until they end."""

import queue
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property

from rich.console import Console

from tensorprep.errors import CancelledError, SourceChangedError, TransientError, counted
from tensorprep.flows.execute.engine import Engine, NeedsPrefect
from tensorprep.flows.execute.executor import Errand, Executor, TaskRun, ThreadExecutor
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.terminal import make_console, say
from tensorprep.flows.plan.overlap import may_overlap
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result

_EXTERNAL_STEPS_AT_ONCE = 16


@dataclass(eq=False)
class Work:
    """A task that waits for a slot, and for the works that it comes `after`.

    `start` then makes its errand, whose function fills the given result in and returns it.
    """

    start: Callable[[Result], Errand]
    node: Node | None = None
    after: Sequence["Work"] = ()
    result: Result = field(default_factory=Result)
    task_run: TaskRun | None = None  # once it has succeeded


class Flight:
    """Every task of a run starts here: by `call` on this thread, or by `work_off` on workers."""

    def __init__(self, engine: Engine, console: Console) -> None:
        self._engine, self._run, self._console = engine, engine.run, console
        self._running: dict[Future[TaskRun], Work] = {}
        self._executor: Executor | None = None
        self._resources = ExitStack()
        is_debugging = self._run.job.options.debug  # bars would draw over the debugger's prompt
        bars = make_console(quiet=True) if is_debugging else console
        self.progress = Progress(self._rows_done, self._run.budget.tallies, bars)

    def executor(self, node: Node | None = None) -> Executor:
        """Return the executor. It starts only once there is work, since a cluster may be slow.

        An external step has one in this process, where its limits and its keys are. It mostly
        waits, so it takes no other task's slot.
        """
        if node and node.needs.external and not self._run.job.options.debug:
            return self._for_calls
        if self._executor is None:
            self._executor = self._resources.enter_context(self._engine.start_executor())
        return self._executor

    @cached_property
    def _for_calls(self) -> Executor:
        threads = ThreadExecutor(self._engine.call, lambda: False, _EXTERNAL_STEPS_AT_ONCE)
        return self._resources.enter_context(closing(threads))

    def close(self) -> None:
        self._resources.close()

    def call(self, errand: Errand) -> TaskRun:
        self._engine.started += 1
        self._engine.graph.append(task_run := self._engine.call(errand))
        return task_run

    def work_off(
        self,
        works: Sequence[Work],
        ended_well: Callable[[Work], None] = lambda _: None,
        *,
        is_resumable: bool = False,
    ) -> list[TaskRun]:
        """Run all works on the executor, and return their tasks. One failure stops the others.

        A flow may take over before the first starts, and if the work `is_resumable`, at any time.
        """
        executor, running, stop, waiting = self.executor(), self._running, self._run.stop, [*works]
        ended: queue.SimpleQueue[Future[TaskRun]] = queue.SimpleQueue()
        try:
            while waiting or running:
                if (is_resumable or len(waiting) == len(works)) and self._engine.is_relieved():
                    raise NeedsPrefect
                while work := self._next(waiting):
                    waiting.remove(work)
                    errand = work.start(work.result)
                    self._engine.started += 1
                    running[future := self.executor(work.node).submit(errand)] = work
                    future.add_done_callback(ended.put)
                with suppress(queue.Empty):
                    self._note(ended.get(timeout=0.1), ended_well)
                self._beat(executor)
                if stop.is_set():
                    raise CancelledError("The run was cancelled; finished work is kept.")
        except BaseException as error:
            goes_on = isinstance(error, SourceChangedError | TransientError | NeedsPrefect)
            if not goes_on and (
                calls := sum(t.in_flight for t in self._run.budget.tallies.values())
            ):
                say(
                    self._console, f"Waiting for the answers of {counted(calls, 'call')} in flight."
                )
            self._abandon()
            if goes_on:
                stop.clear()
            raise
        return [work.task_run for work in works if work.task_run]

    def _next(self, waiting: list[Work]) -> Work | None:
        busy = defaultdict[Executor, list[Node | None]](list)
        for work in self._running.values():
            busy[self.executor(work.node)].append(work.node)
        here = [n for on, nodes in busy.items() if on.is_in_process for n in nodes if n]

        @cache
        def has_room(executor: Executor) -> bool:
            return len(busy[executor]) < executor.slots

        @cache
        def may_start(node: Node | None) -> bool:
            if not has_room(executor := self.executor(node)) or not node:
                return has_room(executor)
            is_safe = not executor.is_in_process or all(may_overlap(node, other) for other in here)
            return is_safe and executor.allows(node, filter(None, busy[executor]))

        ready = (w for w in waiting if may_start(w.node) and all(o.task_run for o in w.after))
        return next(ready, None)

    def _note(self, future: Future[TaskRun], ended_well: Callable[[Work], None]) -> None:
        task_run = future.result()
        self._engine.graph.append(task_run)
        work = self._running.pop(future)
        work.task_run, work.result = task_run, task_run.result  # a copy, from another process
        self._run.result.merge(work.result)
        ended_well(work)
        work.result.keys.clear()  # the graph would keep them alive, and the run's result has them

    def _abandon(self) -> None:
        """Stop the tasks of this process, and count the rows that they have stored."""
        self._run.stop.set()
        here = {f: w for f, w in self._running.items() if self.executor(w.node).is_in_process}
        wait(here)
        for work in here.values():
            self._run.result.merge(work.result)
        self._running.clear()

    def _beat(self, executor: Executor) -> None:
        self.progress.show()
        self._engine.beat(self.progress)
        if trouble := executor.new_trouble():
            say(self._console, trouble, "yellow")
            self._engine.warn(trouble)

    def _rows_done(self, step: str) -> int:
        results = self._run.result, *(work.result for work in self._running.values())
        return sum(result.counts[step] for result in results)
