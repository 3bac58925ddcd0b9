"""Check the `loaders:` settings against the steps."""

from typing import Any

from tensorprep.errors import UsageError, suggest
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.plan.plan import StepPlan
from tensorprep.storage.format.outputs import require_output


def loader_settings(graph: Graph, steps: dict[str, StepPlan]) -> dict[str, Any]:
    settings = graph.job.pipeline.loaders.as_recorded()
    columns = [name for name, step in steps.items() if step.node.step.has_column]
    if not graph.job.pipeline.steps and len(graph.codecs) > 1:  # the end of each field's branch
        ends = {step.node.root.name: name for name, step in steps.items()}
        settings["column"] = settings["column"] or list(ends.values())
    column = settings["column"] = settings["column"] or columns[-1]
    for reference in [column] if isinstance(column, str) else column:
        name, dot, output = reference.partition(".")
        if name not in columns:
            raise UsageError(f"loaders.column: no step '{name}'. {suggest(name, columns)}")
        if not (step := steps[name]).node.is_readable:
            raise UsageError(f"The loaders read '{name}', which `keep: false` leaves unstored.")
        if dot and (step.outputs is not None or step.node.step.form.dtype):
            require_output(name, output, step.outputs or ())
    return settings
