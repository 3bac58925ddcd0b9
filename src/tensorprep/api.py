"""The functions behind `tp.run`, `tp.plan` and `tp.open`."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, Any

from tensorprep.errors import DamageError

if TYPE_CHECKING:
    from torch import nn

    from tensorprep.flows.spec.job import Target
    from tensorprep.tasks.loaders.data import Data, Run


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

    options = Options.among(locals())
    job, console = Job.of(target, options), make_console(stderr=True, quiet=quiet)
    record = run_job(state := RunState(job), console)
    print_summary(console, record.summary)

    from tensorprep.tasks.loaders.data import Run

    return Run(job.store, job.name, record, state.graph.nodes)


def plan(target: Target, **options: Any) -> dict[str, Any]:
    """The summary of what `run` would compute with the same arguments, and why."""
    from tensorprep.flows.explain.summary import plan_summary
    from tensorprep.flows.plan.graph import build_graph
    from tensorprep.flows.plan.planner import make_plan
    from tensorprep.flows.spec.job import Job
    from tensorprep.flows.spec.options import Options

    return plan_summary(make_plan(build_graph(Job.of(target, Options(**options)))))


def open(
    name: str, *, store: str | PathLike[str] | None = None, version: str | None = None
) -> Data:
    """Open a dataset's latest version, or the one with a given id or tag. Needs no source."""
    from tensorprep.storage.store import Store
    from tensorprep.tasks.loaders.data import Data

    opened = Store(store)
    name, _, suffix = name.partition("@")
    run = opened.find_run(name, version or suffix)
    try:
        return Data(opened, name, run)
    except DamageError:  # or a run and gc have both passed since
        return Data(opened, name, opened.find_run(name, version or suffix))
