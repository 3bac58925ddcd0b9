"""Produce a step's rows in batches, from the nearest stored step above it or from the source."""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from tensorprep.errors import CancelledError, SourceChangedError
from tensorprep.storage.format.version import NO_EPOCH
from tensorprep.storage.keys import Positions
from tensorprep.storage.reader import StoredRows
from tensorprep.storage.tensors import Batch
from tensorprep.tasks.devices import map_in_order, own_stream
from tensorprep.tasks.sources.base.scan import sample_keys
from tensorprep.tasks.steps.facts import Facts
from tensorprep.tasks.steps.load import load
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.operations import operation
from tensorprep.tasks.work import Context, Work

_BATCH_BYTES = 2 * 2**20
_MAX_BATCH_ROWS = 2**14


class Producer:
    """Unless it is to `compute` them, rows that the work's step has stored are just read."""

    def __init__(
        self, context: Context, work: Work, *, compute: bool, is_spot_check: bool = False
    ) -> None:
        self._context, self._work, self._is_spot_check = context, work, is_spot_check
        self._stored: StoredRows | None = None
        self.steps: list[Node] = []  # those that run, from the top
        for node in work.node.lineage():
            if node.stores_rows and not (compute and node is work.node):
                self._stored = StoredRows(context.store, node.kind, node.key, work.keys(node))
                break
            self.steps.insert(0, node)
        self._operations = {
            node: operation(node, context.store, context.device)
            for node in self.steps
            if node.parent
        }

    def batches(self) -> Generator[tuple[Work, Batch], None, None]:
        """Each batch with the rows in it; rejected rows are left out."""
        operations = self._operations.values()
        by_bytes = int(np.clip(_BATCH_BYTES // self._work.node.row_bytes, 1, _MAX_BATCH_ROWS))
        size = min((op.batch_size for op in operations if op.batch_size), default=by_bytes)
        threads = self._context.workers if all(op.threadsafe for op in operations) else 1
        everything = np.arange(len(self._work))
        chunks = (everything[start : start + size] for start in range(0, len(everything), size))
        with closing(map_in_order(self._produce, chunks, threads)) as produced:
            for work, batch in produced:
                if len(work):
                    yield work, batch
                if self._context.ledger.stop.is_set():
                    raise CancelledError("The run was cancelled; finished work is kept.")

    def _produce(self, positions: Positions) -> tuple[Work, Batch]:
        work = self._work[positions]
        if self._stored:
            batch = self._stored.take(positions)
        else:
            work, batch = self._load(work)
        contents, notice = work.source.contents[work.rows], self._context.ledger.notice
        with own_stream(self._context.device):
            for node, step in self._operations.items() if len(work) else ():
                epochs = work.epochs if node.epochs else np.full(len(work), NO_EPOCH)
                facts = Facts(work.ids, contents, work.labels, epochs, notice, self._is_spot_check)
                batch = step.apply(batch, facts)
            return work, batch.on_cpu()

    def _load(self, work: Work) -> tuple[Work, Batch]:
        node = self.steps[0]
        samples, keys = self._context.scan.read(work.rows), work.keys(node)
        # Hash the very bytes that are decoded: an edit must never be stored under the old key.
        # A table's cells are in memory since the scan, and cannot have changed.
        is_table = self._context.scan.modality == "table"
        if (
            not is_table
            and (edited := sample_keys(samples) != work.source.contents[work.rows]).any()
        ):
            raise SourceChangedError(f"{work[edited].ids()[0]} was changed during the run.")
        values, rejected = load(node, samples, work.ids)
        for position, reason in rejected.items():
            self._context.ledger.reject(node.key, keys[position].tobytes(), reason)
        return work[np.delete(np.arange(len(work)), list(rejected))], Batch(values)
