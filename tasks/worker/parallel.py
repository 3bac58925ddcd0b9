"""Apply a parallel step to each batch in one of the run's processes."""

import io
import pickle
import time
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from tensorprep.errors import TensorprepError
from tensorprep.storage.batch import Batch
from tensorprep.storage.index.traces import Trace
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.runtime.numerics import standard_numerics
from tensorprep.tasks.core.runtime.processes import Processes
from tensorprep.tasks.core.runtime.tracebacks import own_traceback
from tensorprep.tasks.worker.applying import Applier, Outcome, open_step

_appliers: dict[str, Applier] = {}  # in a process of the pool, by step key


@dataclass
class _Done:
    outcome: Outcome
    linked: list[Trace]
    notices: list[tuple[str, int]]


class RemoteApplier(Applier):
    """Stands in for an applier in another process. Several threads may call it at once."""

    def __init__(self, node: Node, store: Store, device: Device, processes: Processes) -> None:
        super().__init__(
            node, replace(open_step(store, node, device), threadsafe=True, streams=False)
        )
        self._processes, self._setting = processes, (store, device)
        self._linked: list[Trace] = []

    def __call__(self, batch: Batch, info: RowInfo) -> Outcome:
        node, rows = self._node, RowInfo(info.ids().copy, info.contents, info.labels, info.epochs)
        # The code may hold a large model, so it goes only to a process that lacks it.
        done = self._processes.call(node.name, _apply, node.key, None, batch, rows)
        if done is None:
            _Pickler(file := io.BytesIO(), node).dump((node, *self._setting))
            done = self._processes.call(node.name, _apply, node.key, file.getvalue(), batch, rows)
        if isinstance(done, TensorprepError):
            raise done
        assert done
        self._linked += done.linked
        for notice in done.notices:
            info.notice(*notice)
        return done.outcome

    def take_linked(self) -> list[Trace]:
        return [*self._linked]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out the code of the steps above, which need not be fit to travel."""

    def __init__(self, file: io.BytesIO, node: Node) -> None:
        super().__init__(file)
        self._left_out = {id(above.step.own_code) for above in node.lineage[1:]}

    def reducer_override(self, value: Any) -> Any:
        return (type(None), ()) if id(value) in self._left_out else super().reducer_override(value)


def _apply(
    key: str, packed: bytes | None, batch: Batch, info: RowInfo
) -> _Done | TensorprepError | None:
    """Apply a step in this process. Return None if it has not been sent here yet."""
    notices: list[tuple[str, int]] = []
    try:
        if key not in _appliers:
            if packed is None:
                return None
            node, store, device = pickle.loads(packed)
            _appliers[key] = Applier(node, open_step(store, node, device))
        with standard_numerics():
            began = time.monotonic()
            outcome = _appliers[key](
                batch, replace(info, notice=lambda *told: notices.append(told))
            )
    except TensorprepError as error:
        error.told_traceback = own_traceback(error)  # its cause does not travel
        return error
    outcome.made, outcome.seconds = outcome.made.on_cpu(), time.monotonic() - began
    return _Done(outcome, _appliers[key].take_linked(), notices)
