"""Turn a batch into what the user's function is called with."""

import json
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from tensorprep.storage.batch import Batch, as_lists, moved, partwise
from tensorprep.storage.class_names import with_numbers
from tensorprep.storage.keys import Positions
from tensorprep.storage.tensors import to_tensor
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import CPU, Device, upload
from tensorprep.tasks.steps.custom.called import CalledStep


class Arguments(NamedTuple):
    """The inputs of a call, and the labels, seeds and device if the function asks for those."""

    inputs: tuple[Any, ...]
    filled_in: dict[str, Any]

    def of_row(self, row: int) -> "Arguments":
        pairs = self.filled_in.items()
        filled_in = {name: value if name == "device" else value[row] for name, value in pairs}
        return Arguments(partwise(itemgetter(row), self.inputs), filled_in)


def arguments_of(
    step: CalledStep, batch: Batch, info: RowInfo, rows: Positions, device: Device
) -> Arguments:
    """Return copies of some rows' inputs, as users get them."""
    batch, device = batch.take(rows), device if step.needs.accelerator else CPU
    labels = to_tensor(info.labels[rows]) if batch.targets is None else batch.targets.clone()
    known: dict[str, Any] = {"labels": upload(labels, device), "device": torch.device(device)}
    if "seeds" in step.asks:
        known["seeds"] = to_tensor(info.seeds("step", len(step.above) + 1)[rows])

    def given(values: Any, form: Form) -> Any:
        if step.classes is not None:
            values = with_numbers(values, form.class_outputs, step.classes)
        values = as_lists(moved(values, lambda tensor: upload(tensor, device).contiguous()))
        return [*map(json.loads, values)] if form.content == "record" else values

    parts = batch.values if isinstance(batch.values, tuple) else [batch.values]
    inputs = tuple(given(*pair) for pair in zip(parts, step.input_forms, strict=True))
    return Arguments(inputs, {name: known[name] for name in step.asks})
