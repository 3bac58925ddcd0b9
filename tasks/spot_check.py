"""Compute a few stored rows again, to catch what an own step reads that its key does not cover."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import StaleError, explained
from tensorprep.storage import artifact
from tensorprep.storage.catalog import Entry
from tensorprep.storage.index import Index
from tensorprep.storage.reader import StoredRows
from tensorprep.storage.tensors import Values
from tensorprep.tasks.devices import processor
from tensorprep.tasks.ledger import Ledger
from tensorprep.tasks.numerics import standard_numerics
from tensorprep.tasks.producer import Producer
from tensorprep.tasks.steps.augment import own_generators
from tensorprep.tasks.steps.independence import STRAYS, are_close
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.work import Context, Work


@standard_numerics()
def check_rows(context: Context, work: Work) -> None:
    """Stores nothing, and counts nothing."""
    node, context = work.node, replace(context, ledger=Ledger(Index(None)))
    producer = Producer(context, work, compute=True, is_spot_check=True)
    with own_generators(), closing(producer.batches()) as batches:
        for done, batch in batches:
            rows = StoredRows(context.store, node.kind, node.key, done.keys())
            stored = rows.take(np.arange(len(done)))
            for at, name in enumerate(done.ids()):
                entry = rows.located.entries[rows.located.files[at]]
                exact = _rounds_alike(context, node, entry)
                old, new = stored[at : at + 1], batch[at : at + 1]
                pairs = (old.values, new.values), (old.targets, new.targets)
                if not all(_agree(before, now, exact) for before, now in pairs):
                    raise _stale(producer.steps, name)


def _rounds_alike(context: Context, node: Node, entry: Entry) -> bool:
    """Whether the artifact was made in full precision, on a CPU like the one that checks it."""
    path = context.store.catalog.folder / entry.name
    with explained(f"read {path}"):
        made = artifact.read(path, keys_only=True).metadata
    on_cpus = not node.wants_accelerator or made["device"] == context.device.type == "cpu"
    is_full = all(step.params.get("precision", "fp32") == "fp32" for step in node.task_steps())
    return on_cpus and is_full and made.get("processor") in (None, processor())


def _agree(old: Values | None, new: Values | None, exact: bool) -> bool:
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return type(old) is type(new) and old == new
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if exact and old.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        # By each value's own size: a timestamp among the features must not hide the others.
        sizes = old.abs().nan_to_num(0, 0, 0)
        usual = float(sizes[sizes > 0].median().nan_to_num())
        far = ~torch.isclose(new, old, rtol=1e-3, atol=1e-3 * usual + 1e-7, equal_nan=True)
    elif not exact and old.dtype == torch.uint8:  # each processor resizes in its own way
        far = (old.int() - new.int()).abs() > 1
    else:
        return are_close(old, new, exact)
    return int(far.sum()) <= STRAYS * old.numel()


def _stale(steps: list[Node], row: str) -> StaleError:
    names = " or ".join(f"'{step.name}'" for step in steps if step.code)
    return StaleError(
        f"The step {names} now gives other values for the row {row} than the store holds. It "
        "depends on something that its key does not cover, such as a file, another program, a "
        "library's version or unseeded weights. To compute it anew, list what it reads in "
        "@tp.step(files=[...]) or `files:`, or change its `salt`. To keep the stored rows, use "
        "@tp.step(spot_check=False)."
    )
