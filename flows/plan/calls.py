"""Foresee the calls of a plan's external steps."""

from typing import NamedTuple

from tensorprep.flows.plan.plan import Plan, StepPlan
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Stop, Task


class Forecast(NamedTuple):
    calls: int | None  # None if the step's rows are not yet known
    objection: str | None = None  # why the run would stop before making them


def forecast(plan: Plan, step: StepPlan) -> Forecast:
    """Count the questions without an answer. Until the inputs are stored, each row is one."""
    if step.is_hidden or step.is_done:
        return Forecast(None if step.is_hidden else 0)
    from tensorprep.tasks.worker.external.questions import Quote, quote_for  # only now: it is slow

    job, node, graph = plan.job, step.node, plan.graph
    inputs = (*(given.node for given in node.stored_inputs), *node.task_nodes[1:])
    is_stored = all(above.keep and plan.steps[above.name].is_done for above in inputs)
    if is_stored:
        task = Task("ask", step.missing, {}, job.store, "cpu", 1, Stop(), graph.libraries)
        quote = quote_for(task, job.name, Result())
    else:
        quote = Quote(job.store, job.name, step.missing, None)
    calls = int(quote.is_due.sum())
    if job.options.keep_answers:
        return Forecast(calls - sum(len(earlier.rows) for earlier in quote.earlier()))
    return Forecast(calls, None if job.options.yes else quote.objection())
