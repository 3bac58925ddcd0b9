"""Work out what a run has to compute. Imports neither torch nor Prefect."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import UsageError, suggest
from tensorprep.flows.plan.fits import with_fits
from tensorprep.flows.plan.graph import build_graph
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.version import TRAIN, Rows, Version
from tensorprep.storage.keys import Keys, Positions, as_keys, find, firsts
from tensorprep.tasks.machine import usable_cores
from tensorprep.tasks.sources.base.remarks import Rejection
from tensorprep.tasks.sources.base.spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import arrange
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.work import Context, Work

if TYPE_CHECKING:
    import torch


@dataclass
class StepPlan:
    everything: Work  # each row that the column holds
    keys: Keys
    distinct: int
    needed: NDArray[np.bool_]
    lacks_params: bool
    non_finite: NDArray[np.bool_]  # of the stored rows

    @property
    def node(self) -> Node:
        return self.everything.node

    @property
    def missing(self) -> Work:
        """One of each distinct row that has to be computed."""
        return self.everything[self.needed][firsts(self.keys[self.needed])]

    @property
    def is_done(self) -> bool:
        return not self.lacks_params and not self.needed.any()


@dataclass
class Plan:
    source: Rows  # all that the scan found
    accepted: Positions
    rejected: list[Rejection]
    version: Version
    steps: dict[str, StepPlan]
    loaders: dict[str, Any]

    @property
    def is_done(self) -> bool:
        return all(step.is_done for step in self.steps.values())

    @property
    def loads(self) -> list[Node]:
        return [step.node for step in self.steps.values() if not step.node.parent]

    @property
    def may_reject(self) -> bool:
        """Whether rows are still to be loaded, which may change the version and the fits."""
        return not all(self.steps[node.name].is_done for node in self.loads)


def make_plan(job: Job) -> Plan:
    scan = job.scan()
    nodes = job.graph = job.graph or build_graph(job)
    source = arrange(scan, job.source.classes, job.pipeline.split or SplitSpec())
    reasons = {
        key: reason
        for node in nodes
        if not node.parent
        for key, reason in job.ledger.rejected(node.key).items()
    }
    is_rejected = find(source.keys, as_keys(reasons)) >= 0
    rejected = [
        (source.ids[row], reasons[source.keys[row].tobytes()])
        for row in np.flatnonzero(is_rejected)
    ]
    accepted = np.flatnonzero(~is_rejected)
    rows = source.take(accepted) if rejected else source
    if len(rows):
        nodes = with_fits(job, nodes, source, accepted)
    version = Version(rows, {node.name: node.column() for node in nodes})
    if job.lease:
        job.lease.hold([version.id, *(node.key for node in nodes)])
    steps = {node.name: _plan_step(job, node, source, accepted, version) for node in nodes}
    _pass_needs_on(steps)
    loaders = _loader_settings(job, version)
    return Plan(source, accepted, sorted(scan.rejected + rejected), version, steps, loaders)


def context_of(
    job: Job, plan: Plan, device: "torch.device", flow_run_id: str | None = None
) -> Context:
    workers = job.options.workers or usable_cores()
    return Context(job.store, job.scan(), job.ledger, plan.loads, device, workers, flow_run_id)


def _plan_step(
    job: Job, node: Node, source: Rows, accepted: Positions, version: Version
) -> StepPlan:
    catalog = job.store.catalog
    rows, epochs = version.rows.copies(node.epochs)
    keys = version.keys(node.column())
    needed, non_finite = np.zeros((2, len(keys)), bool)
    if node.stores_rows:
        located = catalog.locate(node.kind, node.key, keys)
        needed, non_finite = located.files < 0, catalog.non_finite(located)
    lacks_params = node.has_params and not catalog.sound(node.kind, node.key, "params")
    everything = Work(node, source, accepted[rows], epochs)
    return StepPlan(everything, keys, int(firsts(keys).sum()), needed, lacks_params, non_finite)


def _pass_needs_on(steps: dict[str, StepPlan]) -> None:
    """A step that stores no rows computes just those that another step asks of it."""
    for step in reversed(steps.values()):
        parent = steps[step.node.parent.name] if step.node.parent else None
        if parent is None or parent.node.stores_rows:
            continue
        work, asked = step.everything, step.needed
        if step.lacks_params and step.node.fit:
            asked = asked | ((work.source.splits[work.rows] == TRAIN) & (work.epochs <= 0))
        if parent.node.epochs != step.node.epochs:
            asked = np.isin(parent.everything.rows, work.rows[asked])
        parent.needed |= asked
    for step in steps.values():
        if step.node.view and step.node.parent:  # it counts the rows that are new to it
            step.needed = steps[step.node.parent.name].needed | step.lacks_params


def _loader_settings(job: Job, version: Version) -> dict[str, Any]:
    settings = job.pipeline.loaders.model_dump()
    column = settings["column"] = settings["column"] or list(version.columns)[-1]
    for name in [column] if isinstance(column, str) else column:
        if name not in version.columns:
            raise UsageError(f"loaders.column: no step '{name}'. {suggest(name, version.columns)}")
        if not version.columns[name].kept:
            raise UsageError(f"The loaders read '{name}', which `keep: false` leaves unstored.")
    return settings
