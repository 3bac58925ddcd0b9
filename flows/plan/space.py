"""Estimate the disk space that a plan needs."""

import shutil
from pathlib import Path

from rich.filesize import decimal

from tensorprep.errors import TensorprepError
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.keys import KEY_BYTES
from tensorprep.tasks.core.form import TEXT
from tensorprep.tasks.core.node import Node


def bytes_needed(plan: Plan) -> int:
    """Estimate the size of the missing rows. A user's step counts once it has stored some."""
    return sum(
        len(step.missing) * (_row_bytes(plan.job, step.node) + KEY_BYTES)
        for step in plan.steps.values()
        if step.node.stores_rows and step.needed.any()
    )


def bytes_free(job: Job) -> int | None:
    """Return the free space on the store's disk, or None for object storage."""
    if not isinstance(root := job.store.root, Path):
        return None
    return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free


def lack_of_room(plan: Plan) -> str | None:
    needed, free, root = bytes_needed(plan), bytes_free(plan.job), plan.job.store.root
    if free is None or needed <= free:
        return None
    return (
        f"The run needs about {decimal(needed)} in {root}, which has {decimal(free)} free. "
        "Run `tensorprep gc`, choose another --store, or set `keep: false` on `load`."
    )


def require_room(plan: Plan) -> None:
    if problem := lack_of_room(plan):
        raise TensorprepError(problem)


def _row_bytes(job: Job, node: Node) -> int:
    if stored := job.store.catalog.sound(*node.address, "rows"):
        largest = max(stored, key=lambda entry: entry.rows)
        if largest.rows > 100:
            return largest.size // largest.rows
    form = node.step.form
    if form.dtype != TEXT:
        return form.nbytes
    # A text's chunks are about as long as the text. Each has an offset too.
    return (node.step.given if node.needs.rows == "expand" else form).typical_bytes + 8
