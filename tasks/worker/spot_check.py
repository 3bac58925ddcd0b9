"""Compute a few stored rows again, to catch what a step depends on that its key does not cover."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import StaleError, explained, some
from tensorprep.storage.batch import Batch
from tensorprep.storage.format import artifact
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.index.lookup import stored_children
from tensorprep.storage.index.probes import STRAYS
from tensorprep.storage.keys import Keys
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.reader import StoredRows
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.runtime.machine import processor
from tensorprep.tasks.core.runtime.numerics import own_generators
from tensorprep.tasks.core.task import Rows, Task
from tensorprep.tasks.steps.independence import agree
from tensorprep.tasks.worker.producer import Producer


def check_rows(task: Task) -> Producer | None:
    """Raise StaleError if a stored row comes out otherwise now. It stores and counts nothing."""
    node, rows = task.rows.node, _with_all_children(task)
    if not len(rows):
        return None
    producer = Producer(task := replace(task, rows=rows), Result())
    # `own_generators` holds a lock, for which the threads of built-in steps would wait in vain.
    with own_generators() if node.runs_own_code else nullcontext():
        made = list(producer.batches())
    if not made:  # their files are rejected now
        return None
    ids = [name for done in made for name in done.rows.ids()]
    stored, entries = _stored(task, np.concatenate([done.rows.keys() for done in made]))
    samples = [part.values if isinstance(part, Ragged) else part for part in stored.parts()]
    fresh = (done.batch[at : at + 1].in_torch() for done in made for at in range(len(done.batch)))
    for at, (name, new) in enumerate(zip(ids, fresh, strict=True)):
        exact = at in entries and _rounds_alike(task, entries[at])
        if not agree(stored[at : at + 1], new, partial(_are_close, samples, exact)):
            raise _stale(node, name)
    return producer


def _with_all_children(task: Task) -> Rows:
    """Return the task's rows, except parents whose rejected children gc has deleted."""
    rows, catalog = task.rows, task.store.catalog
    if rows.node.needs.rows != "expand" or not len(rows):
        return rows
    lists, is_whole = stored_children(catalog, *rows.node.address, rows.keys())
    if len(lists.keys):
        is_gone = catalog.locate(*rows.node.address, lists.keys).is_missing
        is_whole[np.repeat(np.arange(len(rows)), lists.counts)[is_gone]] = False
    return rows[is_whole]


def _stored(task: Task, keys: Keys) -> tuple[Batch, dict[int, Entry]]:
    """Read the stored rows or their children, and return an artifact that holds each row."""
    node, counts = task.rows.node, None
    firsts = dict(enumerate(range(len(keys))))
    if node.needs.rows == "expand":
        lists = stored_children(task.store.catalog, *node.address, keys)[0]
        keys, counts = lists.keys, lists.counts
        firsts = {row: int(lists.offsets[row]) for row in np.flatnonzero(counts).tolist()}
    if not len(keys):
        return Batch([], None, counts), {}
    rows = StoredRows(task.store, *node.address, keys)
    batch, located = replace(rows.take(np.arange(len(keys))), counts=counts), rows.located
    return batch, {row: located.entries[located.files[at]] for row, at in firsts.items()}


def _rounds_alike(task: Task, entry: Entry) -> bool:
    """Whether the artifact was made in full precision, on a CPU like the one that checks it."""
    node, path = task.rows.node, task.store.catalog.folder / entry.name
    with explained(f"read {path}"):
        made = artifact.read(path, keys_only=True).metadata
    on_cpus = not node.wants_accelerator or made["device"] == task.device == "cpu"
    is_full = not any(inside.needs.low_precision for inside in node.task_nodes)
    # An upgrade of a built-in step's library may resize pixels with other rounding.
    is_full &= bool(node.step.own_code) or node.step.form.dtype != "uint8"
    return on_cpus and is_full and made.get("processor") in (None, processor())


def _are_close(samples: list[Any], exact: bool, part: int, old: Tensor, new: Tensor) -> bool:
    """Whether a stored row is the `new` one, but for rounding. `samples` has others like it."""
    if not old.numel():
        return True
    if old.is_floating_point() or old.is_complex():
        sizes = samples[part].abs().float().nan_to_num(0, 0, 0)
        if exact and old.element_size() > 2:
            # By each value's own size: a timestamp among the features must not hide the others.
            share, margin = 1e-3, 1e-3 * float(sizes[sizes > 0].median().nan_to_num())
        else:
            share, margin = 0, 3e-2 * float(sizes.max())
        is_far = ~torch.isclose(new, old, rtol=share, atol=margin + 1e-7, equal_nan=True)
    elif old.dtype == torch.uint8 and not exact and old.max() > 1:
        is_far = (old.int() - new.int()).abs() > 1  # each processor resizes in its own way
    else:
        is_far = old != new
    # In a one-hot row or a small mask, the background must not outnumber the change.
    plain = (old.abs() if old.is_complex() else old).double()
    return int(is_far.sum()) <= STRAYS * int((plain != plain.nanmedian()).sum())


def _stale(node: Node, row: str) -> StaleError:
    suspects = [n for n in node.lineage if n.step.own_code and n.step.own_code.is_spot_checked] or [
        node
    ]
    inside = [step.name for step in suspects[1:] if step in node.task_nodes]
    others = f", or {some(map(repr, inside))} above it," if inside else ""
    return StaleError(
        f"The step '{suspects[0].name}'{others} now gives other values for the row {row} than "
        "it did. It depends on something that its key does not cover, such as a "
        "file that Python does not open itself, another program, a library's version or unseeded "
        "weights. To compute it anew, list what it reads in @tp.step(files=[...]) or `files:`, "
        "or change its `salt`. @tp.step(spot_check=False) turns this check off."
    )
