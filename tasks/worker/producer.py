"""Produce a step's rows in batches, from the nearest stored step above it or from the source."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from tensorprep.errors import CancelledError, SourceChangedError
from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.format.outputs import output_names, require_output
from tensorprep.storage.format.table import NO_EPOCH
from tensorprep.storage.keys import KeyLists, Positions, runs_at
from tensorprep.storage.reader import StoredRows, read_state
from tensorprep.tasks.core.node import Input, Node
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Rows, Task
from tensorprep.tasks.devices import map_in_order, own_stream
from tensorprep.tasks.sources.base.scan import sample_keys

_BATCH_BYTES = 2 * 2**20
_MAX_BATCH_ROWS = 2**14
_CPU = torch.device("cpu")


class Producer:
    """For a fit, it gives the rows of the step's input."""

    def __init__(
        self, task: Task, result: Result, put_away: Callable[[Batch], Batch] | None = None
    ) -> None:
        self._store_children = put_away
        self._task, self._result, self._device = task, result, torch.device(task.device)
        rows, node = task.rows, task.rows.node
        self._goal = node.inputs[0] if task.is_fitting else Input(node)
        self._members: KeyLists | None = None
        if node.needs.rows == "pool":
            self._members = rows.table.members[node.work.basis].take(rows.positions)
        self._stored = {given: self._stored_rows(given) for given in node.stored_inputs}
        running = node.task_nodes[task.is_fitting :]
        self._operations = {node: self._open(node) for node in reversed(running)}

    def batches(self) -> Generator[tuple[Rows, Batch], None, None]:
        """Each batch with the rows in it; rejected rows are left out."""
        task, operations = self._task, self._operations.values()
        size = min((op.batch_size for op in operations if op.batch_size), default=self._fitting())
        threads = task.threads if all(op.threadsafe for op in operations) else None
        count = len(task.rows)
        chunks = (np.arange(start, min(start + size, count)) for start in range(0, count, size))
        with closing(map_in_order(self._produce, chunks, threads or 1)) as produced:
            for rows, batch in produced:
                if len(rows):
                    yield rows, batch
                self._stop_if_asked()

    def count(self, done: Rows) -> None:
        for node in self._operations:
            if not node.needs.view:  # a view's own task counts it
                self._result.add(node.name, done.keys(node))

    def _stop_if_asked(self) -> None:
        if self._task.stop.is_set():
            raise CancelledError("The run was cancelled; finished work is kept.")

    def _put_away(self, children: Batch) -> Batch:
        return self._store_children(children.on_cpu()) if self._store_children else children

    def _stream(self, children: Batch) -> Batch:
        self._stop_if_asked()  # one row may take an hour
        return self._put_away(children)

    def _stored_rows(self, given: Input) -> StoredRows:
        keys = self._members.keys if self._members else self._task.rows.keys(given.node)
        likely = self._task.inputs.get(given.node.key)
        rows = StoredRows(self._task.store, *given.node.address, keys, given.output, likely)
        require_output(given.node.name, given.output, output_names(rows.layout))
        return rows

    def _fitting(self) -> int:
        """How many rows make a batch."""
        stored = sum(rows.row_bytes for rows in self._stored.values())
        stored *= int(self._members.counts.max()) if self._members else 1
        row_bytes = max(self._task.rows.node.row_bytes, stored)
        most = min(
            [_MAX_BATCH_ROWS, *filter(None, (op.most_rows for op in self._operations.values()))]
        )
        return int(np.clip(_BATCH_BYTES // row_bytes, 1, most))

    def _open(self, node: Node) -> Operation:
        state = read_state(self._task.store, *node.address) if node.fit else None
        return node.step.open(self._device, state)

    def _produce(self, chunk: Positions) -> tuple[Rows, Batch]:
        made: dict[Node, Batch] = {}
        for node in self._operations:
            rows = self._task.rows[chunk]
            given = [self._given(each, made, chunk) for each in node.inputs]
            batch = Batch.beside(given + [self._samples(node, f, rows) for f in node.needs.samples])
            with own_stream(self._device if node.inputs else _CPU):
                batch, kept = self._apply(node, rows, batch)
                if len(kept) < len(chunk):
                    chunk, made = chunk[kept], {n: done.take(kept) for n, done in made.items()}
            if not len(chunk):
                return rows[:0], batch
            made[node] = batch
        with own_stream(self._device):
            return self._task.rows[chunk], self._given(self._goal, made, chunk).on_cpu()

    def _samples(self, node: Node, field: str, rows: Rows) -> Batch:
        samples = self._task.reads[field](rows.positions)
        # Hash the very bytes that are decoded: an edit must never be stored under the old key.
        if node.needs.hashes_samples:
            edited = sample_keys(samples) != rows.table.contents(field)[rows.positions]
            if edited.any():
                raise SourceChangedError(
                    f"{rows.ids()[edited.argmax()]} was changed during the run."
                )
        return Batch(cast(Values, samples))

    def _given(self, given: Input, made: dict[Node, Batch], chunk: Positions) -> Batch:
        if given.node in made:
            return made[given.node].output(given.output, given.node.name)
        if not (members := self._members):
            return self._stored[given].take(chunk)
        children = self._stored[given].take(runs_at(members.offsets, chunk))
        return replace(children, counts=members.offsets[chunk + 1] - members.offsets[chunk])

    def _apply(self, node: Node, rows: Rows, batch: Batch) -> tuple[Batch, Positions]:
        """What the node gives, and for which of the rows."""
        rejected: dict[int, str] = {}
        info = RowInfo(
            rows.ids,
            rows.table.contents(node.work.basis)[rows.positions],
            rows.labels,
            rows.epochs if node.epochs else np.full(len(rows), NO_EPOCH),
            self._result.notice,
            rejected.__setitem__,
            self._task.action == "check",
            self._stop_if_asked,
            self._stream,
        )
        batch = self._operations[node].apply(batch, info)
        if node.needs.rows == "expand" and not self._operations[node].streams:
            batch = replace(self._put_away(batch.children), counts=batch.counts)
        if rejected:
            keys = rows.keys(node)
            self._result.reject(node.key, {keys[at].tobytes(): why for at, why in rejected.items()})
        return batch, np.delete(np.arange(len(rows)), list(rejected))
