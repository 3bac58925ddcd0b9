"""Check what a function of the user's returns, and make a batch of it."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import Reject, UsageError
from tensorprep.hiding import without_known_secrets
from tensorprep.storage.batch import Batch, Values, partwise
from tensorprep.storage.keys import Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.records import Record
from tensorprep.storage.tensors import STORABLE, dtype_name, to_tensor
from tensorprep.tasks.codecs.records import as_json
from tensorprep.tasks.core.files.text import clean_text
from tensorprep.tasks.core.operation import RowInfo, require_few_children
from tensorprep.tasks.core.settings import NAME
from tensorprep.tasks.steps.custom.called import CalledStep

Value: TypeAlias = Tensor | str | bytes
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Row(NamedTuple):
    values: Value | dict[str, Value]
    target: Tensor | None

    @property
    def form(self) -> str:
        """A description of the row's outputs, dtypes and ranks, which all rows of a step share."""
        target = "" if self.target is None else f" with a target of {_shaped(self.target)}"
        if not isinstance(self.values, dict):
            return _kind(self.values) + target
        named = (f"{name}: {_kind(self.values[name])}" for name in sorted(self.values))
        return f"{{{', '.join(named)}}}{target}"

    @property
    def nbytes(self) -> int:
        parts = self.values.values() if isinstance(self.values, dict) else [self.values]
        return sum(part.nbytes if isinstance(part, Tensor) else len(part) for part in parts)


def from_batch(step: str, result: Any, rows: int) -> Batch:
    def values(given: Any) -> Values:
        if isinstance(given, list) and len(given) == rows:
            each = [Row(_value(step, row), None) for row in given]
            return cast(Values, from_rows(step, each, lambda at: f"row {at} of a batch").values)
        tensor = None if isinstance(given, list | dict) else _tensor(given)
        if tensor is not None and tensor.shape[:1] == (rows,):
            return tensor
        found = f"a {type(given).__name__}" if tensor is None else _shaped(tensor)
        raise UsageError(
            f"The step '{step}' returned {found} for a batch of {rows}. Return a tensor or a list "
            "with one entry for each row, a dict of those, or a pair of that and targets."
        )

    given, targets = _pair(result)
    made = Batch(_named(step, given, values))
    if targets is None:
        return made
    if not isinstance(targets := values(targets), Tensor):
        raise UsageError(f"The targets that '{step}' returns must be a tensor.")
    return replace(made, targets=targets)


def one(step: str, result: Any) -> list[Row]:
    given, target = _pair(result)
    if target is not None and not isinstance(target := _value(step, target), Tensor):
        raise UsageError(f"The targets that '{step}' returns must be a tensor.")
    return [Row(_named(step, given, partial(_value, step)), target)]


def items(step: str, result: Any) -> Iterable[Any]:
    """Return each row that an expanding function has returned. A dict of sequences counts too."""
    if isinstance(result, Mapping):
        return [dict(zip(result, row, strict=True)) for row in zip(*result.values(), strict=True)]
    if isinstance(result, str | bytes) or not isinstance(result, Iterable):
        raise UsageError(
            f"The step '{step}' returned a {type(result).__name__}. Return or yield its rows."
        )
    return result


def children(step: str, result: Any) -> list[Row]:
    rows, size = list[Row](), 0
    for item in items(step, result):
        rows += one(step, item)
        require_few_children(step, len(rows), size := size + rows[-1].nbytes)
    return rows


def from_rows(step: str, rows: list[Row], name_of: Callable[[int], str]) -> Batch:
    """Join rows into a batch. Tensors with any axis become ragged, since later ones may differ."""
    if not rows:
        return Batch([])
    first = rows[0].form
    if odd := next((at for at, row in enumerate(rows) if row.form != first), None):
        raise UsageError(
            f"The step '{step}' gave {first} for {name_of(0)}, but {rows[odd].form} for "
            f"{name_of(odd)}. All its rows need the same outputs, dtype and rank; an empty list "
            "counts as float32."
        )

    def joined(*values: Any) -> Values:
        if not isinstance(values[0], Tensor):
            return list(values)
        return Ragged.of(values) if values[0].ndim else torch.stack(values)

    targets = [row.target for row in rows if row.target is not None]
    values = partwise(joined, *(row.values for row in rows))
    return Batch(values, torch.stack(targets) if targets else None)


