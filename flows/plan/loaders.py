"""Check the `loaders:` settings against the steps."""

from typing import Any

from tensorprep.errors import UsageError, suggest
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.plan.plan import StepPlan
from tensorprep.storage.format.outputs import require_output
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.form import require_aligned
from tensorprep.tasks.loaders.spec import require_weights


def loader_settings(graph: Graph, steps: dict[str, StepPlan]) -> dict[str, Any]:
    """Return the loaders' settings, with the default column and target filled in."""
    settings = graph.job.pipeline.loaders.as_recorded()
    columns = [name for name, step in steps.items() if step.node.step.has_column]
    if not graph.job.pipeline.steps and len(graph.codecs) > 1:  # the end of each field's branch
        ends = list({step.node.root.name: name for name, step in steps.items()}.values())
        marks = [name for name in ends if steps[name].node.step.form.is_annotation]
        if len(ends) == 2 and len(marks) == 1 and not (settings["column"] or "target" in settings):
            settings |= {"column": min(set(ends) - set(marks)), "target": marks[0]}
        settings["column"] = settings["column"] or ends
    elif settings.get("target") and not settings["column"]:
        columns_left = [name for name in columns if name != settings["target"]]
        settings["column"] = (columns_left or columns)[-1]
    column = settings["column"] = settings["column"] or columns[-1]
    references = [column] if isinstance(column, str) else [*column]
    forms, meta = {}, graph.scan.meta.types if graph.scan.meta else {}
    if (mix := settings.get("mix")) and (parts := [*graph.job.source.parts]):
        require_weights(mix, parts)
    target = settings.get("target")
    if isinstance(target, list) and not settings.get("window"):
        raise UsageError("loaders.target: only a `window` takes several. Name one column.")
    if settings.get("window") and str(target).partition(".")[0] not in columns:
        target = None  # it names features, which only the fit tells
    if (one_of := settings.get("one_of")) and one_of not in (tables := _tables(steps)):
        raise UsageError(
            f"loaders.one_of: '{one_of}' is no step that gives children. {suggest(one_of, tables)}"
        )
    for reference in filter(None, [*references, target]):
        name, dot, output = reference.partition(".")
        if name not in columns and column_name(reference) in meta:
            continue
        if name not in columns:
            setting = "column" if reference in references else "target"
            others = suggest(name, [*columns, *meta])
            raise UsageError(f"loaders.{setting}: no step '{name}'. {others}")
        if not (step := steps[name]).node.is_readable:
            raise UsageError(f"The loaders read '{name}', which `keep: false` leaves unstored.")
        known = step.node.step.form.output_names if step.outputs is None else step.outputs
        if dot and known is not None:
            require_output(name, output, known)
        forms[reference] = step.node.step.form.of(output if dot else None)
    require_aligned(forms)
    return settings


def _tables(steps: dict[str, StepPlan]) -> list[str]:
    return [name for name, step in steps.items() if step.node.needs.rows == "expand"]
