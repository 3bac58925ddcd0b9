"""One piece of work: a node, some rows, and where their inputs lie."""

import threading
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from tensorprep.storage.backend.files import Place
from tensorprep.storage.backend.scratch import picked
from tensorprep.storage.format.labels import NO_LABEL, Labels, labels_at
from tensorprep.storage.format.table import Table
from tensorprep.storage.format.version import column_keys
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.index.probes import Libraries
from tensorprep.storage.keys import Array, Keys, Positions
from tensorprep.storage.store import Store
from tensorprep.tasks.core.calls import Budget
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.runtime.processes import Processes
from tensorprep.tasks.core.samples import Read, detached

# A tally is a part of a fit, and to ask is the part of an external step's work that pays.
Action: TypeAlias = Literal["compute", "fit", "tally", "ask", "check", "probe", "retry"]
CHECKS = ("check", "probe", "retry")  # they make sure of what the store holds


@dataclass(frozen=True)
class Rows:
    """Some of the rows that a node computes. Their table has the bases of `node.aligned`."""

    node: Node
    table: Table
    positions: Positions
    epochs: Positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: Array | slice) -> Self:
        return replace(
            self, positions=picked(self.positions, chosen), epochs=picked(self.epochs, chosen)
        )

    @property
    def labels(self) -> Labels:
        return labels_at(self.table.labels, self.positions)

    def labels_for(self, node: Node) -> Array:
        """Return the labels as a step gets them. One that does not ask for them gets none."""
        return np.asarray(self.labels) if node.needs.labels else np.full(len(self), NO_LABEL)

    def ids(self) -> list[str]:
        return self.table.ids.at(self.positions)

    def keys(self, node: Node | None = None) -> Keys:
        """Return the keys under which this node, or one above it, holds these rows."""
        keying = self.node.work if node is None or node is self.node else node.result
        keys = picked(self.table.bases[keying.basis], self.positions)
        return (
            column_keys(keys, keying.keyed_by, self.labels, self.epochs)
            if keying.keyed_by
            else keys
        )


class Stop(threading.Event):
    """An event that asks the tasks in this process to stop. A task elsewhere runs to its end."""

    def __reduce__(self) -> Any:
        return Stop, ()


@dataclass(frozen=True)
class Task:
    """An action on some rows of a node. It writes only under content keys, so it may run twice."""

    action: Action
    rows: Rows
    reads: dict[str, Read]  # each field's samples, by position in the source's table
    store: Store
    device: str
    threads: int | None  # by default its share of the machine's cores
    stop: Stop
    libraries: Libraries  # those of the process that runs the flow
    flow_run_id: str | None = None
    codec: Codec | None = None  # for a fit alone, since it may hold a table's words
    sharing: int = 1  # how many tasks may run on its machine at once
    lease: Place | None = None  # shows another machine that it sees the same store
    # Listing a step's artifacts for each of thousands of tasks would take ever longer.
    inputs: dict[str, list[Entry]] = field(default_factory=dict)  # where they lie, by step key
    stored: list[Entry] | None = None  # if the step has none of these rows: some of its artifacts
    # These two stay in the run's own process.
    budget: Budget = field(default_factory=Budget)
    processes: Processes | None = None  # for a parallel step

    @property
    def is_fitting(self) -> bool:
        return self.action in ("fit", "tally")

    @property
    def reads_inputs(self) -> bool:
        """Whether it needs the inputs of its step, and not that step's values."""
        return self.is_fitting or self.action == "ask"

    @property
    def is_checking(self) -> bool:
        return self.action in CHECKS

    def detached(self, sharing: int, lease: Place) -> Self:
        """Return a copy that holds only its own rows, to be sent to another process."""
        rows, node = self.rows, self.rows.node
        for code in filter(None, (n.step.own_code for n in node.lineage if not n.needs.external)):
            code.__getstate__()  # fails here, with its own message
        used, positions = np.unique(rows.positions, return_inverse=True)
        running = node.task_nodes if node.fit or not node.needs.view else []
        fields = {name for inside in running for name in inside.needs.samples}
        return replace(
            self,
            rows=replace(rows, table=rows.table.take(used), positions=positions),
            reads={name: detached(self.reads[name], used) for name in fields},
            sharing=sharing,
            lease=lease,
            budget=Budget(),
            processes=None,
        )
