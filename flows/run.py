"""Choose who carries the flow out: Prefect, the calling process, or one after the other."""

import os
from contextlib import suppress
from functools import partial
from importlib import import_module

from rich.console import Console

from tensorprep.errors import TensorprepError
from tensorprep.flows.execute.engine import Engine, NeedsPrefect
from tensorprep.flows.execute.failures import failure_noted
from tensorprep.flows.execute.head_start import HeadStartEngine
from tensorprep.flows.execute.retelling.notes import kept_for_a_server
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.reporting import stored_report
from tensorprep.flows.explain.terminal import say
from tensorprep.flows.explain.warnings import reason_to_fail
from tensorprep.flows.flow import prepare
from tensorprep.flows.server.discovery import Server, find_server, plain_server, temporary_server
from tensorprep.flows.server.signals import sigterm_deferred
from tensorprep.storage.format.records import RunRecord

_IN_PROCESS = "TENSORPREP_TEST_IN_PROCESS"  # the tests that are not about Prefect do without it


def run_job(run: RunState, console: Console) -> RunRecord:
    """Bring a job's dataset up to date, and return the record of the run."""
    job = run.job
    with sigterm_deferred(), failure_noted(run), run.writing():
        if os.environ.get(_IN_PROCESS) and not (job.runner or job.options.flow):
            return prepare(run, Engine(run), console)
        if not job.options.flow and (record := _in_process_beside_a_server(run, console)):
            return record
        if server := find_server():
            return _as_flow(run, server, console)
        return _without_a_server(run, console)


def _in_process_beside_a_server(run: RunState, console: Console) -> RunRecord | None:
    """Finish a run that has no work, and tell the server of it. Return None for any other run."""
    # A first scan may be long, and is then better made in the flow, where the UI shows it.
    if not (run.job.previous and (server := plain_server()) and _has_no_work(run)):
        return None
    from tensorprep.flows.execute.retelling.engine import RetellingEngine
    from tensorprep.flows.server.rest import RestError

    try:
        engine = RetellingEngine(run, server)
    except RestError:  # Prefect's client may get through, or else says why not
        return None
    with engine.failure_shown():
        record = prepare(run, engine, console)
    engine.complete(record)
    if link := server.link(run.flow_run_id):
        say(console, f"This run is at {link}")
    return record


def _has_no_work(run: RunState) -> bool:
    """Whether no row, check or report is due, which the UI should show as it happens."""
    try:
        run.require_device()
        if run.lists_by_tasks or not run.scan():
            return False
        plan = run.plan()
    except TensorprepError:  # the flow meets it again, and shows it
        return False
    if not plan.is_done or reason_to_fail(plan) or any(run.due_checks(plan)):
        return False
    job = run.job
    return not job.pipeline.report or bool(stored_report(job.store, job.name, run.record(plan)))


def _without_a_server(run: RunState, console: Console) -> RunRecord:
    """Start on the work at once. A flow takes over if the run is a first one, or is not short."""
    job = run.job
    is_flow = job.options.flow or not (job.previous or job.options.limit)
    run.require_device()
    engine = HeadStartEngine(run, partial(_import_for_flow, run), is_flow=is_flow)
    with kept_for_a_server(engine):
        with suppress(NeedsPrefect):
            record = prepare(run, engine, console)
            say(console, "No Prefect server was needed. The next one will list this run.")
            return record
        server = temporary_server()
        run.hand_over()
        return _as_flow(run, server, console)


def _import_for_flow(run: RunState) -> None:
    """Import what the flow will need, while its server keeps another core busy."""
    import_module("tensorprep.flows.prefect_flow")
    if not run.job.previous:  # for the loaders
        import_module("torch")


def _as_flow(run: RunState, server: Server, console: Console) -> RunRecord:
    from tensorprep.flows.prefect_flow import run_as_flow

    return run_as_flow(run, server, console)
