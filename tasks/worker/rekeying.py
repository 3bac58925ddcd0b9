"""Give rows the keys that follow from the files that they have read, and store their traces."""

import threading
from collections import defaultdict
from functools import cache

from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.format.artifact import traces_key
from tensorprep.storage.format.version import column_keys
from tensorprep.storage.index.traces import (
    LINK,
    UNCHANGED,
    Trace,
    as_text,
    from_text,
    linked_key,
    traced_key,
)
from tensorprep.storage.keys import Keys, as_keys, as_lines
from tensorprep.storage.writer import Origin, RowWriter
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Rows, Task


class Rekeyer:
    """Corrects the keys of rows that read other files than the plan expected."""

    def __init__(self, task: Task, result: Result) -> None:
        self._task, self._result = task, result
        self._unstored: dict[Node, dict[bytes, tuple[bytes, str]]] = defaultdict(dict)
        self._lock = threading.Lock()  # a parallel step's batches come on several threads

    def keys(self, node: Node, rows: Rows, traces: list[Trace]) -> Keys | None:
        """Return the keys under which the node's column holds those rows, or None without files."""
        planned = rows.table.traces.get(node.work.basis) if node.is_traced else None
        if not (planned or any(traces)):
            return None
        assert node.step.own_code
        state_of, keys = cache(node.step.own_code.surroundings.state_of), []

        def is_other(entry: str, state: str) -> bool:
            return state != (UNCHANGED if entry.startswith(LINK) else state_of(entry))

        inputs = rows.table.bases[node.input_basis][rows.positions].tolist()
        for position, row, trace in zip(rows.positions.tolist(), inputs, traces, strict=True):
            expected = from_text(text := planned[position] if planned else "")
            # The plan may have joined the traces of a row's epochs, or of its labels.
            is_covered = trace.items() <= expected.items()
            if not is_covered or any(is_other(e, expected[e]) for e in expected.keys() - trace):
                text = as_text(trace)
            keys.append(traced_key(row, text))
            if trace or expected:
                self._queue(node, row, text)
        found = column_keys(as_keys(keys), node.work.keyed_by, rows.labels, rows.epochs)
        as_planned = rows.keys(node)
        self._result.rekey(node.key, as_planned[found != as_planned].tolist())
        return found

    def add_linked(self, node: Node, traces: list[Trace]) -> None:
        """Queue shared traces, which belong to no row. Each is stored under its own hash."""
        for text in map(as_text, traces):
            self._queue(node, linked_key(text), text)

    def _queue(self, node: Node, row: bytes, text: str) -> None:
        with self._lock:
            self._unstored[node][traced_key(row, text)] = row, text

    def flush(self) -> None:
        with self._lock:
            unstored, self._unstored = self._unstored, defaultdict(dict)
        for node, traces in unstored.items():
            origin = Origin(
                step={"name": node.name, "kind": node.step.kind, "key": traces_key(node.key)},
                inputs={"step": node.key},
                description=f"The files that the step '{node.name}' read for these rows",
                flow_run_id=self._task.flow_run_id,
            )
            rows, texts = zip(*traces.values(), strict=True)
            values: dict[str, Values] = {
                "row": as_lines(as_keys(rows)),
                "files": [*texts],
            }
            writer = RowWriter(self._task.store, origin, stored=[])
            writer.add(as_keys(traces), Batch(values))
            writer.flush()
            self._result.written += writer.written
