"""Estimate the disk space that a plan needs."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from tensorprep.errors import TensorprepError
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.keys import KEY_BYTES
from tensorprep.tasks.core.form import TEXT, VARIES
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.step import ImageBytes

_IMAGES_WEIGHED = 32


def bytes_needed(plan: Plan) -> int:
    """Estimate the size of the missing rows. A user's step counts once it has stored some."""
    return sum(
        len(step.missing) * (_row_bytes(plan, step.node) + KEY_BYTES)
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


def ways_to_store(plan: Plan) -> dict[str, dict[str, int]]:
    """Return the bytes of each step's whole images, as pixels and encoded."""
    steps = (
        (n, s.distinct, _weighed(plan, s.node)) for n, s in plan.steps.items() if s.node.stores_rows
    )
    return {
        name: {"pixels": rows * each.pixels, "encoded": rows * each.encoded}
        for name, rows, each in steps
        if each
    }


def _weighed(plan: Plan, node: Node) -> ImageBytes | None:
    scan, count = plan.graph.scan, len(plan.graph.table)
    is_remote = any(spec.url for spec in (plan.job.source, *plan.job.source.parts.values()))
    if node.inputs or is_remote or not count:  # a plan downloads no rows
        return None
    rows = np.unique(np.linspace(0, count - 1, _IMAGES_WEIGHED).astype(np.int64))
    read = scan.by_basis[node.needs.field].read
    with suppress(TensorprepError):  # a file has just gone
        return node.step.image_bytes(read(row)[0] for row in rows[:, None])
    return None


def _row_bytes(plan: Plan, node: Node) -> int:
    if stored := plan.job.store.catalog.sound(*node.address, "rows"):
        largest = max(stored, key=lambda entry: entry.rows)
        if largest.rows > 100:
            return largest.size // largest.rows
    form = node.step.form
    images = [f for f in form.flat.values() or [form] if f.shape == [3, VARIES, VARIES]]
    if images and node.needs.rows == "map" and (each := _weighed(plan, node.root)):
        if each.is_encoded and not node.inputs:
            return each.encoded
        return sum(each.pixels * np.dtype(image.dtype).itemsize for image in images)
    if form.dtype != TEXT:
        return form.nbytes
    # A text's chunks are about as long as the text. Each has an offset too.
    return (node.step.given if node.needs.rows == "expand" else form).typical_bytes + 8
