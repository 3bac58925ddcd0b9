"""Run tasks on a Prefect task runner."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import prefect
from prefect.client.schemas.objects import RunInput, TaskRunResult
from prefect.futures import PrefectConcurrentFuture, PrefectFuture
from prefect.task_engine import run_task_sync
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tensorprep.storage.backend.files import Place
from tensorprep.tasks import dag
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Task


class Errand(NamedTuple):
    """A Prefect task for a worker."""

    kind: str
    title: str
    body: Callable[[Result], Result]
    device: str = "cpu"


class Executor:
    """With the run's `lease`, it takes the runner's workers to be other processes."""

    def __init__(
        self,
        runner: TaskRunner[Any],
        slots: int,
        lease: Place | None = None,
        *,
        branches_only: bool = False,
    ) -> None:
        self._runner, self._slots, self._lease = runner, slots, lease
        self.is_in_process, self._branches_only = lease is None, branches_only

    @property
    def slots(self) -> int:
        """How many tasks to have in flight."""
        return self._slots

    @property
    def sharing(self) -> int:
        """How many tasks may run on one machine at once."""
        return self.slots

    def allows(self, node: Node, running: Iterable[Node]) -> bool:
        """Whether a task of the node may start beside those, if a slot is free."""
        are_related = (node in other.lineage or other in node.lineage for other in running)
        return not (self._branches_only and any(are_related))

    def ready(self, task: Task) -> Task:
        """To be sent to a worker."""
        return task.detached(self.sharing, self._lease) if self._lease else task

    def submit(
        self, errand: Errand, result: Result, after: list[prefect.State[Any]]
    ) -> PrefectFuture[Result]:
        """The future gives `result`, filled in; or a copy of it, from another process."""
        # For the UI's graph. These tasks have ended, and not every runner can wait for a state.
        edges: set[RunInput] = {TaskRunResult(id=s.state_details.task_run_id) for s in after}
        wrapper, body = dag.task(errand.kind, errand.title), partial(errand.body, result)
        return self._start(errand, wrapper, {"body": body}, {"body": edges})

    def new_trouble(self) -> str | None:
        """Asked often while tasks are in flight. It raises once there is no hope for them."""
        return None

    def _start(
        self,
        errand: Errand,
        wrapper: prefect.Task[..., Any],
        parameters: dict[str, Any],
        edges: Any,
    ) -> PrefectFuture[Result]:
        future: PrefectFuture[Result] = self._runner.submit(wrapper, parameters, None, edges)
        return future


class InlineExecutor(Executor):
    """Runs each task on the caller's thread, where a debugger is."""

    def __init__(self) -> None:
        super().__init__(ThreadPoolTaskRunner(), 1)

    def _start(
        self,
        errand: Errand,
        wrapper: prefect.Task[..., Any],
        parameters: dict[str, Any],
        edges: Any,
    ) -> PrefectFuture[Result]:
        ended: Future[Any] = Future()
        own_id = uuid4()
        ended.set_result(
            run_task_sync(wrapper, own_id, None, parameters, None, "state", dependencies=edges)
        )
        return PrefectConcurrentFuture(own_id, ended)
