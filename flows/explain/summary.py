"""The account of a run or a plan, as plain JSON values."""

from tensorprep.errors import counted
from tensorprep.flows.explain.causes import cause
from tensorprep.flows.explain.reading import reading
from tensorprep.flows.explain.warnings import reason_to_fail, warnings_of
from tensorprep.flows.plan.planner import Plan
from tensorprep.flows.plan.space import bytes_free, bytes_needed, lack_of_room
from tensorprep.storage.format.records import Summary
from tensorprep.storage.keys import Keys, find, firsts
from tensorprep.tasks.core.result import Result


def plan_summary(plan: Plan) -> Summary:
    computed = {name: step.missing.keys() for name, step in plan.steps.items()}
    summary = _summary(plan, computed)
    if not all(step.is_done for step in plan.selections):
        summary["version"] = None
    summary["disk"] = {"needed": bytes_needed(plan), "free": bytes_free(plan.job)}
    if problem := reason_to_fail(plan) or lack_of_room(plan):
        summary["warnings"].append(f"The run would fail: {problem}")
    return summary


def run_summary(
    plan: Plan, result: Result, spot_checked: dict[str, int], flow_run_id: str | None
) -> Summary:
    """Of a run that has done all that `plan` needs."""
    computed = {}
    for name, step in plan.steps.items():
        keys = result.computed(name)
        is_all = keys.tobytes() == step.keys.tobytes()  # a first run, which needs no join
        computed[name] = keys[firsts(keys) & (is_all or find(keys, step.keys) >= 0)]
    summary = _summary(plan, computed)
    summary["flow_run_id"] = flow_run_id
    for name, step_summary in summary["steps"].items():
        step_summary["seconds"] = round(result.seconds[name], 2)
        step_summary["spot_checked"] = spot_checked.get(name, 0)
    notices = result.notices.items()
    summary["warnings"] += [text.format(counted(rows, "row")) for text, rows in notices if rows]
    return summary


def _summary(plan: Plan, computed: dict[str, Keys]) -> Summary:
    job, graph, rows, scan = plan.job, plan.graph, plan.version.rows, plan.graph.scan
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
                "reason": cause(plan, step, computed[name]),
            }
            for name, step in plan.steps.items()
        },
        "rejected": [{"id": name, "reason": reason} for name, reason in plan.rejected],
        "ignored": sum(map(len, scan.passed_over.values())),
        "reading": reading(scan, graph.codec, rows, job.pipeline.split, graph.nodes[0].step.form),
        "warnings": warnings_of(plan),
        "notes": list(scan.notes),
    }
