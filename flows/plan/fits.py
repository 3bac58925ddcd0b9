"""Decide which training rows each fitted step stands on."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import DamageError, UsageError
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.scratch import picked
from tensorprep.storage.format.table import TEST, TRAIN
from tensorprep.storage.index.lookup import stored_state
from tensorprep.storage.joins import are_equal, key_order
from tensorprep.storage.keys import Keys, digest
from tensorprep.storage.upkeep.frozen import FrozenFit, frozen_fits
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.operation import are_new
from tensorprep.tasks.core.task import Rows


def with_fit(graph: Graph, rows: Rows) -> Rows:
    """Return the rows that the node is fitted on. Their node has the key that this fit gives it."""
    if rows.node.judges_all:
        return _all_by_preference(graph.job, rows)
    frozen = _frozen(job := graph.job, rows.node)
    if frozen and job.store.catalog.has_state(*frozen.address):
        return replace(rows[:0], node=frozen)  # it needs no rows, and sorting them takes long
    # In the order of their keys, so that the order of files or lines changes nothing.
    if rows.positions is graph.positions and are_equal(rows.keys(), graph.table.keys):
        training = rows[graph.training_order[: rows.node.needs.fit_rows]]
    else:
        training = rows[(picked(rows.table.splits, rows.positions) == TRAIN) & (rows.epochs <= 0)]
        training = training[key_order(training.keys())[: rows.node.needs.fit_rows]]
    return replace(training, node=_fitted(job, rows.node, training, frozen))


def replaces_frozen_fit(job: Job, node: Node) -> bool:
    """Whether a step that had a frozen fit is fitted anew, though no refit was asked for."""
    old = job.previous.steps.get(node.name) if job.previous and not job.options.refit else None
    is_frozen = node.fit and node.needs.frozen and not node.needs.model
    return bool(is_frozen and old and old.is_frozen and not _frozen(job, node))


def new_rows(job: Job, node: Node, keys: Keys) -> NDArray[np.bool_]:
    """Mark the rows that a filter which judges all rows together has not yet compared."""
    earlier = node.earlier_key and stored_state(job.store.catalog, node.step.kind, node.earlier_key)
    return are_new(earlier or None, keys)


def _all_by_preference(job: Job, rows: Rows) -> Rows:
    """Order the rows as `dedupe` prefers them: test, val, then train; within each by key and id."""
    splits, keys = rows.table.splits[rows.positions], rows.keys()
    high, low = np.ascontiguousarray(keys).view(">u8").reshape(-1, 2).astype(np.uint64).T
    order = np.argsort(high)
    is_tied = np.diff(high[order]) == 0
    tied = order[places := np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))]
    ids = np.array(rows[tied].ids(), object)  # as strings, each would be as long as the longest
    order[places] = tied[np.lexsort((ids, low[tied], high[tied]))]
    order = order[np.argsort(TEST - splits[order], kind="stable")]
    node = replace(rows.node, fit=digest("all rows", keys[order], splits[order]))
    return replace(rows[order], node=replace(node, earlier_key=_earlier_key(job, node)))


def _earlier_key(job: Job, node: Node) -> str | None:
    """Return the key that the node had in the previous version, if only its rows differ now."""
    records = job.previous.steps.values() if job.previous else ()
    return next((r.key for r in records if r.fit and replace(node, fit=r.fit).key == r.key), None)


def _fitted(job: Job, node: Node, training: Rows, lost: Node | None) -> Node:
    """Return the node under its fit. Only the same rows can make up for a `lost` frozen one."""
    version = node.needs.fit_version
    how = "training rows" if version == 1 else ["training rows", version]
    fresh = replace(node, fit=digest(how, training.keys()))
    if lost and lost.key != fresh.key:
        raise DamageError(
            f"The frozen statistics of '{node.name}' are damaged or missing: "
            f"{job.store.catalog.state_path(*lost.address)}. Restore that file, or use --refit."
        )
    if not len(training):
        raise UsageError(
            f"The step '{node.name}' is fitted on the training rows, and there are none. "
            "Add rows, change `split:`, or give `stats: {mean: [...], std: [...]}`."
        )
    return fresh


def _frozen(job: Job, node: Node) -> Node | None:
    """Return the node under its frozen fit: that of the previous run, or else an earlier one."""
    if not node.needs.frozen or job.options.refit or not job.previous:
        return None
    last = job.previous
    used = [FrozenFit(step, last.fields_of(name), last.id) for name, step in last.steps.items()]
    # So that trying other settings, and going back, loses no frozen fit.
    return _fit_among(node, used) or _fit_among(
        node, frozen_fits(job.store, job.name, job.store.runs(job.name))
    )


def _fit_among(node: Node, fits: Iterable[FrozenFit]) -> Node | None:
    """Find the node's fit by its key and its fields, since the step may have had another name."""
    fields = {above.needs.field for above in node.lineage if not above.inputs}
    steps = (fit.step for fit in fits if fit.step.fit and fit.fields == fields)
    candidates = ((replace(node, fit=step.fit), step.key) for step in steps)
    return next((candidate for candidate, key in candidates if candidate.key == key), None)
