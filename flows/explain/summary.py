"""The account of a run or a plan, as plain JSON values."""

from typing import Any, TypeAlias

from tensorprep.errors import counted
from tensorprep.flows.explain.causes import cause
from tensorprep.flows.explain.reading import reading
from tensorprep.flows.explain.warnings import reason_to_fail, warnings_of
from tensorprep.flows.plan.planner import Plan
from tensorprep.flows.plan.space import bytes_free, bytes_needed, lack_of_room
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.keys import Keys, find, firsts

Summary: TypeAlias = dict[str, Any]


def plan_summary(job: Job, plan: Plan) -> Summary:
    computed = {name: step.missing.keys() for name, step in plan.steps.items()}
    summary = _summary(job, plan, computed)
    if plan.may_reject:
        summary["version"] = None
    summary["disk"] = {"needed": bytes_needed(job, plan), "free": bytes_free(job)}
    if problem := reason_to_fail(job, plan) or lack_of_room(job, plan):
        summary["warnings"].append(f"The run would fail: {problem}")
    return summary


def run_record(job: Job, plan: Plan, flow_run_id: str | None = None) -> RunRecord:
    """Of a run that has done all that `plan` needs."""
    computed = {}
    for name, step in plan.steps.items():
        keys = job.ledger.computed(name)
        is_all = keys.tobytes() == step.keys.tobytes()  # a first run, which needs no join
        computed[name] = keys[firsts(keys) & (is_all or find(keys, step.keys) >= 0)]
    summary = _summary(job, plan, computed)
    summary["flow_run_id"] = flow_run_id
    for name, step_summary in summary["steps"].items():
        step_summary["seconds"] = round(job.ledger.seconds[name], 2)
        step_summary["spot_checked"] = job.spot_checked.get(name, 0)
    notices = job.ledger.notices.items()
    summary["warnings"] += [remark.format(counted(rows, "row")) for remark, rows in notices if rows]
    steps = {name: step.node.to_record() for name, step in plan.steps.items()}
    parts = steps, plan.loaders, summary, job.scan().ids_are_positions
    return RunRecord(job.run_id, plan.version.id, job.origin, *parts)


def _summary(job: Job, plan: Plan, computed: dict[str, Keys]) -> Summary:
    rows, scan, load = plan.version.rows, job.scan(), plan.loads[0].extras
    return {
        "name": job.name,
        "version": plan.version.id,
        "store": str(job.store.root),
        "pipeline": job.maker,
        "rows": len(rows),
        "splits": rows.split_counts(),
        "classes": rows.class_counts(),
        "steps": {
            name: {
                "computed": len(computed[name]),
                "reused": step.distinct - len(computed[name]),
                "reason": cause(job, step, computed[name]),
            }
            for name, step in plan.steps.items()
        },
        "rejected": [{"id": name, "reason": reason} for name, reason in plan.rejected],
        "ignored": sum(map(len, scan.passed_over.values())),
        "reading": reading(scan, rows, job.pipeline.split, (load["dtype"], load["shape"])),
        "warnings": warnings_of(job, plan),
        "notes": list(scan.notes),
    }
