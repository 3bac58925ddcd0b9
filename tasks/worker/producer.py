"""Produce a step's rows in batches, from the nearest stored step above it or from the source."""

from collections.abc import Generator
from contextlib import closing
from typing import cast

import numpy as np
import torch

from tensorprep.errors import CancelledError
from tensorprep.storage.format.table import NO_EPOCH
from tensorprep.storage.keys import Positions
from tensorprep.storage.reader import StoredRows, read_state
from tensorprep.storage.tensors import Batch, Values
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Rows, Task
from tensorprep.tasks.devices import map_in_order, own_stream

_BATCH_BYTES = 2 * 2**20
_MAX_BATCH_ROWS = 2**14
_CPU = torch.device("cpu")


class Producer:
    """A fit's rows are those of its input, and are just read if that has stored them."""

    def __init__(self, task: Task, result: Result) -> None:
        self._task, self._result, self._device = task, result, torch.device(task.device)
        node = task.rows.node
        running = [] if task.action == "fit" and node.stores_rows else [*node.task_nodes()]
        self._stored: StoredRows | None = None
        if above := running[-1].input if running else node:
            self._stored = StoredRows(task.store, *above.address, task.rows.keys(above))
        self._operations = {node: self._open(node) for node in reversed(running)}

    def batches(self) -> Generator[tuple[Rows, Batch], None, None]:
        """Each batch with the rows in it; rejected rows are left out."""
        task, operations = self._task, self._operations.values()
        by_bytes = int(np.clip(_BATCH_BYTES // task.rows.node.row_bytes, 1, _MAX_BATCH_ROWS))
        size = min((op.batch_size for op in operations if op.batch_size), default=by_bytes)
        threads = task.threads if all(op.threadsafe for op in operations) else None
        everything = np.arange(len(task.rows))
        chunks = (everything[start : start + size] for start in range(0, len(everything), size))
        with closing(map_in_order(self._produce, chunks, threads or 1)) as produced:
            for rows, batch in produced:
                if len(rows):
                    yield rows, batch
                if task.stop.is_set():
                    raise CancelledError("The run was cancelled; finished work is kept.")

    def count(self, done: Rows) -> None:
        for node in self._operations:
            if not node.needs.view:  # a view's own task counts it
                self._result.add(node.name, done.keys(node))

    def _open(self, node: Node) -> Operation:
        state = read_state(self._task.store, *node.address) if node.fit else None
        return node.step.open(self._device, state)

    def _produce(self, chunk: Positions) -> tuple[Rows, Batch]:
        rows = self._task.rows[chunk]
        if self._stored:
            batch = self._stored.take(chunk)
        else:
            batch = Batch(cast(Values, self._task.read(rows.positions)))
        for node in self._operations:
            if len(rows):
                with own_stream(self._device if node.input else _CPU):
                    rows, batch = self._apply(node, rows, batch)
        with own_stream(self._device):
            return rows, batch.on_cpu()

    def _apply(self, node: Node, rows: Rows, batch: Batch) -> tuple[Rows, Batch]:
        rejected: dict[int, str] = {}
        info = RowInfo(
            rows.ids,
            rows.table.contents[rows.positions],
            rows.labels,
            rows.epochs if node.epochs else np.full(len(rows), NO_EPOCH),
            self._result.notice,
            rejected.__setitem__,
            self._task.action == "check",
        )
        batch = self._operations[node].apply(batch, info)
        if rejected:
            keys = rows.source_keys
            self._result.reject(node.key, {keys[at].tobytes(): why for at, why in rejected.items()})
            rows = rows[np.delete(np.arange(len(rows)), list(rejected))]
        return rows, batch
