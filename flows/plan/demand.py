"""What steps ask of the steps above them, and which of them have to wait."""

from dataclasses import replace

from tensorprep.flows.plan.plan import StepPlan
from tensorprep.storage.backend.scratch import joined, picked
from tensorprep.storage.joins import contains


def passed_on(steps: dict[str, StepPlan]) -> dict[str, StepPlan]:
    """A step that stores no rows computes just those that another step asks of it."""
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
    """A fit or a pool waits for its input, and for all before it that may change its rows."""
    done: dict[str, StepPlan] = {}
    for name, step in steps.items():
        above = [done[node.name] for node in step.node.lineage[1:]]
        waits = step.is_hidden or any(other.waits for other in above)
        waits |= any(other.node.needs.rows == "expand" and not other.is_done for other in above)
        if step.lacks_fit or (step.node.needs.rows == "pool" and not step.is_done):
            deciding = [other for other in done.values() if other.may_change_rows]
            waits |= any(map(_is_due, above + deciding))
        done[name] = replace(step, waits=waits)
    return done


def _is_due(step: StepPlan) -> bool:
    """One that stores no rows has no task to wait for."""
    return step.is_hidden or step.lacks_state or (step.node.stores_rows and not step.is_done)
