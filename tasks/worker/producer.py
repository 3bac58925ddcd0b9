"""Produce a step's rows in batches, from the nearest stored step above it or from the source."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from tensorprep.errors import CancelledError, SourceChangedError
from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.format.outputs import holds_records, output_names, require_output
from tensorprep.storage.format.table import NO_EPOCH
from tensorprep.storage.keys import KeyLists, Keys, Positions, as_keys, runs_at
from tensorprep.storage.reader import StoredRows
from tensorprep.tasks.core.node import Input, Node
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.runtime.devices import CPU, Device, own_stream
from tensorprep.tasks.core.runtime.numerics import without_turns
from tensorprep.tasks.core.runtime.threads import map_in_order
from tensorprep.tasks.core.samples import sample_keys
from tensorprep.tasks.core.task import Rows, Task
from tensorprep.tasks.worker.applying import Applier, as_taken, open_step
from tensorprep.tasks.worker.pacing import BATCH_SECONDS, Pace, SharedPace
from tensorprep.tasks.worker.parallel import RemoteApplier
from tensorprep.tasks.worker.rekeying import Rekeyer

_BATCH_BYTES = 2 * 2**20
_MAX_BATCH_ROWS = 2**14
_FIRST_ROWS = 32


class Produced(NamedTuple):
    rows: Rows
    keys: Keys  # under which the step holds them
    batch: Batch


class Producer:
    """Computes a task's rows in batches. For a fit, it gives the rows of the step's input."""

    def __init__(
        self,
        task: Task,
        result: Result,
        put_away: Callable[[Batch], Batch] | None = None,
        applier: Applier | None = None,
    ) -> None:
        """An `applier` takes the place of the step's own."""
        self._store_children = put_away
        self._task, self._result, self._device = task, result, Device(task.device)
        rows, node = task.rows, task.rows.node
        self._goals = node.inputs if task.reads_inputs else (Input(node),)
        self._members: KeyLists | None = None
        if node.needs.rows == "pool":
            self._members = rows.table.members[node.work.basis].take(rows.positions)
        self._stored = {given: self._stored_rows(given) for given in node.stored_inputs}
        self._rekeys = task.action not in ("check", "retry")
        is_large = len(rows) >= (node.needs.parallel_from or math.inf) and not node.runs_own_code
        is_parallel = node.needs.parallel or (is_large and (task.threads or 1) > 1)
        self._processes = task.processes if is_parallel and task.action == "compute" else None
        self._appliers = {
            inside: applier if applier and inside is node else self._applier(inside)
            for inside in reversed(node.task_nodes[task.reads_inputs :])
        }
        self.rekeyer = Rekeyer(task, result)
        self.first_inputs: dict[Node, Batch] = {}
        self._pace, self._error = self._paced(), cast(Exception | None, None)

    def operation(self, node: Node) -> Operation:
        return self._appliers[node].operation

    def batches(self) -> Generator[Produced, None, None]:
        """Yield each batch, without the rejected rows and those that need another plan."""
        is_threadsafe = all(
            applier.operation.threadsafe and not node.step.own_code
            for node, applier in self._appliers.items()
        )
        threads = self._task.threads if is_threadsafe else None
        if self._processes:  # twice as many, so that none waits for its next batch
            threads = 2 * self._processes.count
        with closing(map_in_order(self._produce, self._pace, threads or 1)) as batches:
            for produced in batches:
                if len(produced.rows):
                    yield produced
                if self._error:
                    raise self._error
                self._stop_if_asked()

    def count(self, done: Produced) -> None:
        for node in self._appliers:
            if not node.needs.view:  # a view's own task counts it
                is_goal = node is done.rows.node
                self._result.add(node.name, done.keys if is_goal else done.rows.keys(node))

    def _applier(self, node: Node) -> Applier:
        store = self._task.store
        if self._processes and node.inputs:
            return RemoteApplier(node, store, self._device, self._processes)
        return Applier(node, open_step(store, node, self._device), by_row=self._rekeys)

    def _paced(self) -> Pace:
        operations = {node: applier.operation for node, applier in self._appliers.items()}
        sizes = (operation.batch_size for operation in operations.values())
        most = min(filter(None, sizes), default=self._fitting())
        # Nothing foretells how long the user's code takes.
        untimed = [op for n, op in operations.items() if n.step.own_code and not op.batch_size]
        first = min((1 if op.is_row_wise else _FIRST_ROWS for op in untimed), default=None)
        if self._processes:
            return SharedPace(len(self._task.rows), most, first, self._processes.count)
        return Pace(len(self._task.rows), most, first)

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
        if not holds_records(rows.layout):
            require_output(given.node.name, given.output, output_names(rows.layout))
        return rows

    def _fitting(self) -> int:
        """Return how many rows make a batch, going by their size."""
        stored = sum(rows.row_bytes for rows in self._stored.values())
        stored *= int(self._members.counts.max()) if self._members else 1
        row_bytes = max(self._task.rows.node.row_bytes, stored)
        limits = (applier.operation.most_rows for applier in self._appliers.values())
        most = min([_MAX_BATCH_ROWS, *filter(None, limits)])
        return int(np.clip(_BATCH_BYTES // row_bytes, 1, most))

    def _produce(self, chunk: Positions) -> Produced:
        made: dict[Node, Batch] = {}
        keys = None
        for node in self._appliers:
            rows = self._task.rows[chunk]
            given = [self._given(each, made, chunk) for each in node.inputs]
            batch = Batch.beside(given + [self._samples(node, f, rows) for f in node.needs.samples])
            self.first_inputs.setdefault(node, batch := as_taken(node, batch))
            with own_stream(self._device if node.inputs else CPU):
                batch, kept, keys = self._apply(node, chunk, batch)
                if len(kept) < len(chunk):
                    chunk, made = chunk[kept], {n: done.take(kept) for n, done in made.items()}
            if not len(chunk):
                return Produced(rows[:0], as_keys([]), batch)
            made[node] = batch
        rows = self._task.rows[chunk]
        with own_stream(self._device):
            batch = Batch.beside([self._given(goal, made, chunk) for goal in self._goals]).on_cpu()
        return Produced(rows, rows.keys() if keys is None else keys, batch)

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
            return self._stored[given].take_arrays(chunk)
        children = self._stored[given].take_arrays(runs_at(members.offsets, chunk))
        return replace(children, counts=members.offsets[chunk + 1] - members.offsets[chunk])

    def _apply(
        self, node: Node, chunk: Positions, batch: Batch
    ) -> tuple[Batch, Positions, Keys | None]:
        """Return a node's values, the rows that it kept, and their keys if they read files."""
        rows = self._task.rows[chunk]
        # On a worker, nobody has chosen which tasks run beside this one.
        with without_turns() if node.needs.unlocked and not self._task.lease else nullcontext():
            outcome = self._appliers[node](batch, self.row_info(node, rows))
        if node is rows.node:
            self._pace.note(len(chunk), outcome.seconds)
        self._result.rejected_by_files.update([node.key] * outcome.rejects_by_files)
        batch, kept, keys = outcome.made, outcome.kept, None
        if outcome.rows < len(chunk):
            self._pace.go_on_at(int(chunk[outcome.rows]))
            self._error = outcome.error
        if outcome.rejected:
            planned = rows.keys(node).tolist()
            self._result.reject(node.key, {planned[at]: r for at, r in outcome.rejected.items()})
        if self._rekeys and len(kept) and (outcome.traces or node.is_traced):
            traces = [outcome.traces.get(at, {}) for at in kept.tolist()]
            self.rekeyer.add_linked(node, self._appliers[node].take_linked())
            keys = self.rekeyer.keys(node, rows[kept], traces)
        if keys is not None and node is not rows.node:
            # The keys of the steps below follow from these, so the next plan takes such rows up.
            as_planned = np.flatnonzero(keys == rows[kept].keys(node))
            batch, kept, keys = batch.take(as_planned), kept[as_planned], None
        if node.needs.rows == "expand" and not self.operation(node).streams:
            batch = replace(self._put_away(batch.children), counts=batch.counts)
        return batch, kept, keys

    def row_info(self, node: Node, rows: Rows) -> RowInfo:
        stop, deadline = self._task.stop, time.monotonic() + BATCH_SECONDS
        return RowInfo(
            rows.ids,
            rows.table.contents(node.work.basis)[rows.positions],
            rows.labels_for(node),
            rows.epochs if node.epochs else np.full(len(rows), NO_EPOCH),
            self._result.notice,
            is_spot_check=self._task.is_checking,
            stop_if_asked=self._stop_if_asked,
            put_away=self._stream,
            is_overdue=lambda: stop.is_set() or time.monotonic() > deadline,
        )
