"""Estimate the disk space that a plan needs."""

import math
import shutil
from pathlib import Path

from rich.filesize import decimal

from tensorprep.errors import TensorprepError
from tensorprep.flows.plan.planner import Plan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.keys import KEY_BYTES
from tensorprep.tasks.steps.node import Node


def bytes_needed(job: Job, plan: Plan) -> int:
    """A step of the user's counts for nothing until it has stored a row to judge by."""
    return sum(
        len(step.missing) * (_row_bytes(job, step.node) + KEY_BYTES)
        for step in plan.steps.values()
        if step.node.stores_rows and step.needed.any()
    )


def bytes_free(job: Job) -> int | None:
    """None for object storage."""
    if not isinstance(root := job.store.root, Path):
        return None
    return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free


def lack_of_room(job: Job, plan: Plan) -> str | None:
    needed, free = bytes_needed(job, plan), bytes_free(job)
    if free is None or needed <= free:
        return None
    return (
        f"The run needs about {decimal(needed)} in {job.store.root}, which has {decimal(free)} "
        "free. Run `tensorprep gc`, choose another --store, or set `keep: false` on `load`."
    )


def require_room(job: Job, plan: Plan) -> None:
    if problem := lack_of_room(job, plan):
        raise TensorprepError(problem)


def _row_bytes(job: Job, node: Node) -> int:
    if stored := job.store.catalog.sound(node.kind, node.key, "rows"):
        largest = max(stored, key=lambda entry: len(entry.key_bytes))
        return largest.size // len(largest.keys) if len(largest.keys) > 100 else _guess(node)
    return _guess(node)


def _guess(node: Node) -> int:
    if node.kind == "load":
        return node.row_bytes
    if node.kind == "augment" and node.parent:
        return 0 if node.extras["eval"] else _guess(node.parent)
    return _width(node) * (2 if "float16" in node.params else 4)


def _width(node: Node) -> int:
    if node.kind == "embed":
        return int(node.extras["card"]["width"])
    if node.parent is None:
        return math.prod(node.extras["shape"])
    return 0 if node.kind == "custom" or node.extras.get("eval") else _width(node.parent)
