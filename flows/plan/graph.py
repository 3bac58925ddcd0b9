"""Scan a job's source, and settle every default of its steps, which gives each step its key."""

from dataclasses import dataclass, replace

from tensorprep.errors import UsageError, suggest
from tensorprep.flows.plan.exclusion import without_excluded
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.table import Table
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.spec import StepSpec
from tensorprep.tasks.core.step import Scope, Step
from tensorprep.tasks.core.wishes import Wishes
from tensorprep.tasks.models.card import Card
from tensorprep.tasks.sources.base.codec import Codec
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import arrange
from tensorprep.tasks.sources.registry import codec_of
from tensorprep.tasks.sources.scanning import scan_source
from tensorprep.tasks.steps.registry import step_class, step_specs


@dataclass(frozen=True)
class Graph:
    job: Job
    scan: Scan
    codec: Codec
    table: Table  # all that the scan found
    nodes: list[Node]  # each after its input; those to be fitted do not know their rows yet


def build_graph(job: Job) -> Graph:
    pipeline, index = job.pipeline, job.store.index
    scan = without_excluded(scan_source(job.source, index, pipeline.folder), pipeline)
    codec = codec_of(scan, job.source)
    specs = step_specs(pipeline.steps, codec, job.options.model)
    nodes = _nodes(specs, Scope(codec, pipeline.folder, index))
    table = arrange(scan, job.source.classes, pipeline.split or SplitSpec())
    return Graph(job, scan, codec, table, nodes)


def _nodes(specs: dict[str, StepSpec], scope: Scope) -> list[Node]:
    inputs = _inputs_of(specs)
    kinds = {name: step_class(spec.use) for name, spec in specs.items()}
    order = sorted(specs, key=lambda name: not kinds[name].is_made_first)
    steps = {name: kinds[name].from_spec(name, specs[name], scope) for name in order}
    models = _models_below(steps, inputs)
    nodes: dict[str, Node] = {}
    for name, spec in specs.items():
        given = nodes.get(inputs[name] or "")
        above = (given.step, *given.step.above) if given else ()
        step = replace(steps[name], above=above).settle(Wishes(name, models[name]))
        nodes[name] = Node(step, given, spec.keep and step.needs.keep, spec.salt)
    return list(nodes.values())


def _models_below(
    steps: dict[str, Step], inputs: dict[str, str | None]
) -> dict[str, dict[str, Card]]:
    """For each step, those that it feeds with no other model in between."""
    below: dict[str, dict[str, Card]] = {name: {} for name in steps}
    for name, step in steps.items():
        above, model = inputs[name], step.needs.model
        while model and above and not steps[above].needs.model:
            below[above][name] = model
            above = inputs[above]
    return below


def _inputs_of(specs: dict[str, StepSpec]) -> dict[str, str | None]:
    inputs: dict[str, str | None] = {}
    for name, spec in specs.items():
        if reads_source := step_class(spec.use).reads_source:
            if spec.input:
                raise UsageError(f"The step '{name}' reads the source. Remove its `input:`.")
        elif not inputs:
            raise UsageError(f"The first step, '{name}', has no input. Put `load: {{}}` above it.")
        elif spec.input and spec.input not in inputs:
            raise UsageError(
                f"The input of '{name}' must be a step above it, and '{spec.input}' is not. "
                + suggest(spec.input, inputs)
            )
        inputs[name] = None if reads_source else spec.input or list(inputs)[-1]
    for name, spec in specs.items():
        if not spec.keep and name not in inputs.values():
            raise UsageError(f"No step reads '{name}', so it needs `keep: true` to be of any use.")
    return inputs
