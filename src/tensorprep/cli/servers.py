"""The commands `ui`, `serve` and `watch`, which keep running until Ctrl-C."""

import json
import re
import shlex
import sys
from contextlib import redirect_stdout, suppress
from typing import Annotated

import typer

from tensorprep.cli import options as o
from tensorprep.cli.output import emit, print_error
from tensorprep.errors import TensorprepError, UsageError, counted
from tensorprep.flows.execute.retelling.sending import retell_all
from tensorprep.flows.explain.terminal import make_console, print_summary, say
from tensorprep.flows.plan.graph import build_graph
from tensorprep.flows.plan.planner import make_plan
from tensorprep.flows.server.discovery import (
    DEFAULT_PORT,
    Server,
    configured_server,
    find_server,
    local_server,
    start_server,
)
from tensorprep.flows.server.home import log_file
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tensorprep.storage.format.records import RunRecord

Port = Annotated[
    int | None, typer.Option(help=f"The local server's port. Default: {DEFAULT_PORT}, if free.")
]


def ui(port: Port = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """Start the local Prefect server and its UI. Later runs find it by themselves."""
    if other := configured_server():
        note = f"Runs go to {other.api_url} for as long as Prefect's settings name that server."
        say(make_console(stderr=True), note, "yellow")
    server = local_server() or _started(port)
    state = "Ctrl-C stops it." if server.process else "It was running already."
    lines = [f"The Prefect UI is at {server.ui_url}/runs", *_login(server), *_exports(server)]
    _announce(server, [*lines, state], as_json)
    with suppress(KeyboardInterrupt):
        if count := retell_all(server, store):
            say(make_console(stderr=True), f"Listed {counted(count, 'run')} that had no server.")
        if server.process:
            server.process.wait()
            raise TensorprepError(f"The Prefect server stopped. Its log is {log_file()}.")


def serve(
    target: o.Target,
    cron: Annotated[str | None, typer.Option(help='Such as "0 2 * * *".')] = None,
    every: Annotated[str | None, typer.Option(help="Such as 15m, 6h or 1d.")] = None,
    timezone: Annotated[
        str | None, typer.Option(help="Such as Europe/Berlin. Default: this machine's.")
    ] = None,
    notify: Annotated[
        str | None, typer.Option(metavar="URL", help="Post failures and warnings to this webhook.")
    ] = None,
    name: o.Name = None,
    model: o.Model = None,
    label: o.Label = None,
    text: o.Text = None,
    type: o.Type = None,
    precision: o.Precision = None,
    device: o.Device = "auto",
    workers: o.Workers = None,
    runner: o.Runner = None,
    max_removed: o.MaxRemoved = None,
    keep_splits: o.KeepSplits = None,
    max_calls: o.MaxCalls = None,
    port: Port = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Run a pipeline on a schedule, starting the local server if none is configured."""
    from tensorprep.flows.serve import make_schedule, serve_job

    make_schedule(cron, every, timezone)
    if notify is not None and not re.fullmatch(r"(?i)https?://[^\s/]+\S*", notify):
        raise UsageError("--notify takes a webhook's URL, which starts with http:// or https://.")
    options = Options.among(locals())
    job = Job.of(target, options)
    make_plan(build_graph(job))  # a mistake should show now, and not at two in the morning
    server = find_server() or _started(port)
    schedule = make_schedule(cron, every, timezone)  # an interval starts now
    when = f"at '{cron}' ({schedule.timezone})" if cron else f"in a moment, then every {every}"
    where = f"{job.name} runs {when}. Watch it at {server.ui_url}/runs"
    lines = [where, *_login(server), "Ctrl-C stops it."]
    with suppress(KeyboardInterrupt):
        serve_job(target, job, schedule, server, notify, lambda: _announce(server, lines, as_json))


def watch(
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
    max_removed: o.MaxRemoved = None,
    keep_splits: o.KeepSplits = None,
    max_calls: o.MaxCalls = None,
    port: Port = None,
    store: o.Store = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each run.")
    ] = False,
) -> None:
    """Run a pipeline whenever its files change, keeping its models loaded."""
    options, console = Options.among(locals()), make_console(stderr=True)
    job = Job.of(target, options)
    for origin in (origin for origin in job.source.origins() if not origin.local_path):
        raise UsageError(f"Only local files can be watched. For {origin.place}, use `serve`.")
    if not job.source.path.exists():
        raise UsageError(f"The source {job.source.path} does not exist. Check the path.")

    def server() -> Server:
        """Find or start a server. It is asked before each run, since the last may have stopped."""
        return find_server() or _started(port)

    for line in _login(server()):
        say(console, line)

    from tensorprep.flows.watch import runs_on_change

    results = sys.stdout
    with suppress(KeyboardInterrupt), redirect_stdout(sys.stderr):  # users' steps may print
        for outcome in runs_on_change(target, options, server, console):
            with redirect_stdout(results):
                _print_outcome(outcome, as_json)
            say(console, f"Watching {job.name} for changes. Ctrl-C stops it.")


def _print_outcome(outcome: RunRecord | TensorprepError, as_json: bool) -> None:
    if isinstance(outcome, TensorprepError):
        print_error(outcome, as_json=as_json)
    elif as_json:
        print(json.dumps(outcome.summary))
    else:
        print_summary(make_console(), outcome.summary)
    sys.stdout.flush()


def _started(port: int | None) -> Server:
    say(make_console(stderr=True), "Starting the Prefect server...")
    try:
        server = start_server(DEFAULT_PORT if port is None else port)
    except UsageError:
        if port is not None:
            raise
        server = start_server(0)
    server.wait_until_ready()
    return server


def _login(server: Server) -> list[str]:
    """Return the line that says how to log in. It names the password's file, not the password."""
    if not server.password_file:
        return []
    return [f"To log in to the UI, paste the whole line from {server.password_file}"]


def _exports(server: Server) -> list[str]:
    lines = ["To point `prefect` at it:", f"  export PREFECT_API_URL={server.api_url}"]
    if server.password_file:
        file = shlex.quote(str(server.password_file))
        lines.append(f'  export PREFECT_API_AUTH_STRING="$(cat {file})"')
    return lines


def _announce(server: Server, lines: list[str], as_json: bool) -> None:
    file = server.password_file and str(server.password_file)
    addresses = {"ui": server.ui_url, "api": server.api_url, "password_file": file}
    emit(addresses, as_json, lambda console, _: say(console, "\n".join(lines)))
    sys.stdout.flush()
