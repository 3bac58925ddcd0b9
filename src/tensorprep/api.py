"""The functions behind `tp.run`, `tp.preview`, `tp.plan` and `tp.open`."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorprep.errors import DamageError, TensorprepError, UsageError

if TYPE_CHECKING:
    from torch import nn

    from tensorprep.flows.spec.job import Target
    from tensorprep.tasks.data.data import Data, Run


def run(
    target: Target,
    *,
    store: str | PathLike[str] | None = None,
    name: str | None = None,
    model: str | nn.Module | None = None,
    label: str | None = None,
    text: str | None = None,
    type: str | None = None,
    precision: str | None = None,
    device: str = "auto",
    workers: int | None = None,
    runner: Any = None,
    refit: bool = False,
    max_removed: float | None = None,
    keep_splits: bool | None = None,
    limit: int | None = None,
    debug: bool = False,
    quiet: bool = False,
) -> Run:
    """Bring a dataset up to date, computing only the rows that the store lacks.

    `target` is a data folder, a data file, a pipeline file, a `Pipeline`, or data in memory.
    Progress and the summary go to stderr unless `quiet`.
    """
    from tensorprep.flows.execute.state import RunState
    from tensorprep.flows.explain.terminal import make_console, print_summary
    from tensorprep.flows.run import run_job
    from tensorprep.flows.spec.job import Job
    from tensorprep.flows.spec.options import Options
    from tensorprep.tasks.core.runtime.tracebacks import own_traceback

    options = Options.among(locals())
    job, console = Job.of(target, options), make_console(stderr=True, quiet=quiet)
    try:
        record = run_job(state := RunState(job), console)
    except TensorprepError as error:
        if debug and own_traceback(error) and (own := error.__cause__):
            own.add_note(str(error))
            raise own from None  # for a debugger to look at afterwards
        raise
    print_summary(console, record.summary)

    from tensorprep.tasks.data.data import Run

    return Run(job.store, job.name, record, state.graph.nodes)


def preview(target: Target, rows: int = 10, **options: Any) -> Run:
    """Run a sample that is spread over the classes, with `run`'s other arguments.

    "latest" stays where it is. The full run reuses the rows, but fits its own statistics.
    """
    return run(target, limit=rows, **options)


def plan(target: Target, **options: Any) -> dict[str, Any]:
    """The summary of what `run` would compute with the same arguments, and why."""
    from tensorprep.flows.explain.summary import plan_summary
    from tensorprep.flows.plan.graph import build_graph
    from tensorprep.flows.plan.planner import make_plan
    from tensorprep.flows.spec.job import Job
    from tensorprep.flows.spec.options import Options

    job = Job.of(target, Options(**options), publishes=False)
    return plan_summary(make_plan(build_graph(job)))


def open(
    name: str,
    *,
    store: str | PathLike[str] | None = None,
    version: str | None = None,
    code: str | PathLike[str] | None = None,
) -> Data:
    """Open a dataset's latest version, or the one with a given id or tag. Needs no source.

    `code` is the folder from which `transform` is to import your own steps.
    """
    from tensorprep.storage.store import Store
    from tensorprep.tasks.data.data import Data

    opened, folder = Store(store), Path(code).expanduser().resolve() if code else None
    if folder and not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. `tensorprep show --save` writes one.")
    name, _, suffix = name.partition("@")
    run = opened.find_run(name, version or suffix)
    try:
        return Data(opened, name, run, code=folder)
    except DamageError:  # or a run and gc have both passed since
        return Data(opened, name, opened.find_run(name, version or suffix), code=folder)
