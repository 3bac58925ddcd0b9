"""Run a job: as a Prefect flow, unless it has no row to compute."""

from contextlib import suppress

from rich.console import Console

from tensorprep.errors import SourceChangedError, TensorprepError, TransientError
from tensorprep.flows.execute.failures import failure_noted
from tensorprep.flows.execute.publish import publish
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.reporting import store_report, stored_report, with_stored_report
from tensorprep.flows.explain.terminal import say
from tensorprep.flows.explain.warnings import reason_to_fail
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.plan.space import require_room
from tensorprep.flows.server.discovery import Server, find_server, plain_server, temporary_server
from tensorprep.flows.server.signals import sigterm_deferred
from tensorprep.storage.format.records import RunRecord
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Task


def run_job(run: RunState, console: Console) -> RunRecord:
    with sigterm_deferred(), failure_noted(run), run.writing():
        if record := _run_if_cached(run, console):
            return record
        if server := find_server():
            return _run_flow(run, server, console)
        return _run_without_server(run, console)


def _run_if_cached(run: RunState, console: Console) -> RunRecord | None:
    # A first scan may be long, and is then better made in the flow, where the UI shows it.
    if not (run.job.previous and (server := plain_server())):
        return None
    from tensorprep.flows.execute.cached_run import finish_on

    try:
        run.require_device()
        plan = run.plan_ahead()
    except TensorprepError:  # the flow meets it again, and shows it
        return None
    record = finish_on(server, run, plan) if plan else None
    if record and (link := server.link(run.flow_run_id)):
        say(console, f"This run is at {link}")
    return record


def _run_without_server(run: RunState, console: Console) -> RunRecord:
    run.require_device()
    if run.lease and run.job.store.catalog.is_empty():  # there is sure to be work
        temporary_server()
    plan = None
    with suppress(TransientError, SourceChangedError):  # the flow tries again
        plan = run.plan_ahead()
    if plan:
        if plan.is_done and not run.job.runner:
            with suppress(TransientError, SourceChangedError):
                plan = run.check(plan, lambda check: _perform_here(run.task(*check)))
        is_settled = not any(run.due_checks(plan))  # a check may take rejections back
        if is_settled and (problem := reason_to_fail(plan)):
            raise TensorprepError(problem)
        require_room(plan)
        if plan.is_done and is_settled:
            with suppress(TransientError, SourceChangedError):
                record = _finish_alone(run, plan)
                say(console, "There was nothing to compute, so no Prefect server was started.")
                return record
    say(console, "Starting a temporary Prefect server; `tensorprep ui` spares this wait.")
    return _run_flow(run, temporary_server(), console, plan)


def _finish_alone(run: RunState, plan: Plan) -> RunRecord:
    """The version's event waits in the store for the dataset's next flow run."""
    job = run.job
    record = publish(run, plan)
    if job.pipeline.report and not stored_report(job.store, job.name, record):
        store_report(job.store, job.name, record)
    return with_stored_report(job, record)


def _run_flow(
    run: RunState, server: Server, console: Console, plan: Plan | None = None
) -> RunRecord:
    """A server that is still starting does so beside these imports, and the models' loading."""
    from tensorprep.flows.flow import run_here

    if plan:
        run.warm_up(step.node for step in plan.steps.values() if not step.is_done)
    return run_here(run, server, console)


def _perform_here(task: Task) -> None:
    from tensorprep.tasks.worker.perform import perform

    perform(task, Result())
