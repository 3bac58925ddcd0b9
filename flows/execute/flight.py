"""Start a run's tasks, keep an executor's slots filled, and watch over them until they end."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from rich.console import Console

from tensorprep.errors import CancelledError, SourceChangedError, TransientError
from tensorprep.flows.execute.engine import Engine, NeedsPrefect
from tensorprep.flows.execute.executor import Errand, Executor, TaskRun
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.terminal import make_console, say
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result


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
        self.progress = Progress(self._rows_done, bars)

    def executor(self) -> Executor:
        """Return the executor. It starts only once there is work, since a cluster may be slow."""
        if self._executor is None:
            self._executor = self._resources.enter_context(self._engine.start_executor())
        return self._executor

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
                while work := self._next(executor, waiting):
                    waiting.remove(work)
                    errand = work.start(work.result)
                    self._engine.started += 1
                    running[future := executor.submit(errand)] = work
                    future.add_done_callback(ended.put)
                with suppress(queue.Empty):
                    self._note(ended.get(timeout=0.1), ended_well)
                self._beat(executor)
                if stop.is_set():
                    raise CancelledError("The run was cancelled; finished work is kept.")
        except BaseException as error:
            self._abandon(executor)
            if isinstance(
                error, SourceChangedError | TransientError | NeedsPrefect
            ):  # the run goes on
                stop.clear()
            raise
        return [work.task_run for work in works if work.task_run]

    def _next(self, executor: Executor, waiting: list[Work]) -> Work | None:
        if not waiting or len(self._running) >= executor.slots:
            return None
        busy = [work.node for work in self._running.values() if work.node]
        ready = (work for work in waiting if all(other.task_run for other in work.after))
        return next((w for w in ready if not w.node or executor.allows(w.node, busy)), None)

    def _note(self, future: Future[TaskRun], ended_well: Callable[[Work], None]) -> None:
        task_run = future.result()
        self._engine.graph.append(task_run)
        work = self._running.pop(future)
        work.task_run, work.result = task_run, task_run.result  # a copy, from another process
        self._run.result.merge(work.result)
        ended_well(work)
        work.result.keys.clear()  # the graph would keep them alive, and the run's result has them

    def _abandon(self, executor: Executor) -> None:
        """Stop the tasks of this process, and count the rows that they have stored."""
        self._run.stop.set()
        if executor.is_in_process:
            wait(self._running)
            for work in self._running.values():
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