def from_results(
    step: CalledStep, results: dict[int, list[Row]], given: Batch, info: RowInfo
) -> Batch:
    """Join what some rows of the `given` batch have returned, each under its position."""
    counts = np.array([len(rows) for rows in results.values()], np.int64)
    owners = np.repeat(np.array([*results], np.int64), counts)
    rows = [row for of_row in results.values() for row in of_row]
    made = with_targets(
        from_rows(step.name, rows, lambda at: info.ids()[owners[at]]), given, owners
    )
    return replace(made, counts=counts if step.calls == "expand" else None)


def with_targets(made: Batch, given: Batch, rows: Positions) -> Batch:
    """Pass the targets of some `given` rows on, unless the step has returned its own."""
    is_set = made.targets is not None or given.targets is None
    return made if is_set else replace(made, targets=cast(Tensor, given.targets)[rows])


def reason_of(step: str, rejection: Reject) -> str:
    return without_known_secrets(clean_text(str(rejection))) or f"the step '{step}' rejected it"


def _pair(result: Any) -> tuple[Any, Any]:
    return result if isinstance(result, tuple) and len(result) == 2 else (result, None)


def _named(step: str, given: Any, convert: Callable[[Any], Any]) -> Any:
    if not isinstance(given, Mapping):
        return convert(given)
    if not given or not all(isinstance(name, str) and NAME.fullmatch(name) for name in given):
        raise UsageError(
            f"The step '{step}' returned a dict with the keys {list(given)}. Name each output "
            "with up to 64 letters, digits, _ and -."
        )
    return {name: convert(values) for name, values in given.items()}


def _value(step: str, given: Any) -> Value:
    if isinstance(given, str) and _SURROGATE.search(given):
        raise UsageError(f"The step '{step}' returned a text that UTF-8 cannot hold. Return bytes.")
    if isinstance(given, Record):
        return given
    if isinstance(given, str | bytes):
        return str(given) if isinstance(given, str) else bytes(given)
    if isinstance(given, Mapping) or ((tensor := _tensor(given)) is None and _is_nested(given)):
        return Record(as_json(given, f"What the step '{step}' returned for a row").encode())
    if tensor is None:
        remedy = "To leave a row out, raise tp.Reject. " * (given is None)
        raise UsageError(
            f"The step '{step}' returned a {type(given).__name__} for a row. {remedy}A row's value "
            "is a tensor, an array, a number, a list, a dict, a text or bytes."
        )
    return tensor


def _is_nested(given: Any) -> bool:
    return isinstance(given, list) and any(isinstance(v, str | list | Mapping) for v in given)


def _tensor(given: Any) -> Tensor | None:
    if isinstance(given, np.ndarray | np.generic):
        given = to_tensor(np.asarray(given)) if given.dtype.name in STORABLE else None
    elif isinstance(given, int | float | complex | list):
        with suppress(TypeError, ValueError, RuntimeError):
            given = torch.tensor(given)
    if not isinstance(given, Tensor) or dtype_name(given) not in STORABLE:
        return None
    # A copy, since the function may fill the same buffer again.
    return given.detach().to_dense().to("cpu", copy=True).as_subclass(Tensor)


def _kind(value: Value) -> str:
    if isinstance(value, Tensor):
        return f"{dtype_name(value)} of rank {value.ndim}"
    return "text" if isinstance(value, str) else "a record" if type(value) is Record else "bytes"


def _shaped(tensor: Tensor) -> str:
    return f"{dtype_name(tensor)}{list(tensor.shape)}"
