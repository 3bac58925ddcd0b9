"""The commands `run`, `plan` and `init`."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from tensorprep import api
from tensorprep.cli import options as o
from tensorprep.cli.output import emit
from tensorprep.errors import CancelledError
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.terminal import make_console, print_remarks, print_summary, say
from tensorprep.flows.run import run_job
from tensorprep.flows.server.signals import STOPPED
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tensorprep.flows.template import write_pipeline
from tensorprep.storage.format.names import PREVIEW


def run(
    target: o.Target,
    name: o.Name = None,
    model: o.Model = None,
    label: o.Label = None,
    text: o.Text = None,
    type: o.Type = None,
    precision: o.Precision = None,
    device: o.Device = "auto",
    workers: o.Workers = None,
    runner: o.Runner = None,
    refit: o.Refit = False,
    max_removed: o.MaxRemoved = None,
    keep_splits: o.KeepSplits = None,
    max_calls: o.MaxCalls = None,
    yes: o.Yes = False,
    keep_answers: o.KeepAnswers = False,
    limit: o.Limit = None,
    debug: o.Debug = False,
    flow: o.Flow = False,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Bring a dataset up to date, computing only what has changed."""
    options = Options.among(locals())
    try:
        with redirect_stdout(sys.stderr):  # users' steps and libraries may print
            record = run_job(run := RunState(Job.of(target, options)), make_console(stderr=True))
    except KeyboardInterrupt:
        raise CancelledError(STOPPED) from None
    emit(record.summary, as_json, print_summary)
    if record.is_preview and not as_json:
        is_taken = PREVIEW in run.job.store.tags(run.job.name)  # by a tag
        name = shlex.quote(f"{run.job.name}@{record.version if is_taken else PREVIEW}")
        say(
            make_console(), f'"latest" has not moved. See the rows: tensorprep show {name} --rows 5'
        )


def plan(
    target: o.Target,
    name: o.Name = None,
    model: o.Model = None,
    label: o.Label = None,
    text: o.Text = None,
    type: o.Type = None,
    precision: o.Precision = None,
    device: o.Device = "auto",
    workers: o.Workers = None,
    runner: o.Runner = None,
    refit: o.Refit = False,
    max_removed: o.MaxRemoved = None,
    keep_splits: o.KeepSplits = None,
    max_calls: o.MaxCalls = None,
    yes: o.Yes = False,
    keep_answers: o.KeepAnswers = False,
    limit: o.Limit = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Say what `run` would compute, and why."""
    with redirect_stdout(sys.stderr):
        summary = api.plan(target, **vars(Options.among(locals())))
    emit(summary, as_json, print_summary)


def init(
    source: Annotated[str, typer.Argument(help="A data folder or file.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: NAME.yaml, in this folder.")
    ] = None,
    name: o.Name = None,
    model: o.Model = None,
    label: o.Label = None,
    text: o.Text = None,
    type: o.Type = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Write a commented pipeline file for a source."""
    emit(write_pipeline(source, output, Options.among(locals())), as_json, _print_written)


def _print_written(console: Console, found: dict[str, Any]) -> None:
    print_remarks(console, found | {"ignored": 0, "rejected": []})
    say(console, f"Wrote {found['path']}. Next: tensorprep run {found['path']}")
