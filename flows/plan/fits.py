"""Decide which training rows each fitted step stands on."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tensorprep.errors import DamageError, UsageError
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.table import NO_EPOCH, TRAIN, Table
from tensorprep.storage.keys import Positions, digest, key_order
from tensorprep.storage.upkeep.frozen import frozen_fits
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.task import Rows


def with_fits(graph: Graph, accepted: Positions) -> list[Node]:
    fitted: dict[str, Node] = {}
    for node in graph.nodes:
        node = replace(node, input=fitted[node.input.name] if node.input else None)
        if node.needs.fit:
            node = _fitted(graph.job, node, training_rows(node, graph.table, accepted))
        fitted[node.name] = node
    return list(fitted.values())


def training_rows(node: Node, table: Table, accepted: Positions) -> Rows:
    """In the order of their keys, so that the order of files or lines changes nothing."""
    positions = accepted[table.splits[accepted] == TRAIN]
    rows = Rows(node, table, positions, np.full(len(positions), 0 if node.epochs else NO_EPOCH))
    return rows[key_order(rows.keys())[: node.needs.fit_rows]]


def _fitted(job: Job, node: Node, training: Rows) -> Node:
    fresh = replace(node, fit=digest("training rows", training.keys()))
    frozen = _frozen(job, node)
    if frozen and frozen.key != fresh.key:
        if not job.store.catalog.has_state(*frozen.address):
            raise DamageError(
                f"The frozen statistics of '{node.name}' are damaged or missing: "
                f"{job.store.catalog.path(*frozen.address)}. "
                "Restore that file, or use --refit."
            )
        return frozen
    if not len(training):
        raise UsageError(
            f"The step '{node.name}' is fitted on the training rows, and there are none. "
            "Add rows, change `split:`, or give `stats: {mean: [...], std: [...]}`."
        )
    return fresh


def _frozen(job: Job, node: Node) -> Node | None:
    """The previous run's fit of this very step, or else the last one that was frozen."""
    if not node.needs.frozen or job.options.refit or not job.previous:
        return None
    if found := _fit_among(node, job.previous.steps.values()):
        return found
    # So that trying other settings, and going back, loses no frozen fit.
    earlier = frozen_fits(job.store, job.name, job.store.runs(job.name))
    return _fit_among(node, (fit.step for fit in earlier))


def _fit_among(node: Node, steps: Iterable[StepRecord]) -> Node | None:
    """By key, since the step may have had another name."""
    candidates = ((replace(node, fit=step.fit), step.key) for step in steps if step.fit)
    return next((candidate for candidate, key in candidates if candidate.key == key), None)
