"""Decide when each step runs: in which stage, after which others, and for whose rows.

Each stage works on one set of rows. A filter ends a stage. A fit or a pool starts one, since it
stands on the rows that are left by then. A row that any step rejects leaves its own stage and all
later ones, but not the earlier ones. So what a run gives never depends on which rejections the
store happened to know.
"""

from dataclasses import replace
from itertools import takewhile

from tensorprep.flows.plan.plan import StepPlan
from tensorprep.storage.backend.scratch import joined, picked
from tensorprep.storage.format.table import ROOT
from tensorprep.storage.joins import contains
from tensorprep.tasks.core.node import Node


def stages(nodes: list[Node]) -> list[list[Node]]:
    found: list[list[Node]] = [[]]
    for node in _in_order(nodes):
        if stands_on_all_rows(node):
            found.append([])
        found[-1].append(node)
        if node.needs.rows == "filter":
            found.append([])
    return list(filter(None, found))


def stands_on_all_rows(node: Node) -> bool:
    return node.needs.fit or node.needs.rows == "pool"


def _in_order(nodes: list[Node]) -> list[Node]:
    """Order the steps as listed, but put one that runs inside others' tasks just before those."""
    unfiltered = takewhile(lambda node: node.needs.rows != "filter", nodes)
    # The fits of format 1 leave out what any load rejects.
    order = dict.fromkeys(n for n in unfiltered if not n.inputs and n.needs.field == ROOT)
    for node in nodes:
        if node.keep or node.needs.fit:
            order |= dict.fromkeys(reversed(node.task_nodes))
    return [*order, *(node for node in nodes if node not in order)]


def passed_on(steps: dict[str, StepPlan]) -> dict[str, StepPlan]:
    """Give each step that stores no rows just those to compute that other steps ask of it."""
    needed = {name: step.needed for name, step in steps.items()}
    for name, step in reversed(steps.items()):
        for above in (steps[given.node.name] for given in step.node.inputs):
            if above.node.stores_rows or step.is_hidden:
                continue
            asked = step.everything[needed[name]].keys(above.node)
            if step.lacks_fit and step.fitted_on:
                asked = joined([asked, step.fitted_on.keys(above.node)])
            needed[above.node.name] = needed[above.node.name] | contains(asked, above.keys)
    for name, step in steps.items():
        if step.node.needs.view and (source := step.node.input):  # it counts the rows new to it
            new = picked(steps[source.name].keys, needed[source.name])
            needed[name] = contains(new, step.keys) | step.lacks_state
    return {name: replace(step, needed=needed[name]) for name, step in steps.items()}


def with_waits(steps: dict[str, StepPlan]) -> dict[str, StepPlan]:
    """Mark the steps that cannot start yet.

    A fit or a pool waits for its input, and for every earlier step that may change its rows. So
    does an external step, which then has one task and pays for no row that is rejected above it.
    """
    done: dict[str, StepPlan] = {}
    for name, step in steps.items():
        above = [done[node.name] for node in step.node.lineage[1:]]
        waits = step.is_hidden or any(other.waits for other in above)
        waits |= any(other.node.needs.rows == "expand" and not other.is_done for other in above)
        waits |= any(other.node.needs.external and not other.is_done for other in above)
        is_external = step.node.needs.external
        if step.lacks_fit or ((is_external or step.node.needs.rows == "pool") and not step.is_done):
            deciding = [other for other in done.values() if other.may_change_rows]
            deciding = [o for o in deciding if not (is_external and o.node.needs.external)]
            waits |= any(map(_is_due, above + deciding))
        done[name] = replace(step, waits=waits)
    return done


def _is_due(step: StepPlan) -> bool:
    """Whether a step has a task to wait for. Without stored rows, only its fit is one."""
    return step.is_hidden or step.lacks_state or (step.node.stores_rows and not step.is_done)
