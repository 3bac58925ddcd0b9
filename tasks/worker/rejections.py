"""Store the reasons for which steps rejected rows, and try the user's steps on those again."""

from tensorprep.storage.batch import Batch
from tensorprep.storage.format.artifact import REJECTED, rejections_key
from tensorprep.storage.index.lookup import stored_rejections
from tensorprep.storage.keys import as_keys
from tensorprep.storage.writer import Origin, RowWriter
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.runtime.numerics import own_generators
from tensorprep.tasks.core.task import Rows, Task
from tensorprep.tasks.worker.producer import Producer


def store_rejections(task: Task, result: Result) -> None:
    """Store why the task's steps rejected rows, so that later plans leave those rows out."""
    for node in {node.key: node for node in task.rows.node.task_nodes}.values():
        if reasons := result.rejected.get(node.key):
            _write(task, node, reasons)


def retry_rejected(task: Task, result: Result) -> None:
    """Forget the rejections that the step no longer makes, as when a missing file has come."""
    with own_generators():
        for _ in Producer(task, tried := Result()).batches():
            pass
    result.rejected_by_files |= tried.rejected_by_files
    revise_rejections(task, task.rows, tried.rejected.get(task.rows.node.key, {}))


def revise_rejections(task: Task, rows: Rows, reasons: dict[bytes, str]) -> None:
    """Replace the stored rejections of some rows by those in `reasons`."""
    node, catalog = task.rows.node, task.store.catalog
    old, keys = stored_rejections(catalog, node.key), set(rows.keys().tolist())
    new = {key: why for key, why in old.items() if key not in keys} | reasons
    if new != old:
        for entry in catalog.entries(REJECTED, rejections_key(node.key)):
            catalog.remove(entry)
        _write(task, node, new)


def _write(task: Task, node: Node, reasons: dict[bytes, str]) -> None:
    origin = Origin(
        step={"name": node.name, "kind": REJECTED, "key": rejections_key(node.key)},
        inputs={"step": node.key},
        description=f"Why the step '{node.name}' rejected these rows",
        flow_run_id=task.flow_run_id,
    )
    if reasons:
        (writer := RowWriter(task.store, origin)).add(as_keys(reasons), Batch([*reasons.values()]))
        writer.flush()
