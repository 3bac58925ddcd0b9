"""Run a job: as a Prefect flow, unless there is neither a server nor anything to do."""

from contextlib import suppress

from rich.console import Console

from tensorprep.errors import SourceChangedError, TransientError
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.reporting import stored_report, with_report
from tensorprep.flows.explain.terminal import say
from tensorprep.flows.explain.warnings import reason_to_fail
from tensorprep.flows.plan.space import require_room
from tensorprep.flows.server.discovery import find_server, temporary_server
from tensorprep.storage.format.records import RunRecord
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Task


def run_job(run: RunState, console: Console) -> RunRecord:
    server = find_server()
    if server is None:
        if record := _if_up_to_date(run):
            say(console, "Nothing has changed, so no Prefect server was started.")
            return record
        say(console, "Starting a temporary Prefect server; `tensorprep ui` spares this wait.")
        server = temporary_server()

    from tensorprep.flows.flow import run_here  # takes seconds, in which the server starts

    return run_here(run, server, console)


def _if_up_to_date(run: RunState) -> RunRecord | None:
    job = run.job
    if run.device not in ("auto", "cpu") and not job.runner:
        from tensorprep.tasks.devices import choose_device

        choose_device(run.device)
    with run.writing(), suppress(TransientError, SourceChangedError):  # the flow tries again
        plan, previous = run.plan(), job.previous_version
        is_same = plan.is_done and previous is not None and previous.is_stored_as(plan.version)
        require_room(plan)
        is_quiet = is_same and not job.store.unannounced(job.name)
        if is_quiet and not reason_to_fail(plan):
            if job.runner and any(run.spot_checks(plan)):  # the code may run only there
                return None
            run.spot_check(plan, lambda rows: _perform_here(run.task("check", rows)))
            record = run.record(plan)
            report = stored_report(job.store, job.name, record) if job.pipeline.report else None
            if report or not job.pipeline.report:
                run.commit(record)
                return with_report(record, report) if report else record
    return None


def _perform_here(task: Task) -> None:
    from tensorprep.tasks.worker.perform import perform

    perform(task, Result())
