"""Who computes the shards: threads of this process, or any Prefect task runner."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from prefect import State, Task
from prefect.client.schemas.objects import RunInput, TaskRunResult
from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tensorprep.flows.server.connection import shared_with_process
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.runner import DaskSpec
from tensorprep.tasks.compute import without_rejected
from tensorprep.tasks.parcel import Parcel, own_part
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.work import Context, Work

Function: TypeAlias = Callable[[Context, Work], None]

_USUAL_SLOTS = 8


class Crew:
    """Threads of this process, which share the run's ledger and so can be stopped."""

    is_here = True

    def __init__(self, runner: TaskRunner[Any], slots: int) -> None:
        self.runner, self._slots = runner, slots

    @property
    def slots(self) -> int:
        """How many tasks to have in flight."""
        return self._slots

    def new_trouble(self) -> str | None:
        """Asked often while tasks are in flight. It raises once there is no hope for them."""
        return None

    def body(self, function: Function, context: Context, work: Work) -> Callable[[], object]:
        return partial(function, context, work)

    def submit(
        self, node: Node, task: Task[..., Any], parameters: dict[str, Any], above: list[Any]
    ) -> PrefectFuture[Any]:
        future: PrefectFuture[Any] = self.runner.submit(task, parameters, None, edges(above))
        return future


class DistantCrew(Crew):
    is_here = False

    def __init__(self, runner: TaskRunner[Any], job: Job) -> None:
        slots = getattr(runner, "_max_workers", None) or _USUAL_SLOTS
        super().__init__(runner, min(slots, _USUAL_SLOTS))
        self._job = job

    @property
    def sharing(self) -> int:
        return self.slots

    def body(self, function: Function, context: Context, work: Work) -> Callable[[], object]:
        job = self._job
        assert job.lease
        for node in work.node.lineage():
            if node.code:
                node.code.__getstate__()  # fails here, with its own message
        scan, work = own_part(context.scan, without_rejected(context, work))
        device, threads = job.options.device, job.options.workers
        places = str(job.store.root), job.lease.path
        return Parcel(
            function, work, scan, *places, device, threads, self.sharing, context.flow_run_id
        )


def edges(above: list[State[Any]]) -> dict[str, set[RunInput]]:
    """For the UI's graph. These tasks have ended, and not every runner can wait for a state."""
    return {"body": {TaskRunResult(id=state.state_details.task_run_id) for state in above}}


@contextmanager
def hired(job: Job, context: Context) -> Iterator[Crew]:
    if job.runner is None:
        # On a CPU one task has all cores. An accelerator works while the next shard is decoded.
        slots = 1 if context.device.type == "cpu" else 2
        threads: TaskRunner[Any] = ThreadPoolTaskRunner(max_workers=slots)
        with threads:
            yield Crew(threads, slots)
    elif isinstance(job.runner, DaskSpec) or type(job.runner).__name__ == "DaskTaskRunner":
        from tensorprep.flows.execute.dask import dask_crew

        with dask_crew(job) as crew:
            yield crew
    else:
        with shared_with_process(), job.runner.duplicate() as runner:
            yield DistantCrew(runner, job)
