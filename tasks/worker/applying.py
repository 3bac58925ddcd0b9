"""Apply a step's operation to a batch, and account for each row of it."""

from dataclasses import dataclass, field, replace

import numpy as np

from tensorprep.storage.batch import Batch
from tensorprep.storage.index.traces import Trace
from tensorprep.storage.keys import Positions
from tensorprep.storage.reader import read_state
from tensorprep.storage.store import Store
from tensorprep.storage.writer import form_of, require_one_form
from tensorprep.tasks.code.opened_files import Activity, file_activity
from tensorprep.tasks.code.traces import Surroundings, Tracer
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.operation import Operation, RowInfo, in_turn
from tensorprep.tasks.core.runtime.devices import Device


@dataclass
class Outcome:
    """What became of a batch's rows, each of which is known by its position."""

    made: Batch = field(default_factory=lambda: Batch([]))
    rows: int = 0  # how many the step got to; the others are left for the next batch
    rejected: dict[int, str] = field(default_factory=dict)
    traces: dict[int, Trace] = field(default_factory=dict)
    error: Exception | None = None  # of the first row that is left
    seconds: float = 0  # if another process has made it
    rejects_by_files: bool = False  # a row was rejected by a call that had looked at files

    @property
    def kept(self) -> Positions:
        """The positions of the rows that are in `made`."""
        return np.delete(np.arange(self.rows), [*self.rejected])

    def postpone(self, first: int, error: Exception | None) -> None:
        self.rows, self.error = first, error


class Applier:
    """Applies a step's operation, rejects rows that turn non-finite, and traces the user's files.

    Unless `by_row`, the rows of a batch may get one trace, of all that any of them read.
    """

    def __init__(self, node: Node, operation: Operation, *, by_row: bool = True) -> None:
        self._node, self.operation, self._by_row = node, operation, by_row
        self._tracer: Tracer | None = None
        if (code := node.step.own_code) and not node.needs.external:  # tracing repeats calls
            assert isinstance(code.surroundings, Surroundings)
            self._tracer = Tracer(code.surroundings, links=by_row)
        self._has_looked = False  # at any file
        self._goes_alone = False  # since its rows read different files
        self._read_by_all: Trace = {}

    def __call__(self, batch: Batch, info: RowInfo) -> Outcome:
        tracer, needs = self._tracer, self._node.needs
        outcome = self._traced(tracer, batch, info) if tracer else self._apply(batch, info)
        if self._node.inputs and not (needs.allows_nan or needs.view):
            self._reject_non_finite(batch, outcome)
        outcome.rejects_by_files = self._has_looked and bool(outcome.rejected)
        return outcome

    def take_linked(self) -> list[Trace]:
        """Return and forget the shared traces that the latest rows' traces link to."""
        if not self._tracer:
            return []
        linked, self._tracer.linked = self._tracer.linked, []
        return linked

    def _apply(self, batch: Batch, info: RowInfo) -> Outcome:
        outcome = Outcome(rows=len(batch))
        postpone = outcome.postpone if info.is_overdue else None
        info = replace(info, reject=outcome.rejected.__setitem__, postpone=postpone)
        outcome.made = self.operation.apply(batch, info)
        return outcome

    def _reject_non_finite(self, batch: Batch, outcome: Outcome) -> None:
        if (is_bad := outcome.made.non_finite()).any():
            is_bad &= ~batch.non_finite()[kept := outcome.kept]
            outcome.rejected |= dict.fromkeys(kept[is_bad].tolist(), self._node.non_finite_reason)
            outcome.made = outcome.made.take(np.flatnonzero(~is_bad))

    def _traced(self, tracer: Tracer, batch: Batch, info: RowInfo) -> Outcome:
        if len(batch) == 1 or self._goes_alone:
            return self._row_by_row(tracer, batch, info)
        outcome, activity = self._watched(tracer, batch, info)
        if activity.openings:
            # From here on the rows have been through the step's own checks.
            info, done = replace(info, is_spot_check=True), np.arange(outcome.rows)
            if not self._have_one_trace(tracer, batch.take(done), info.take(done), activity):
                self._goes_alone = True
                return self._row_by_row(tracer, batch, info)
        if trace := tracer.read_in(activity) | tracer.common():
            outcome.traces = dict.fromkeys(range(outcome.rows), trace)
        return outcome

    def _have_one_trace(
        self, tracer: Tracer, batch: Batch, info: RowInfo, activity: Activity
    ) -> bool:
        """Whether what a batch has opened may count for each of its rows."""
        info = replace(info, is_overdue=None)
        if tracer.is_unclear(activity):
            tracer.learn(activity, self._watched(tracer, batch, info)[1], is_telling=False)
        if not tracer.is_unclear(activity):
            read = tracer.read_in(activity)
            if not (self._by_row and read) or read == self._read_by_all:
                return True
        ends = [self._alone(tracer, batch, info, row)[1] for row in (0, len(batch) - 1)]
        self._read_by_all = tracer.read_in(activity)
        are_alike = all(tracer.read_in(end) == self._read_by_all for end in ends)
        return are_alike and not tracer.is_unclear(activity)

    def _row_by_row(self, tracer: Tracer, batch: Batch, info: RowInfo) -> Outcome:
        """Apply the step to each row alone, which tells which row reads which files."""
        whole, made, reads = Outcome(rows=len(batch)), list[Batch](), list[Trace]()

        def one(row: int) -> None:
            outcome, activity = self._alone(tracer, batch, info, row)
            reads.append(tracer.read_in(activity))
            made.append(outcome.made)
            if outcome.rejected:
                whole.rejected[row] = outcome.rejected[0]

        in_turn(replace(info, postpone=whole.postpone if info.is_overdue else None), one)
        self._goes_alone |= self.operation.is_row_wise and any(reads)
        common = tracer.common()
        whole.traces = {row: read | common for row, read in enumerate(reads) if read or common}
        whole.made = self._joined(made)
        return whole

    def _alone(
        self, tracer: Tracer, batch: Batch, info: RowInfo, row: int
    ) -> tuple[Outcome, Activity]:
        """Apply the step to one row, and again if that shows whether the code caches its files."""
        batch, info = batch.take(at := np.array([row])), info.take(at)
        outcome, activity = self._watched(tracer, batch, info)
        if tracer.is_unclear(activity):
            again = self._watched(tracer, batch, replace(info, is_spot_check=True))[1]
            tracer.learn(activity, again, is_telling=not outcome.rejected)
            tracer.let_go(activity)
        return outcome, activity

    def _watched(self, tracer: Tracer, batch: Batch, info: RowInfo) -> tuple[Outcome, Activity]:
        with file_activity() as activity:
            try:
                return self._apply(batch, info), activity
            finally:  # a call that fails may have filled a cache too
                tracer.note(activity)
                self._has_looked |= bool(activity.openings)

    def _joined(self, rows: list[Batch]) -> Batch:
        if len(rows) == 1:
            return rows[0]
        forms = [form_of(row.children) for row in rows if len(row.children)]
        for form in forms:
            require_one_form(self._node.name, forms[0], form)
        return Batch.join(rows)


def open_step(store: Store, node: Node, device: Device) -> Operation:
    """Return a node's operation, with its fitted state read from the store."""
    return node.step.open(device, read_state(store, *node.address) if node.fit else None)


def as_taken(node: Node, batch: Batch) -> Batch:
    """Return a batch as the node's step takes it: in tensors, unless arrays will do."""
    if not node.inputs:
        return batch
    return batch.decoded() if node.step.takes_arrays else batch.in_torch()
