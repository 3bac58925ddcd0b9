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
    max_calls: int | None = None,
    yes: bool = False,
    keep_answers: bool = False,
    limit: int | None = None,
    debug: bool = False,
    flow: bool = False,
    quiet: bool = False,
) -> Run:
    """Bring a dataset up to date, computing only the rows that the store lacks.

    Args:
        target: A data folder, a data file, a URL, a pipeline file, a `Pipeline`, or data in memory.
        store: The store's folder or URL. By default the pipeline's, else `$TENSORPREP_STORE`, else
            `./.tensorprep`.
        name: The dataset's name. By default the pipeline's, else the target's stem.
        model: The model to embed with: a name like `timm/resnet50.a1_in1k`, a folder or a module.
        label: The label column of a table, or "none" to read no labels.
        text: The column of a table whose texts are to be embedded.
        type: The kind of source, such as "audio" or "coco". By default it is told from the files.
        precision: "fp32", "bf16", "fp16" or "int8", for all models.
        device: "auto", "cpu", "cuda", "cuda:N", "mps" or "xpu".
        workers: The number of threads that compute. By default one for each core.
        runner: "dask", the address of a Dask scheduler, or a Prefect task runner. By default tasks
            run in this process.
        refit: Fit frozen statistics again.
        max_removed: The share of the latest version's rows that may disappear; 1 allows all.
        keep_splits: Whether edited rows keep their splits. By default such an edit stops the run.
        max_calls: The most calls that external steps may make. The next run goes on from there.
        yes: Pay again for rows whose answers an edit has outdated. By default that stops the run.
        keep_answers: Keep those answers instead.
        limit: Make a preview of so many rows, which leaves "latest" where it is.
        debug: Run on the calling thread, and raise a step's own exception, for a debugger.
        flow: Be a Prefect flow run, however short, even if a server must start for it.
        quiet: Print nothing. Otherwise progress and the summary go to stderr.

    Returns:
        The new version as a data object, with the run's `summary`.

    Raises:
        TensorprepError: With the cause and a remedy. Finished work is kept.

    Example:
        >>> data = tp.run("photos/")
        >>> embeddings, labels = next(iter(data.loader("train")))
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
        if debug and own_traceback(error) and (cause := error.__cause__):
            cause.add_note(str(error))
            raise cause from None  # for a debugger to look at afterwards
        raise
    print_summary(console, record.summary)

    from tensorprep.tasks.data.data import Run

    return Run(job.store, job.name, record, state.graph.nodes)


def preview(target: Target, rows: int = 10, **options: Any) -> Run:
    """Try a pipeline on a sample that is spread over the classes. "latest" stays where it is.

    The full run reuses the sample's rows, but fits its own statistics.

    Args:
        target: As for `run`.
        rows: The size of the sample.
        **options: Any other arguments of `run`.

    Example:
        >>> tp.preview("photos.yaml", rows=5)["load"][0]
    """
    return run(target, limit=rows, **options)


def plan(target: Target, **options: Any) -> dict[str, Any]:
    """Say what `run` would compute, and why, without computing anything.

    Args:
        target: As for `run`.
        **options: Any other arguments of `run`, except `quiet`.

    Returns:
        A summary in plain JSON values. Its "steps" has each step's counts and their cause.

    Example:
        >>> tp.plan("photos/")["steps"]["embed"]
        {'computed': 4, 'reused': 24, 'reason': '4 new rows'}
    """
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
    """Open a stored version of a dataset. Its source is not needed.

    Args:
        name: The dataset's name, which may end in a version, as in "photos@v1".
        store: The store's folder or URL. By default `$TENSORPREP_STORE`, else `./.tensorprep`.
        version: A version's id or tag. By default the latest.
        code: The folder from which `transform` is to import your own steps.

    Example:
        >>> loaders = tp.open("photos").loaders(batch_size=64)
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
