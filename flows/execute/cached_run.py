"""Show a run that has no row to compute on a server, without importing Prefect or torch."""

from contextlib import suppress
from datetime import datetime

from tensorprep.flows.execute.publish import publish
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain import titles
from tensorprep.flows.explain.markdown import all_warnings, log_lines, summary_key, summary_markdown
from tensorprep.flows.explain.reporting import stored_report, with_stored_report
from tensorprep.flows.explain.thumbnails import earlier_thumbnails
from tensorprep.flows.explain.warnings import reason_to_fail
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.server.discovery import Server, lost_warning
from tensorprep.flows.server.events import announce_versions, announce_warnings
from tensorprep.flows.server.rest import RestError, RestFlowRun
from tensorprep.storage.format.records import RunRecord


def finish_on(server: Server, run: RunState, plan: Plan) -> RunRecord | None:
    """As a flow run that shows every step as cached. None if that takes the engine."""
    job = run.job
    if not plan.is_done or reason_to_fail(plan) or any(run.due_checks(plan)):
        return None
    if job.pipeline.report and not stored_report(job.store, job.name, run.record(plan)):
        return None
    name = titles.run(job.name, datetime.now())
    try:
        flow_run = RestFlowRun(server, titles.FLOW, name, job.parameters, job.tags)
    except RestError:
        return None
    run.flow_run_id = flow_run.id
    try:
        record = with_stored_report(job, publish(run, plan))
        try:
            _show_tasks(flow_run, plan)
            _show_outcome(flow_run, plan, record)
            flow_run.end("COMPLETED")
        except RestError:
            record.summary["warnings"].append(lost_warning(server))
            with suppress(RestError):
                flow_run.end("COMPLETED")
    except BaseException as error:
        with suppress(RestError):
            flow_run.end("FAILED" if isinstance(error, Exception) else "CANCELLED", str(error))
        raise
    return record


def _show_tasks(flow_run: RestFlowRun, plan: Plan) -> None:
    scan = flow_run.add_task("scan", titles.scan(plan.job.name), "Completed", [])
    shown: dict[str, list[str]] = {}
    for name, step in plan.steps.items():
        above = {task for given in step.node.inputs for task in shown[given.node.name]} or {scan}
        title, kind = titles.cached(name, step.distinct), step.node.step.kind
        shown[name] = (
            [flow_run.add_task(kind, title, "Cached", above)] if step.distinct else [*above]
        )
    leaves = {task for name in plan.leaves for task in shown[name]}
    loaders = flow_run.add_task("loaders", titles.LOADERS, "Completed", leaves)
    if plan.job.pipeline.report:
        flow_run.add_task("report", titles.CACHED_REPORT, "Cached", [loaders])


def _show_outcome(flow_run: RestFlowRun, plan: Plan, record: RunRecord) -> None:
    job, summary = plan.job, record.summary
    announce_versions(job.store, job.name, flow_run.send_event)
    announce_warnings(summary, all_warnings(summary), flow_run.send_event)
    flow_run.log(log_lines(summary))
    thumbnails = earlier_thumbnails(job.store, job.name, plan.version)
    flow_run.add_page(summary_key(summary), summary_markdown(summary, thumbnails))
