"""Summarise a run or a plan in plain JSON values."""

from typing import Any

import numpy as np

from tensorprep.errors import counted
from tensorprep.flows.explain.causes import cause, hidden_by
from tensorprep.flows.explain.reading import reading
from tensorprep.flows.explain.warnings import reason_to_fail, warnings_of
from tensorprep.flows.plan.calls import forecast
from tensorprep.flows.plan.plan import Plan, StepPlan
from tensorprep.flows.plan.space import bytes_free, bytes_needed, lack_of_room, ways_to_store
from tensorprep.storage.format.records import Summary
from tensorprep.storage.format.table import ROOT
from tensorprep.storage.format.version import Dropped
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import Array
from tensorprep.storage.meta.table import PART
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.calls import Tally
from tensorprep.tasks.core.remarks import Rejection
from tensorprep.tasks.core.result import Result

_MOST_DROPPED_LISTED = 50  # the manifest has them all


def plan_summary(plan: Plan) -> Summary:
    computed = {name: step.is_missing for name, step in plan.steps.items()}
    summary = _summary(plan, computed)
    if not plan.knows_its_version:
        summary["version"] = None
    if ROOT not in plan.sizes:
        summary |= {"rows": None, "splits": {}, "classes": dict.fromkeys(summary["classes"])}
    if any(s.node.needs.rows == "filter" and not s.is_done for s in plan.steps.values()):
        summary["filtered"] = None
    summary["disk"] = {"needed": bytes_needed(plan), "free": bytes_free(plan.job)}
    if ways := ways_to_store(plan):
        summary["disk"]["images"] = ways
    objections = []
    for name, step in ((n, s) for n, s in plan.steps.items() if s.node.needs.external):
        summary["steps"][name]["calls"], objection = forecast(plan, step)
        objections += [objection] if objection else []
    takeover = None if plan.job.options.limit else plan.job.takeover
    if problem := takeover or reason_to_fail(plan) or lack_of_room(plan):
        summary["warnings"].append(f"The run would fail: {problem}")
    summary["warnings"] += [f"The run would stop: {objection}" for objection in objections]
    return summary


def run_summary(
    plan: Plan,
    result: Result,
    spot_checked: dict[str, int],
    tallies: dict[str, Tally],
    flow_run_id: str | None,
) -> Summary:
    """Summarise a run that has done all that `plan` needs."""
    steps = plan.steps.items()
    computed = {n: step.is_first & contains(result.computed(n), step.keys) for n, step in steps}
    summary = _summary(plan, computed)
    summary["flow_run_id"] = flow_run_id
    for name, step_summary in summary["steps"].items():
        step_summary["seconds"] = round(result.seconds[name], 2)
        step_summary["spot_checked"] = spot_checked.get(name, 0)
        if plan.steps[name].node.needs.external:
            tally = tallies.get(name, Tally())
            step_summary |= {"calls": tally.made, "retried": tally.retried}
    notices = result.notices.items()
    summary["warnings"] += [text.format(counted(rows, "row")) for text, rows in notices if rows]
    return summary


def dropped_rows(dropped: Dropped, most: int | None = None) -> dict[str, Any]:
    """Return the number of rows that each filter has dropped, and the first `most` of them."""
    return {
        name: {"count": len(rows), "rows": _listed(rows[:most])} for name, rows in dropped.items()
    }


def _summary(plan: Plan, computed: dict[str, Array]) -> Summary:
    job, graph, rows, scan = plan.job, plan.graph, plan.version.rows, plan.graph.scan
    loads = (node for node in reversed(graph.nodes) if not node.inputs)
    forms = dict(reversed({node.needs.field: node.step.form for node in loads}.items()))
    dropped, children = plan.version.dropped, plan.version.children
    tables = [name for name, step in plan.steps.items() if step.node.needs.rows == "expand"]
    rejected = [row for of_table in plan.rejected.values() for row in of_table]
    return {
        "name": job.name,
        "version": plan.version.id,
        "store": str(job.store.root),
        "pipeline": job.maker,
        "rows": len(rows),
        "splits": rows.split_counts(),
        "classes": rows.class_counts(),
        "tables": {name: len(children[name]) if name in plan.sizes else None for name in tables},
        "steps": {name: _step(plan, step, computed[name]) for name, step in plan.steps.items()},
        "rejected": _listed(rejected),
        "filtered": scan.filtered + sum(map(len, dropped.values())),
        "dropped": dropped_rows(dropped, _MOST_DROPPED_LISTED),
        "metadata": dict(scan.meta.types) if scan.meta else {},
        "ignored": sum(map(len, scan.passed_over.values())),
        "reading": reading(
            scan, graph.codecs, rows, job.pipeline.split, forms, keeps_splits=bool(job.keep_splits)
        ),
        "warnings": warnings_of(plan),
        "notes": list(scan.notes),
        **({"series": series} if (series := _series(plan)) else {}),
    } | ({} if graph.whole is None else {"preview_of": len(graph.whole)})


def _series(plan: Plan) -> dict[str, Any] | None:
    """Return the columns of metadata that hold the rows' times and tell their series apart."""
    scan, source = plan.graph.scan, plan.job.source
    if not scan.meta or scan.time_from not in scan.meta.types:
        return None
    sources = source, *source.parts.values()
    named = (title for each in sources for title in getattr(each, "groups", ()) or ["group"])
    groups = dict.fromkeys([PART] * bool(source.parts) + [*map(column_name, named)])
    return {"time": scan.time_from, "groups": [name for name in groups if name in scan.meta.types]}


def _step(plan: Plan, step: StepPlan, computed: Array) -> dict[str, Any]:
    if step.is_hidden:
        return {"computed": None, "reused": None, "reason": hidden_by(plan, step)}
    count = int(np.count_nonzero(computed))
    return {
        "computed": count,
        "reused": step.distinct - count,
        "reason": cause(plan, step, computed),
    }


def _listed(rows: list[Rejection]) -> list[dict[str, str]]:
    return [{"id": name, "reason": reason} for name, reason in rows]
