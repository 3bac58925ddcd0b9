"""Call the user's function, and check what it returns."""

import json
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import itemgetter
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import Reject, TensorprepError, UsageError
from tensorprep.hiding import without_known_secrets
from tensorprep.storage.batch import Batch, Nested, as_lists, moved, partwise
from tensorprep.storage.class_names import with_numbers
from tensorprep.storage.keys import Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import to_tensor
from tensorprep.tasks.core.files.text import clean_text
from tensorprep.tasks.core.operation import RowInfo, in_turn
from tensorprep.tasks.core.runtime.devices import CPU, Device, upload
from tensorprep.tasks.steps.custom import returned
from tensorprep.tasks.steps.independence import require_independent
from tensorprep.tasks.steps.own import CodeStep, failure

_RECHECK_GROWTH = 16


class Caller:
    """Calls the user's function on a batch or row by row, and finds the row to blame for errors."""

    def __init__(
        self,
        step: CodeStep,
        asks: list[str],
        calls: str | None,
        classes: list[str] | None,
        device: Device,
    ) -> None:
        assert step.own_code
        self._step, self._code, self._asks, self._calls = step, step.own_code, asks, calls
        self._device = device if "device" in self._asks else CPU
        self._classes, self._rows_to_check = classes, 1

    def __call__(self, batch: Batch, info: RowInfo) -> Batch:
        rejected: dict[int, str] = {}
        if self._classes is not None:
            batch = replace(batch, values=self._numbered(batch.values, self._classes))
        with self._step.running():
            result = self._call(batch, replace(info, reject=rejected.__setitem__))
            kept = np.delete(np.arange(len(batch)), list(rejected))[: len(result)]
            if len(kept) >= self._rows_to_check and not info.is_spot_check:
                self._check(batch.take(kept), info.take(kept), result)
                # Batches start small, and a larger one may show what those could not.
                can_mix = len(kept) == 1 and not self._calls
                self._rows_to_check = 2 if can_mix else _RECHECK_GROWTH * len(kept)
        for row, reason in rejected.items():
            info.reject(row, reason)
        return result

    def _numbered(self, values: Nested, classes: list[str]) -> Nested:
        pairs = zip(
            values if isinstance(values, tuple) else [values], self._step.input_forms, strict=True
        )
        inputs = tuple(with_numbers(part, form.class_outputs, classes) for part, form in pairs)
        return inputs if isinstance(values, tuple) else inputs[0]

    def _check(self, batch: Batch, info: RowInfo, result: Batch) -> None:
        def unsteady(row: int, reason: str) -> NoReturn:
            raise UsageError(
                f"The step '{self._step.name}' rejects {info.ids()[row]} only at times "
                f"({reason}), so it cannot be cached. Decide by the row's own values."
            )

        def again(rows: Positions) -> Batch:
            return self._call(batch.take(rows), replace(info, reject=unsteady).take(rows))

        exact = self._device.type == "cpu"
        require_independent(self._step.name, batch, result, again, exact=exact)

    def _call(self, batch: Batch, info: RowInfo) -> Batch:
        # Whatever block the caller of the run is in must not change the values.
        with torch.inference_mode(False), torch.autocast(self._device.type, enabled=False):
            return self._each_row(batch, info) if self._calls else self._all_rows(batch, info)

    def _all_rows(self, batch: Batch, info: RowInfo) -> Batch:
        def attempt(rows: Positions) -> Batch:
            inputs, asked = self._arguments(batch, info, rows)
            result = self._code.target(*inputs, **self._code.arguments, **asked)
            made = returned.from_batch(self._step.name, result, len(rows))
            return _with_targets(made, batch, rows)

        rows = np.arange(len(batch))
        try:
            return attempt(rows)
        except TensorprepError:
            raise
        except BdbQuit as error:
            raise failure(self._step.name, "", error) from None
        except Exception as error:
            trouble = error
        kept = []
        for row in rows.tolist():
            info.stop_if_asked()
            with self._blamed(batch, info, row):
                attempt(np.array([row]))
                kept.append(row)
        if len(kept) < len(rows):
            rest = np.array(kept, np.int64)
            return self._all_rows(batch.take(rest), info.take(rest)) if kept else Batch([])
        where = f"the batch that starts with {info.ids()[0]}, but on none of its rows alone"
        raise failure(self._step.name, where, trouble) from trouble

    def _each_row(self, batch: Batch, info: RowInfo) -> Batch:
        inputs, asked = self._arguments(batch, info, np.arange(len(batch)))
        gather = returned.children if self._calls == "expand" else returned.one
        results: dict[int, list[returned.Row]] = {}

        def call(row: int) -> None:
            filled_in = {
                name: value if name == "device" else value[row] for name, value in asked.items()
            }
            with self._blamed(batch, info, row):
                given = partwise(itemgetter(row), inputs)
                result = self._code.target(*given, **self._code.arguments, **filled_in)
                results[row] = gather(self._step.name, result)

        in_turn(info, call)
        counts = np.array([len(rows) for rows in results.values()], np.int64)
        owners = np.repeat(np.array([*results], np.int64), counts)
        rows = [row for of_row in results.values() for row in of_row]
        made = returned.from_rows(self._step.name, rows, lambda at: info.ids()[owners[at]])
        made = _with_targets(made, batch, owners)
        return replace(made, counts=counts if self._calls == "expand" else None)

    def _arguments(
        self, batch: Batch, info: RowInfo, rows: Positions
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return copies of some rows' inputs, and the arguments that the function asks for."""
        batch = batch.take(rows)
        labels = to_tensor(info.labels[rows]) if batch.targets is None else batch.targets.clone()
        known: dict[str, Any] = {
            "labels": upload(labels, self._device),
            "device": torch.device(self._device),
        }
        if "seeds" in self._asks:
            known["seeds"] = to_tensor(info.seeds("step", len(self._step.above) + 1)[rows])
        values = as_lists(moved(batch.values, lambda v: upload(v, self._device).contiguous()))
        parts = zip(
            values if isinstance(values, tuple) else [values], self._step.input_forms, strict=True
        )
        inputs = tuple([*map(json.loads, v)] if f.content == "record" else v for v, f in parts)
        return inputs, {name: known[name] for name in self._asks}

    @contextmanager
    def _blamed(self, batch: Batch, info: RowInfo, row: int) -> Iterator[None]:
        try:
            yield
        except Reject as rejection:
            reason = without_known_secrets(clean_text(str(rejection)))
            reason = reason or f"the step '{self._step.name}' rejected it"
            info.reject(row, reason)
        except UsageError as error:
            raise UsageError(f"{error} (The row is {info.ids()[row]}.)") from None
        except Exception as error:
            is_ragged = not self._calls and any(isinstance(p, Ragged) for p in batch.parts())
            hint = "Ragged rows come to it as a list of tensors. " * is_ragged
            raise failure(self._step.name, f"the row {info.ids()[row]}", error, hint) from error


def _with_targets(made: Batch, given: Batch, rows: Positions) -> Batch:
    is_set = made.targets is not None or given.targets is None
    return made if is_set else replace(made, targets=cast(Tensor, given.targets)[rows])
