"""Apply a version's steps, with their fitted values, to new samples."""

from collections.abc import Mapping
from typing import Any, NoReturn, cast

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.state import State
from tensorprep.storage.format.table import NO_EPOCH, NO_LABEL
from tensorprep.storage.reader import read_state
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Batch, Values
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.devices import choose_device, own_stream
from tensorprep.tasks.numerics import standard_numerics
from tensorprep.tasks.sources.base.scan import Samples, sample_keys
from tensorprep.tasks.steps.load.plan import Load

_BATCH_ROWS = 256


@standard_numerics()
def transform(
    store: Store,
    last: Step,
    records: Mapping[str, StepRecord],
    code: Mapping[str, Any],
    given: Any,
    device: str,
) -> Values:
    """As for a test row. `code` has the user's own, by step, if this process ran them."""
    first, *below = reversed([last, *last.above])
    if any(step.needs.labels for step in below):
        raise UsageError(
            f"'{last.name}' depends on labels, which new samples lack. Name a step above it."
        )
    states = {step.name: fitted_state(store, records[step.name]) for step in below}
    statistics = below[0].statistics(states[below[0].name]) if below else {}
    samples = cast(Load, first).codec.as_samples(given, statistics.get("categories", {}))
    if not len(samples):
        raise UsageError("There are no samples to transform.")
    steps = [first, *(step for step in below if not step.needs.training_only)]
    steps = [step.with_own_code(code.get(step.name), store.index) for step in steps]
    chosen, batches = choose_device(device), []
    operations = [step.open(chosen, states.get(step.name)) for step in steps]
    for start in range(0, len(samples), _BATCH_ROWS):
        chunk = samples[start : start + _BATCH_ROWS]
        batch, rows = Batch(cast(Values, chunk)), _new_rows(chunk, start)
        with own_stream(chosen):
            for operation in operations:
                batch = operation.apply(batch, rows)
            batches.append(batch.on_cpu())
    return Batch.join(batches).values


def fitted_state(store: Store, record: StepRecord) -> State | None:
    return read_state(store, record.kind, record.key) if record.fit else None


def _new_rows(samples: Samples, start: int) -> RowInfo:
    ids = [f"sample {start + row}" for row in range(len(samples))]

    def refuse(row: int, reason: str) -> NoReturn:
        raise UsageError(f"Cannot transform {ids[row]}: {reason}.") from None

    labels, epochs = np.full(len(ids), NO_LABEL), np.full(len(ids), NO_EPOCH)
    return RowInfo(ids.copy, sample_keys(samples), labels, epochs, lambda *_: None, refuse)
