"""Turn what an external step returns into bytes, and recorded answers into rows.

A service's JSON is loose: one answer has 1 where the next has 0.5, or lacks a key. So each is kept
as it came, with its form, and a column gets the narrowest form that holds them all.
"""

import dataclasses
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch
from pydantic import BaseModel

from tensorprep.storage.batch import Batch
from tensorprep.storage.keys import digest
from tensorprep.storage.records import Record
from tensorprep.tasks.codecs.records import as_json
from tensorprep.tasks.core.operation import RowInfo, require_few_children
from tensorprep.tasks.steps.custom import returned
from tensorprep.tasks.steps.custom.called import CalledStep

_REJECTED, _TENSORS, _TEXT, _RECORD, _EMPTY = "rejected", "tensors", "text", "record", "empty"
_DTYPES = {  # widest last
    "bool": torch.bool, "int": torch.int64, "long": torch.int64, "float": torch.float32,
    "double": torch.float64,
}  # fmt: skip
_MOST_IN_FLOAT32 = 2**24  # a larger whole number is "long", since it would be rounded there


class Reply(NamedTuple):
    """The outcome of a call: the JSON or `torch.save` of a list of rows, or why it is rejected."""

    form: str  # those of its rows, separated by spaces; numbers have their rank, as in "float:1"
    content: bytes


def rejection(reason: str) -> Reply:
    return Reply(_REJECTED, reason.encode())


def reply_of(step: CalledStep, result: Any) -> Reply:
    """Return what to record of a call's result, or raise UsageError if no column can hold it."""
    if result is None:
        return rejection(f"the step '{step.name}' returned None")
    values = [
        *map(_plain, returned.items(step.name, result) if step.calls == "expand" else [result])
    ]
    require_few_children(step.name, len(values))
    if not values or not all(map(_is_for_torch, values)):
        forms = " ".join(sorted({*map(_form_of, values)}))
        return Reply(forms, as_json(values, f"An answer of '{step.name}'").encode())
    rows = [row for value in values for row in returned.one(step.name, value)]
    torch.save([_savable(row.values) for row in rows], file := io.BytesIO())
    forms = " ".join(sorted({f"{_TENSORS}:{digest(row.form)[:8]}" for row in rows}))
    return Reply(forms, file.getvalue())


def batch_of(
    step: CalledStep, replies: list[Reply], forms: set[str], given: Batch, info: RowInfo
) -> Batch:
    """Make the step's values from each row's reply. `forms` has those of all the step's replies."""
    widest, results = _widest({part for form in forms for part in form.split()}), {}
    for row, reply in enumerate(replies):
        if reply.form == _REJECTED:
            info.reject(row, reply.content.decode())
        else:
            values = (_widened(value, widest) for value in _values_of(reply))
            results[row] = [new for value in values for new in returned.one(step.name, value)]
    return returned.from_results(step, results, given, info)


def _values_of(reply: Reply) -> Any:
    if not reply.form.startswith(_TENSORS):
        return json.loads(reply.content)
    return map(_restored, torch.load(io.BytesIO(reply.content), weights_only=True))


def _plain(value: Any) -> Any:
    """Return a value with only lists, dicts, texts, numbers, bytes, arrays and tensors in it."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str):  # a model that is cut off may end on half of a surrogate pair
        return value.encode(errors="replace").decode()
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    elif hasattr(value, "_asdict"):  # a named tuple
        value = value._asdict()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_plain, value if isinstance(value, list | tuple) else sorted(value, key=repr))]
    if isinstance(value, date | time | UUID | PurePath):
        return value.isoformat() if isinstance(value, date | time) else str(value)
    return value.item() if isinstance(value, np.generic) else value


def _is_for_torch(value: Any) -> bool:
    """Whether a value is a tensor, an array or bytes, or has those as its named outputs."""
    parts = value.values() if isinstance(value, dict) else [value]
    others = [part for part in parts if not isinstance(part, torch.Tensor | np.ndarray | bytes)]
    return len(others) < len(parts) and all(isinstance(part, str | int | float) for part in others)


def _form_of(value: Any) -> str:
    if isinstance(value, str):
        return _TEXT
    if isinstance(value, list) and not value:
        return _EMPTY
    if not isinstance(value, dict):
        with suppress(ValueError):  # lists of unequal length
            numbers = np.array(value)
            if kind := {"b": "bool", "i": "int", "f": "float"}.get(numbers.dtype.kind):
                is_long = kind == "int" and np.abs(numbers).max() > _MOST_IN_FLOAT32
                return f"{'long' if is_long else kind}:{numbers.ndim}"
    return _RECORD


def _widest(forms: set[str]) -> str:
    """Return "text", "tensors", "record", or the kind of number that holds all of these forms."""
    forms = forms - {_REJECTED}
    kinds = {form.partition(":")[0] for form in forms} - {_EMPTY}
    if len(forms) == 1 and kinds in ({_TEXT}, {_TENSORS}):
        return min(kinds)
    ranks = {"1" if form == _EMPTY else form.partition(":")[2] for form in forms}
    if kinds and kinds <= _DTYPES.keys() and len(ranks) == 1:
        return "double" if kinds >= {"long", "float"} else max(kinds, key=[*_DTYPES].index)
    return _RECORD


def _widened(value: Any, widest: str) -> Any:
    if widest == _RECORD:
        return Record(as_json(value, "An answer").encode())
    return value if widest in (_TEXT, _TENSORS) else torch.tensor(value, dtype=_DTYPES[widest])


def _savable(values: Any) -> Any:
    """Return a row's values with each bytes and record in a list, as torch can load them safely."""
    if isinstance(values, dict):
        return {name: _savable(value) for name, value in values.items()}
    if isinstance(values, bytes):
        return [isinstance(values, Record), torch.tensor(np.frombuffer(values, np.uint8))]
    return values


def _restored(values: Any) -> Any:
    if isinstance(values, dict):
        return {name: _restored(value) for name, value in values.items()}
    if isinstance(values, list):
        return (Record if values[0] else bytes)(values[1].numpy().tobytes())
    return values
