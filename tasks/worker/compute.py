"""Store a step's rows, or its fitted state."""

import time
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import compress
from typing import Any

from tensorprep.storage.children import ChildWriter
from tensorprep.storage.format.state import State
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.index.lookup import stored_state
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import as_keys
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.reader import StoredRows
from tensorprep.storage.writer import Origin, RowWriter, write_state
from tensorprep.tasks.core.operation import Compared, Fitter, MergingFitter, are_new, as_numbers
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.runtime.machine import processor
from tensorprep.tasks.core.task import Rows, Task
from tensorprep.tasks.worker.applying import Applier, as_taken
from tensorprep.tasks.worker.probing import take_probes
from tensorprep.tasks.worker.producer import Producer
from tensorprep.tasks.worker.rejections import store_rejections

FLUSH_SECONDS = 20  # the most work that a kill loses, besides the batch in hand
_ANSWER_BYTES = 2**22  # at which an external step's rows are written; texts are copied twice for it


def compute_rows(task: Task, result: Result, applier: Applier | None = None) -> None:
    """Compute and store a task's rows. Those that are finished are kept, whatever happens."""
    rows, node, catalog = task.rows, task.rows.node, task.store.catalog
    if node.needs.view:
        if not node.fit and not catalog.has_state(*node.address):
            write_state(task.store, _origin(task), State(node.step.statistics(None), {}))
        result.add(node.name, rows.keys())
        return
    if not len(rows):
        return
    writer: ChildWriter | RowWriter
    if node.needs.rows == "expand":
        writer = ChildWriter(task.store, _origin(task))
    else:
        stored = catalog.sound(*node.address, "rows") if task.stored is None else task.stored
        if not len(rows := _still_missing(rows, stored, catalog)):
            return
        writer = RowWriter(task.store, _origin(task), stored)
    put_away = writer.put_away if isinstance(writer, ChildWriter) else None
    producer = Producer(task := replace(task, rows=rows), result, put_away, applier)
    flushed = last = time.monotonic()
    answer_bytes = 0
    try:
        with closing(producer.batches()) as batches:
            for number, done in enumerate(batches):
                if not number:
                    take_probes(task, producer)
                writer.add(done.keys, done.batch)
                producer.count(done)
                now = time.monotonic()
                answer_bytes += done.batch.nbytes if node.needs.external else 0
                is_late = (now - flushed) + (now - last) > FLUSH_SECONDS  # by the next batch's end
                if is_late or answer_bytes > _ANSWER_BYTES:
                    producer.rekeyer.flush()
                    writer.flush()
                    flushed, answer_bytes = now, 0
                last = now
    finally:
        producer.rekeyer.flush()
        writer.flush()
        result.written += writer.written
        store_rejections(task, result)


def fit_state(task: Task, result: Result) -> None:
    """Fit a step and store its state. A tally puts its fitter into the result instead."""
    node, seen = task.rows.node, 0
    assert task.codec
    compared = _compared(task) if node.judges_all else None
    fitter = node.step.grouper(compared) if compared else node.step.fitter(task.codec)
    producer = Producer(task, result)
    with closing(producer.batches()) as batches:
        for done in batches:
            values = as_numbers(node.name, as_taken(node, done.batch).values)
            for _, alike in values.by_shape() if isinstance(values, Ragged) else [(None, values)]:
                fitter.add(alike)
            producer.count(done)
            seen += len(done.rows)
    take_probes(task, producer)
    producer.rekeyer.flush()
    store_rejections(task, result)
    if seen < len(task.rows):  # rows were rejected or rekeyed just now, so the step has another key
        return
    if task.action == "tally":
        result.found = fitter
        return
    _store_fit(task, fitter)
    if compared:
        result.add(node.name, compared.keys[are_new(compared.earlier, compared.keys)])


def merge_tallies(task: Task, tallies: list[MergingFitter]) -> None:
    """Merge fitters that together have seen all the task's rows, and store their state."""
    for other in tallies[1:]:
        tallies[0].merge(other)
    _store_fit(task, tallies[0])


def _compared(task: Task) -> Compared:
    rows, node, store = task.rows, task.rows.node, task.store
    earlier = node.earlier_key and stored_state(store.catalog, node.step.kind, node.earlier_key)

    @cache
    def stored() -> StoredRows:
        above, output = node.inputs[0].node.inputs[0]
        return StoredRows(store, *above.address, rows.keys(above), output)

    return Compared(rows.keys(), earlier or None, lambda at: stored().take_arrays(at))


def _store_fit(task: Task, fitter: Fitter) -> None:
    tensors, metadata = fitter.state()
    write_state(task.store, _origin(task), State(tensors, {"rows": len(task.rows)} | metadata))


def _still_missing(rows: Rows, stored: list[Entry], catalog: Catalog) -> Rows:
    """Leave out the rows that an earlier try, or another run, has stored since the plan.

    Only artifacts that start with one of these rows are searched.
    """
    keys = rows.keys()
    are_near = contains(keys, as_keys(entry.first_key for entry in stored))
    return rows[catalog.locate_in([*compress(stored, are_near)], keys).is_missing]


def _origin(task: Task) -> Origin:
    node = task.rows.node
    step, model = node.step, node.needs.model
    with_model = f" with {model.name}" if model else ""
    inputs: dict[str, Any] = {"step": node.input and node.input.key, "training_rows": node.fit}
    if node.input_keys:
        inputs["all"] = node.input_keys
    return Origin(
        step={"name": node.name, "kind": step.kind, "key": node.key},
        params=node.settings,
        inputs=inputs,
        description=f"The {step.kind} step '{node.name}'{with_model}, applied to {step.made_from}",
        device=task.device if node.input else "cpu",
        hub_commit=model.commit if model else None,
        flow_run_id=task.flow_run_id,
        processor=processor(),
    )
