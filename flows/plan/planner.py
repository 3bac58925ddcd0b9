"""Work out what a run has to compute."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import UsageError, suggest
from tensorprep.flows.plan.fits import with_fits
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.plan.rejections import Rejected, rejections
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.table import TRAIN
from tensorprep.storage.format.version import Version
from tensorprep.storage.keys import Keys, Positions, as_keys, find, firsts
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.task import Rows
from tensorprep.tasks.sources.base.remarks import Rejection


@dataclass(frozen=True)
class StepPlan:
    everything: Rows  # each row that the column holds
    keys: Keys
    distinct: int
    needed: NDArray[np.bool_]
    lacks_state: bool
    non_finite: NDArray[np.bool_]  # of the stored rows

    @property
    def node(self) -> Node:
        return self.everything.node

    @property
    def missing(self) -> Rows:
        """One of each distinct row that has to be computed."""
        return self.everything[self.needed][firsts(self.keys[self.needed])]

    @property
    def lacks_fit(self) -> bool:
        return self.lacks_state and self.node.fit is not None

    @property
    def is_done(self) -> bool:
        return not self.lacks_state and not self.needed.any()


@dataclass(frozen=True)
class Plan:
    graph: Graph
    accepted: Positions  # in the graph's table
    rejected: list[Rejection]
    version: Version
    steps: dict[str, StepPlan]
    loaders: dict[str, Any]

    @property
    def job(self) -> Job:
        return self.graph.job

    @property
    def is_done(self) -> bool:
        return all(step.is_done for step in self.steps.values())

    @property
    def selections(self) -> list[StepPlan]:
        """The steps that may reject rows, which changes the version and the fits."""
        return [step for step in self.steps.values() if step.node.step.rows == "select"]

    def stage(self) -> list[StepPlan]:
        """The steps that can run now: all but those that wait for a fit whose rows may change."""
        return [step for step in self.steps.values() if not self._must_wait(step)]

    def _must_wait(self, step: StepPlan) -> bool:
        above = [self.steps[node.name] for node in step.node.lineage()][1:]
        if above and self._must_wait(above[0]):
            return True
        inputs = above + self.selections if step.lacks_fit else []
        return any(s.lacks_state or (s.node.stores_rows and not s.is_done) for s in inputs)


def make_plan(
    graph: Graph, recent: Rejected | None = None, claim: Callable[[list[str]], None] | None = None
) -> Plan:
    """Changes nothing. A run may `claim` the keys from gc before the store is searched for them."""
    job, table, nodes = graph.job, graph.table, graph.nodes
    reasons: dict[bytes, str] = {}
    for node in (node for node in nodes if node.step.rows == "select"):
        reasons |= rejections(job.store.index, node.key, recent or {})
    is_rejected = find(table.keys, as_keys(reasons)) >= 0
    rejected = [
        (table.ids[at], reasons[table.keys[at].tobytes()]) for at in np.flatnonzero(is_rejected)
    ]
    if len(accepted := np.flatnonzero(~is_rejected)):
        nodes = with_fits(graph, accepted)
    columns = {node.name: node.column() for node in nodes}
    version = Version(table.take(accepted) if rejected else table, columns)
    if claim:
        claim([version.id, *(node.key for node in nodes)])
    steps = _passed_on({node.name: _plan_step(graph, node, accepted, version) for node in nodes})
    loaders = _loader_settings(job, version)
    return Plan(graph, accepted, sorted(graph.scan.rejected + rejected), version, steps, loaders)


def _plan_step(graph: Graph, node: Node, accepted: Positions, version: Version) -> StepPlan:
    catalog = graph.job.store.catalog
    positions, epochs = version.rows.copies(node.epochs)
    keys = version.keys(node.column())
    needed, non_finite = np.zeros((2, len(keys)), bool)
    if node.stores_rows:
        located = catalog.locate(*node.address, keys)
        needed, non_finite = located.files < 0, catalog.non_finite(located)
    lacks_state = node.has_state and not catalog.has_state(*node.address)
    everything = Rows(node, graph.table, accepted[positions], epochs)
    return StepPlan(everything, keys, int(firsts(keys).sum()), needed, lacks_state, non_finite)


def _passed_on(steps: dict[str, StepPlan]) -> dict[str, StepPlan]:
    """A step that stores no rows computes just those that another step asks of it."""
    needed = {name: step.needed for name, step in steps.items()}
    for name, step in reversed(steps.items()):
        if (above := step.node.input) is None or above.stores_rows:
            continue
        rows, asked = step.everything, needed[name]
        if step.lacks_fit:
            asked = asked | ((rows.table.splits[rows.positions] == TRAIN) & (rows.epochs <= 0))
        if above.epochs != step.node.epochs:
            asked = np.isin(steps[above.name].everything.positions, rows.positions[asked])
        needed[above.name] = needed[above.name] | asked
    for name, step in steps.items():
        if step.node.needs.view and step.node.input:  # it counts the rows that are new to it
            needed[name] = needed[step.node.input.name] | step.lacks_state
    return {name: replace(step, needed=needed[name]) for name, step in steps.items()}


def _loader_settings(job: Job, version: Version) -> dict[str, Any]:
    settings = job.pipeline.loaders.model_dump()
    column = settings["column"] = settings["column"] or list(version.columns)[-1]
    for name in [column] if isinstance(column, str) else column:
        if name not in version.columns:
            raise UsageError(f"loaders.column: no step '{name}'. {suggest(name, version.columns)}")
        if not version.columns[name].kept:
            raise UsageError(f"The loaders read '{name}', which `keep: false` leaves unstored.")
    return settings
