"""Call the user's function, and check what it returns."""

from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NoReturn

import numpy as np
import torch

from tensorprep.errors import Reject, TensorprepError, UsageError
from tensorprep.storage.batch import Batch
from tensorprep.storage.keys import Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.tasks.code.opened_files import current_activity
from tensorprep.tasks.core.operation import RowInfo, in_turn
from tensorprep.tasks.core.runtime.devices import CPU, Device
from tensorprep.tasks.steps.custom import returned
from tensorprep.tasks.steps.custom.arguments import arguments_of
from tensorprep.tasks.steps.custom.called import CalledStep
from tensorprep.tasks.steps.custom.instances import Bound, bound
from tensorprep.tasks.steps.independence import require_independent
from tensorprep.tasks.steps.own import failure

_RECHECK_GROWTH = 16


class Caller:
    """Calls the user's function on a batch or row by row, and finds the row to blame for errors."""

    def __init__(self, step: CalledStep, device: Device) -> None:
        self._step, self._calls, self._rows_to_check = step, step.calls, 1
        self._device = device if step.needs.accelerator else CPU

    @cached_property
    def _bound(self) -> Bound:
        return bound(self._step, self._device)

    def __call__(self, batch: Batch, info: RowInfo) -> Batch:
        rejected: dict[int, str] = {}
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
            current_activity().held |= self._bound.made_from
            return self._each_row(batch, info) if self._calls else self._all_rows(batch, info)

    def _all_rows(self, batch: Batch, info: RowInfo) -> Batch:
        def attempt(rows: Positions) -> Batch:
            inputs, filled_in = arguments_of(self._step, batch, info, rows, self._device)
            result = self._bound.function(*inputs, **filled_in)
            made = returned.from_batch(self._step.name, result, len(rows))
            return returned.with_targets(made, batch, rows)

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
        arguments = arguments_of(self._step, batch, info, np.arange(len(batch)), self._device)
        gather = returned.children if self._calls == "expand" else returned.one
        results: dict[int, list[returned.Row]] = {}

        def call(row: int) -> None:
            inputs, filled_in = arguments.of_row(row)
            with self._blamed(batch, info, row):
                results[row] = gather(self._step.name, self._bound.function(*inputs, **filled_in))

        in_turn(info, call)
        return returned.from_results(self._step, results, batch, info)

    @contextmanager
    def _blamed(self, batch: Batch, info: RowInfo, row: int) -> Iterator[None]:
        try:
            yield
        except Reject as rejection:
            info.reject(row, returned.reason_of(self._step.name, rejection))
        except UsageError as error:
            raise UsageError(f"{error} (The row is {info.ids()[row]}.)") from None
        except Exception as error:
            is_ragged = not self._calls and any(isinstance(p, Ragged) for p in batch.parts())
            hint = "Ragged rows come to it as a list of tensors. " * is_ragged
            raise failure(self._step.name, f"the row {info.ids()[row]}", error, hint) from error
