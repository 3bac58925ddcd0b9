"""Scan a job's source, and settle every default of its steps, which gives each step its key."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tensorprep.flows.plan.exclusion import without_excluded
from tensorprep.flows.plan.previous.splits import with_kept_splits
from tensorprep.flows.plan.wiring import (
    Inputs,
    field_of,
    inputs_of,
    leader_of,
    require_fitting_inputs,
    require_room_for,
)
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.scratch import counting, picked, where
from tensorprep.storage.format.table import TRAIN, Table
from tensorprep.storage.index.probes import Libraries, library_versions
from tensorprep.storage.joins import firsts, key_order
from tensorprep.storage.keys import Positions
from tensorprep.tasks.core.card import Card, Wishes
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.node import Input, Node
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Scope, Step
from tensorprep.tasks.sources.base.cache import Delegation
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import arrange
from tensorprep.tasks.sources.base.strata import draws, ranked, strata
from tensorprep.tasks.sources.base.timeline import split_by_time
from tensorprep.tasks.sources.listing import Objects
from tensorprep.tasks.sources.registry import codec_of
from tensorprep.tasks.sources.scanning import scan_source
from tensorprep.tasks.steps.own import is_own_code
from tensorprep.tasks.steps.registry import step_class, step_specs


@dataclass(frozen=True)
class Graph:
    job: Job
    scan: Scan
    codecs: dict[str, Codec]  # by basis
    table: Table  # all that the scan found, before any step has dropped a row
    nodes: list[Node]  # each after its inputs; those to be fitted do not know their rows yet
    specs: dict[str, StepSpec]  # with the defaults and the options applied
    whole: Table | None  # of which a preview's table is a sample
    libraries: Libraries = field(default_factory=library_versions)

    @cached_property
    def positions(self) -> Positions:
        """The position of each row. All plans of a run share them."""
        return counting(len(self.table))

    @cached_property
    def is_first(self) -> NDArray[np.bool_]:
        """A mark on the first row with each key."""
        return firsts(self.table.keys)

    @cached_property
    def training_order(self) -> Positions:
        """The training rows, in the order of their keys."""
        rows = where(self.table.splits == TRAIN)
        return picked(rows, key_order(picked(self.table.keys, rows)))


def build_graph(
    job: Job, objects: list[Objects] | None = None, tasks: Delegation | None = None
) -> Graph:
    """Scan the source, and make the steps.

    If the scan leaves files to `tasks`, their keys are guesses, under which nothing may be stored.
    """
    pipeline, index = job.pipeline, job.store.index
    scan = scan_source(job.source, index, pipeline.folder, objects, tasks)
    split = pipeline.split or SplitSpec()
    scan = split_by_time(without_excluded(scan, pipeline), split)
    codecs = {basis: codec_of(part) for basis, part in scan.by_basis.items()}
    specs = step_specs(pipeline.steps, codecs, job.options.model, job.options.precision)
    table = arrange(scan, job.source.classes, split)
    table = with_kept_splits(job, scan, table)
    whole = table if job.options.limit else None
    if job.options.limit:
        chosen = _sample_rows(table, job.options.limit)
        scan, table = scan.take(chosen), table.take(chosen)
    file = job.source.path if job.source.path.is_file() and not job.source.query else None
    inputs, scopes = inputs_of(specs), dict[str, Scope]()
    for name, spec in specs.items():
        if inputs[name]:
            above = scopes[first := inputs[name][0].step]
            is_below = above.is_below_own_code or is_own_code(specs[first].use)
            scopes[name] = replace(above, is_below_own_code=is_below)
        else:
            basis = field_of(name, spec, list(scan.fields))
            given = codecs[basis], pipeline.folder, index, basis, job.source.titles(basis)
            scopes[name] = Scope(*given, classes=tuple(table.classes), source=file)
    return Graph(job, scan, codecs, table, _nodes(specs, inputs, scopes), specs, whole)


def _nodes(specs: dict[str, StepSpec], inputs: Inputs, scopes: dict[str, Scope]) -> list[Node]:
    kinds = {name: step_class(spec.use) for name, spec in specs.items()}
    order = sorted(specs, key=lambda name: not kinds[name].is_made_first)
    steps = {name: kinds[name].from_spec(name, specs[name], scopes[name]) for name in order}
    wishes = _wishes(steps, inputs)
    fields = {name: scopes[name].codec.form for name in specs if not inputs[name]}
    for name in fields:
        if leader := leader_of(name, specs, fields):
            wishes[leader] = replace(wishes[leader], is_followed=True)
            wishes[name] = replace(wishes[name], leader=steps[leader].settle(wishes[leader]))
    nodes: dict[str, Node] = {}
    for name, spec in specs.items():
        given = tuple(Input(nodes[step], output) for step, output in inputs[name])
        if helper := steps[name].helper:
            require_room_for(helper.name, name, specs, given[0].node)
            nodes[helper.name] = _node(helper, given, wishes[name], True, spec.salt)
            given = (Input(nodes[helper.name]),)
        nodes[name] = _node(steps[name], given, wishes[name], spec.keep, spec.salt)
    return list(nodes.values())


def _node(
    step: Step, given: tuple[Input, ...], wishes: Wishes, keep: bool, salt: str | None
) -> Node:
    above = tuple((each.node.step, each.output) for each in given)
    step = replace(step, inputs=above).settle(wishes)
    require_fitting_inputs(node := Node(step, given, keep and step.needs.keep, salt))
    return node


def _wishes(steps: dict[str, Step], inputs: Inputs) -> dict[str, Wishes]:
    """Tell each step which models read it, and whether an expansion does.

    Both pass up the first inputs, as far as another model or the step that makes the table.
    """
    models: dict[str, dict[str, Card]] = {name: {} for name in steps}
    expanded: set[str] = set()

    def above(name: str) -> Iterator[str]:
        while inputs[name] and not steps[name := inputs[name][0].step].needs.model:
            yield name
            if steps[name].needs.rows == "expand":
                return

    for name, step in steps.items():
        for other in above(name):
            if model := step.needs.model:
                models[other][name] = model
            if step.needs.rows == "expand":
                expanded.add(other)
    return {name: Wishes(name, models[name], name in expanded) for name in steps}


def _sample_rows(table: Table, limit: int) -> Positions:
    """Choose a preview's rows from each class in turn, so that a larger sample holds a smaller."""
    order, alone = draws(table.keys, "preview"), np.arange(len(table))
    by_class, is_held_out = strata(table.labels, table.classes), table.splits != TRAIN
    # A training row comes first, for the steps that are fitted.
    order -= ranked(by_class, alone, is_held_out, order).within == 0
    turns = ranked(by_class, alone, order).within
    return np.sort(np.lexsort((order, is_held_out, turns))[:limit])
