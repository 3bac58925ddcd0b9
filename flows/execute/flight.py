"""Keep an executor's slots filled with tasks, and watch over them until all have ended."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from prefect import State
from prefect.futures import PrefectFuture

from tensorprep.errors import CancelledError, TensorprepError
from tensorprep.flows.execute.executor import Errand, Executor
from tensorprep.flows.execute.state import RunState
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result


@dataclass(eq=False)
class Work:
    """`start` gives its errand, and the tasks to show above it, once those `after` have ended."""

    name: str
    start: Callable[[], tuple[Errand, list[State[Any]]]]
    node: Node | None = None
    after: Sequence["Work"] = ()
    result: Result = field(default_factory=Result)
    state: State[Any] | None = None  # once it has succeeded


class Flight:
    def __init__(self, run: RunState, heartbeat: Callable[[], None]) -> None:
        self._run, self._heartbeat = run, heartbeat
        self._running: dict[PrefectFuture[Result], Work] = {}
        self.started = 0

    def rows_done(self, step: str) -> int:
        results = self._run.result, *(work.result for work in self._running.values())
        return sum(result.counts[step] for result in results)

    def work_off(
        self, executor: Executor, works: Sequence[Work], ended_well: Callable[[Work], None]
    ) -> None:
        running, stop, waiting = self._running, self._run.stop, list(works)
        ended: queue.SimpleQueue[PrefectFuture[Any]] = queue.SimpleQueue()
        try:
            while waiting or running:
                while work := self._next(executor, waiting):
                    waiting.remove(work)
                    errand, above = work.start()
                    self.started += 1
                    running[future := executor.submit(errand, work.result, above)] = work
                    threading.Thread(target=_await, args=(future, ended), daemon=True).start()
                with suppress(queue.Empty):
                    self._note(ended.get(timeout=0.1), ended_well)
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

    def _next(self, executor: Executor, waiting: list[Work]) -> Work | None:
        if not waiting or len(self._running) >= executor.slots:
            return None
        busy = [work.node for work in self._running.values() if work.node]
        ready = (work for work in waiting if all(other.state for other in work.after))
        return next((w for w in ready if not w.node or executor.allows(w.node, busy)), None)

    def _note(self, future: PrefectFuture[Result], ended_well: Callable[[Work], None]) -> None:
        work = self._running[future]
        try:
            result = future.result(raise_on_failure=False)
        except Exception as error:  # the task's own failures come as its state
            raise TensorprepError(
                f"A task of '{work.name}' was lost: {error!r}. Finished work is kept; run again."
            ) from error
        require_success(state := future.state)
        del self._running[future]
        self._run.result.merge(result)
        work.result, work.state = result, state
        ended_well(work)
        result.keys.clear()  # the state holds on to it, and the run's result has them


def _await(future: PrefectFuture[Any], ended: queue.SimpleQueue[PrefectFuture[Any]]) -> None:
    """In a thread: Prefect's timeouts use a signal that can strike inside a lock."""
    with suppress(BaseException):  # asking for its result raises this again
        future.wait()
    ended.put(future)


def require_success(state: State[Any]) -> None:
    if not state.is_completed():
        error = (
            state.data
            if isinstance(state.data, BaseException)
            else state.result(raise_on_failure=False)
        )
        raise error if isinstance(error, BaseException) else TensorprepError(str(state.message))
