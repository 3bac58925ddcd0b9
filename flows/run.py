"""Run a job: as a Prefect flow, unless there is neither a server nor anything to do."""

from contextlib import suppress
from functools import partial

from rich.console import Console

from tensorprep.errors import SourceChangedError, TransientError
from tensorprep.flows.explain.reporting import stored_report, with_report
from tensorprep.flows.explain.summary import run_record
from tensorprep.flows.explain.terminal import say
from tensorprep.flows.explain.warnings import reason_to_fail
from tensorprep.flows.plan.planner import Plan, context_of, make_plan
from tensorprep.flows.plan.space import require_room
from tensorprep.flows.plan.spot_checks import sample, spot_check
from tensorprep.flows.server.discovery import find_server, temporary_server
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.records import RunRecord


def run_job(job: Job, console: Console) -> RunRecord:
    server = find_server()
    if server is None:
        if record := _if_up_to_date(job):
            say(console, "Nothing has changed, so no Prefect server was started.")
            return record
        say(console, "Starting a temporary Prefect server; `tensorprep ui` spares this wait.")
        server = temporary_server()

    from tensorprep.flows.flow import run_here  # takes seconds, in which the server starts

    return run_here(job, server, console)


def _if_up_to_date(job: Job) -> RunRecord | None:
    if job.options.device not in ("auto", "cpu") and not job.runner:
        from tensorprep.tasks.devices import choose_device

        choose_device(job.options.device)
    with job.writing(), suppress(TransientError, SourceChangedError):  # the flow tries again
        plan = make_plan(job)
        previous = job.previous_version
        is_same = previous is not None and previous.id == plan.version.id
        require_room(job, plan)
        is_quiet = is_same and not job.store.unannounced(job.name)
        if plan.is_done and is_quiet and not reason_to_fail(job, plan):
            if any(len(sample(job, plan, step)) for step in plan.steps.values()):
                if job.runner:  # the code may run only there
                    return None
                _spot_check_here(job, plan)
            record = run_record(job, plan)
            report = stored_report(job.store, job.name, record) if job.pipeline.report else None
            if report or not job.pipeline.report:
                job.commit(record)
                return with_report(record, report) if report else record
    return None


def _spot_check_here(job: Job, plan: Plan) -> None:
    from tensorprep.tasks.devices import choose_device
    from tensorprep.tasks.spot_check import check_rows

    context = context_of(job, plan, choose_device(job.options.device))
    spot_check(job, plan, partial(check_rows, context))
    job.note_changes_of_code()
