"""Spare a class the checks that would make it, so long as nothing suggests that it has changed."""

import os
import sys
from contextlib import suppress

from tensorprep.flows.plan.plan import Plan
from tensorprep.storage.index.lookup import stored_rejections
from tensorprep.storage.keys import as_keys, digest
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result

_CHECKED = "classes that were checked"


def is_resting(plan: Plan, node: Node, result: Result) -> bool:
    """Whether a step's tasks would make a class that this run has no other use for."""
    if not _makes_a_class(node):
        return False
    if result.counts[node.name] or plan.steps[node.name].needed.any():
        return False
    return bool(plan.job.store.index.get(_CHECKED, node.key) == _conditions(plan, node))


def note_rest(plan: Plan, result: Result) -> None:
    """Remember the conditions under which a finished run's classes gave their rows."""
    index = plan.job.store.index
    for node in filter(_makes_a_class, (step.node for step in plan.steps.values())):
        if node.key in result.rejected_by_files:  # only another try shows that a file has come
            index.forget(_CHECKED, [node.key])
        else:
            index.put(_CHECKED, {node.key: _conditions(plan, node)})


def _makes_a_class(node: Node) -> bool:
    codes = (inside.step.own_code for inside in node.task_nodes if not inside.needs.external)
    return any(code and code.is_class for code in codes)


def _conditions(plan: Plan, node: Node) -> str:
    rejected = sorted(stored_rejections(plan.job.store.catalog, node.key))
    return digest(_installed(), as_keys(rejected))


def _installed() -> list[str]:
    """Return the name and the version of each installed package, without reading its metadata."""
    names = set()
    for folder in sys.path:
        with suppress(OSError):
            names |= {
                n for n in os.listdir(folder or ".") if n.endswith((".dist-info", ".egg-info"))
            }
    return sorted(names)
