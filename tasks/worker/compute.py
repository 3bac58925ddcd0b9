"""Store a step's rows, or its fitted state."""

from contextlib import closing
from dataclasses import replace

from tensorprep.storage.format.state import State
from tensorprep.storage.writer import Origin, RowWriter, write_state
from tensorprep.tasks.core.operation import as_tensor
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Task
from tensorprep.tasks.devices import processor
from tensorprep.tasks.worker.producer import Producer


def compute_rows(task: Task, result: Result) -> None:
    """What is finished is kept, whatever happens."""
    rows, node, catalog = task.rows, task.rows.node, task.store.catalog
    if node.needs.view:
        if not node.fit and not catalog.has_state(*node.address):
            write_state(task.store, _origin(task), State(node.step.statistics(None), {}))
        result.add(node.name, rows.keys())
        return
    # An earlier try, or another run, may have stored some of them since the plan was made.
    if not len(rows := rows[catalog.locate(*node.address, rows.keys()).files < 0]):
        return
    producer = Producer(replace(task, rows=rows), result)
    writer = RowWriter(task.store, _origin(task))
    try:
        with closing(producer.batches()) as batches:
            for done, batch in batches:
                writer.add(done.keys(), batch)
                producer.count(done)
    finally:
        writer.flush()


def fit_state(task: Task, result: Result) -> None:
    node, seen = task.rows.node, 0
    assert node.input and task.codec
    producer = Producer(replace(task, rows=replace(task.rows, node=node.input)), result)
    fitter = node.step.fitter(task.codec)
    with closing(producer.batches()) as batches:
        for done, batch in batches:
            fitter.add(as_tensor(node.name, batch.values))
            producer.count(done)
            seen += len(done)
    if seen == len(task.rows):  # else rows were rejected just now, and the step has another key
        tensors, metadata = fitter.state()
        write_state(task.store, _origin(task), State(tensors, {"rows": seen} | metadata))


def _origin(task: Task) -> Origin:
    node = task.rows.node
    step, model = node.step, node.needs.model
    with_model = f" with {model.name}" if model else ""
    return Origin(
        step={"name": node.name, "kind": step.kind, "key": node.key},
        params=node.settings,
        inputs={"step": node.input.key if node.input else None, "training_rows": node.fit},
        description=f"The {step.kind} step '{node.name}'{with_model}, applied to {step.made_from}",
        device=task.device if node.input else "cpu",
        hub_commit=model.commit if model else None,
        flow_run_id=task.flow_run_id,
        processor=processor(),
    )
