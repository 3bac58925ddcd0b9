"""Turn what an external step returns into bytes, and recorded answers into rows.

A service's JSON is loose: one answer has 1 where the next has 0.5, or lacks a key. So each is kept
as it came, with its form, and a column gets the narrowest form that holds them all.
"""

import dataclasses
import io
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Batch
from tensorprep.storage.records import Record
from tensorprep.tasks.codecs.records import as_json
from tensorprep.tasks.core.operation import RowInfo, require_few_children
from tensorprep.tasks.steps.custom import returned
from tensorprep.tasks.steps.custom.called import CalledStep

_REJECTED, _TENSORS, _TEXT, _RECORD, _EMPTY = "rejected", "tensors", "text", "record", "empty"
_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}  # widest last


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
    if step.calls != "expand":
        values = [_plain(result)]
    elif isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping):
        require_few_children(step.name, len(values := [*map(_plain, result)]))
    else:
        raise UsageError(f"The step '{step.name}' expands, so it must return or yield its rows.")
    if all(map(_is_json, values)):
        forms = " ".join(sorted({*map(_form_of, values)}))
        return Reply(forms, as_json(values, f"An answer of '{step.name}'").encode())
    rows = [row for value in values for row in returned.one(step.name, value)]
    torch.save([[_savable(row.values), row.target] for row in rows], file := io.BytesIO())
    return Reply(_TENSORS, file.getvalue())


def batch_of(
    step: CalledStep, replies: list[Reply], forms: set[str], given: Batch, info: RowInfo
) -> Batch:
    """Make the step's values from each row's reply. `forms` has those of all the step's replies."""
    widest, results = _widest({part for form in forms for part in form.split()}), {}
    for row, reply in enumerate(replies):
        if reply.form == _REJECTED:
            info.reject(row, reply.content.decode())
        elif reply.form == _TENSORS:
            saved = torch.load(io.BytesIO(reply.content), weights_only=True)
            results[row] = [returned.Row(_restored(values), target) for values, target in saved]
        else:
            values = (_widened(value, widest) for value in json.loads(reply.content))
            results[row] = [new for value in values for new in returned.one(step.name, value)]
    return returned.from_results(step, results, given, info)


def _plain(value: Any) -> Any:
    if isinstance(value, str):  # a model that is cut off may end on half of a surrogate pair
        return value.encode(errors="replace").decode()
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, list) else value


def _is_json(value: Any) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_json([*item] if isinstance(item, tuple) else item) for item in items)
    return value is None or isinstance(value, str | int | float)


def _form_of(value: Any) -> str:
    if isinstance(value, str):
        return _TEXT
    if value == []:
        return _EMPTY
    if not isinstance(value, dict):
        with suppress(ValueError):  # lists of unequal length
            numbers = np.array(value)
            if kind := {"b": "bool", "i": "int", "f": "float"}.get(numbers.dtype.kind):
                return f"{kind}:{numbers.ndim}"
    return _RECORD


def _widest(forms: set[str]) -> str:
    """Return "text", "record", or the kind of number that holds all of these forms."""
    forms = forms - {_REJECTED, _TENSORS}
    if forms <= {_TEXT}:
        return _TEXT
    kinds = {form.partition(":")[0] for form in forms} - {_EMPTY}
    ranks = {"1" if form == _EMPTY else form.partition(":")[2] for form in forms}
    if kinds and kinds <= _DTYPES.keys() and len(ranks) == 1:
        return max(kinds, key=[*_DTYPES].index)
    return _RECORD


def _widened(value: Any, widest: str) -> Any:
    if widest == _RECORD:
        return Record(as_json(value, "An answer").encode())
    return value if widest == _TEXT else torch.tensor(value, dtype=_DTYPES[widest])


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
