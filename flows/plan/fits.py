"""Decide which training rows each fitted step stands on."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tensorprep.errors import DamageError, UsageError
from tensorprep.flows.plan.graph import FITTED
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.version import NO_EPOCH, TRAIN, Rows
from tensorprep.storage.keys import Positions, digest, key_order
from tensorprep.storage.upkeep.frozen import frozen_fits
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.work import Work

_CALIBRATION_ROWS = 64


def with_fits(job: Job, nodes: list[Node], source: Rows, accepted: Positions) -> list[Node]:
    fitted: dict[str, Node] = {}
    for node in nodes:
        node = replace(node, parent=fitted[node.parent.name] if node.parent else None)
        if node.params.get("stats") == FITTED or node.params.get("precision") == "int8":
            node = _fitted(job, node, training_work(node, source, accepted))
        fitted[node.name] = node
    return list(fitted.values())


def training_work(node: Node, source: Rows, accepted: Positions) -> Work:
    """In the order of their keys, so that the order of files or lines changes nothing."""
    rows = accepted[source.splits[accepted] == TRAIN]
    work = Work(node, source, rows, np.full(len(rows), 0 if node.epochs else NO_EPOCH))
    return work[key_order(work.keys())[: _CALIBRATION_ROWS if node.kind == "embed" else None]]


def _fitted(job: Job, node: Node, training: Work) -> Node:
    fresh = replace(node, fit=digest("training rows", training.keys()))
    frozen = _frozen(job, node)
    if frozen and frozen.key != fresh.key:
        if not job.store.catalog.sound(node.kind, frozen.key, "params"):
            raise DamageError(
                f"The frozen statistics of '{node.name}' are damaged or missing: "
                f"{job.store.catalog.path(node.kind, frozen.key)}. "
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
    if not node.extras["freeze"] or job.options.refit or not job.previous:
        return None
    if found := _fit_among(node, job.previous.steps.values()):
        return found
    # So that trying other settings, and going back, loses no frozen fit.
    earlier = frozen_fits(job.store, job.name, job.store.runs(job.name))
    return _fit_among(node, (fit.step for fit in earlier))


def _fit_among(node: Node, steps: Iterable[dict[str, Any]]) -> Node | None:
    """By key, since the step may have had another name."""
    candidates = ((replace(node, fit=step["fit"]), step["key"]) for step in steps if step["fit"])
    return next((candidate for candidate, key in candidates if candidate.key == key), None)
