"""Run tasks in other processes, through a Prefect task runner."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import prefect
from prefect.client.schemas.objects import RunInput, TaskRunResult
from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner

from tensorprep.errors import TensorprepError
from tensorprep.flows.execute.executor import RETRY_DELAYS, Errand, Executor, TaskRun
from tensorprep.flows.server.connection import shared_with_process
from tensorprep.storage.backend.files import Place
from tensorprep.tasks import dag
from tensorprep.tasks.core.task import Task

_MOST_SLOTS = 8


class RunnerExecutor(Executor):
    """Sends tasks to a runner's workers. By the run's `lease` they know that they see its store."""

    is_in_process = False

    def __init__(self, runner: TaskRunner[Any], lease: Place) -> None:
        self._runner, self._lease = runner, lease

    @property
    def slots(self) -> int:
        # Prefect's runners have no public name for their size.
        return min(getattr(self._runner, "_max_workers", None) or _MOST_SLOTS, _MOST_SLOTS)

    @property
    def sharing(self) -> int:
        """The number of tasks that may run on one machine at once."""
        return self.slots

    def ready(self, task: Task) -> Task:
        return task.detached(self.sharing, self._lease)

    def submit(self, errand: Errand) -> Future[TaskRun]:
        # The edges are only for the UI. Those tasks have ended, and not every runner can wait
        # for a state.
        ids = (task_run.state.state_details.task_run_id for task_run in errand.above)
        edges: set[RunInput] = {TaskRunResult(id=task_run_id) for task_run_id in ids}
        started = self._start(errand, prefect_task(errand), {"work": errand.work}, {"work": edges})
        ended: Future[TaskRun] = Future()
        # A thread waits for it, since Prefect's timeouts use a signal that can strike in a lock.
        waiting = _await, errand, started, ended
        threading.Thread(target=copy_context().run, args=waiting, daemon=True).start()
        return ended

    def _start(
        self, errand: Errand, task: prefect.Task[..., Any], parameters: dict[str, Any], edges: Any
    ) -> PrefectFuture[Any]:
        future: PrefectFuture[Any] = self._runner.submit(task, parameters, None, edges)
        return future


@contextmanager
def start_runner(given: TaskRunner[Any], lease: Place) -> Iterator[RunnerExecutor]:
    with shared_with_process(), given.duplicate() as runner:
        yield RunnerExecutor(runner, lease)


def prefect_task(errand: Errand) -> prefect.Task[..., Any]:
    return dag.task_for(errand.kind, errand.title, RETRY_DELAYS)


def task_run_of(errand: Errand, state: prefect.State[Any]) -> TaskRun:
    """Return the node of a task that ended in `state`, or raise the error that it failed with."""
    is_error = isinstance(state.data, BaseException)
    outcome = state.data if is_error else state.result(raise_on_failure=False)
    if state.is_completed():
        return errand.done(outcome, state)
    raise outcome if isinstance(outcome, BaseException) else TensorprepError(str(state.message))


def _await(errand: Errand, started: PrefectFuture[Any], ended: Future[TaskRun]) -> None:
    try:
        ended.set_result(task_run_of(errand, _final_state(errand, started)))
    except BaseException as error:
        ended.set_exception(error)


def _final_state(errand: Errand, started: PrefectFuture[Any]) -> prefect.State[Any]:
    try:
        started.result(raise_on_failure=False)
    except Exception as error:  # the task's own failures come as its state
        raise TensorprepError(
            f"The task '{errand.title}' was lost: {error!r}. Finished work is kept; run again."
        ) from error
    return started.state
