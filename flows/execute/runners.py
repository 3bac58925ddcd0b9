"""Start the executor that a job's `runner` asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tensorprep.flows.execute.executor import Executor, InlineExecutor
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.server.connection import shared_with_process
from tensorprep.flows.spec.runner import DaskSpec

_LOCAL_SLOTS, _MOST_SLOTS = 2, 8


@contextmanager
def start_executor(run: RunState) -> Iterator[Executor]:
    given = run.job.runner
    if run.job.options.debug:
        yield InlineExecutor()
        return
    if given is None:
        # An accelerator works while the next rows are decoded. On a CPU one task can use all
        # cores, so only another branch runs beside it.
        graph = run.graph_if_built or run.guess
        is_on_cpu = all(run.device_for(node) == "cpu" for node in (graph.nodes if graph else ()))
        threads: TaskRunner[Any] = ThreadPoolTaskRunner(max_workers=_LOCAL_SLOTS)
        with threads:
            yield Executor(threads, _LOCAL_SLOTS, branches_only=is_on_cpu)
        return
    assert run.lease
    run.lease.hold(["workers"])  # they look for its file, and may start before any plan
    if isinstance(given, DaskSpec) or type(given).__name__ == "DaskTaskRunner":
        from tensorprep.flows.execute.dask import start_dask

        with start_dask(given, run.lease.path) as executor:
            yield executor
    else:
        with shared_with_process(), given.duplicate() as runner:
            slots = min(getattr(runner, "_max_workers", None) or _MOST_SLOTS, _MOST_SLOTS)
            yield Executor(runner, slots, run.lease.path)
