"""Call the user's function, and check what it returns."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import TensorprepError, UsageError
from tensorprep.storage.keys import Positions
from tensorprep.storage.tensors import STORABLE, Batch, Values, dtype_name, to_tensor
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.devices import upload
from tensorprep.tasks.steps.independence import require_independent
from tensorprep.tasks.steps.own import CodeStep, failure


class Caller:
    def __init__(self, step: CodeStep, asks: list[str], device: torch.device) -> None:
        assert step.own_code
        self._step, self._code, self._asks = step, step.own_code, asks
        self._device = device if "device" in self._asks else torch.device("cpu")
        self._is_checked = False

    def __call__(self, batch: Batch, info: RowInfo) -> Batch:
        def apply(rows: Positions) -> Batch:
            return self._apply(batch, info, rows)

        def explained(rows: Positions) -> Batch:
            try:
                return apply(rows)
            except TensorprepError:
                raise
            except Exception as error:
                self._blame_a_row(error, apply, rows, info.ids())

        with self._step.running():
            result = explained(np.arange(len(batch)))
            if not (self._is_checked or info.is_spot_check):
                exact = self._device.type == "cpu"
                require_independent(self._step.name, batch.values, result, explained, exact=exact)
                self._is_checked = len(batch) > 1
        return result

    def _apply(self, batch: Batch, info: RowInfo, rows: Positions) -> Batch:
        """On a copy of the rows, which the function may change."""
        batch = batch.take(rows)
        values = batch.values
        labels = to_tensor(info.labels[rows]) if batch.targets is None else batch.targets.clone()
        known: dict[str, Any] = {"labels": upload(labels, self._device), "device": self._device}
        if "seeds" in self._asks:
            known["seeds"] = to_tensor(info.seeds("step", len(self._step.above) + 1)[rows])
        if isinstance(values, Tensor):
            values = upload(values, self._device).contiguous()
        # Whatever block the caller of the run is in must not change the values.
        with torch.inference_mode(False), torch.autocast(self._device.type, enabled=False):
            asked = {name: known[name] for name in self._asks}
            result = self._code.target(values, **self._code.arguments, **asked)
        if not (isinstance(result, tuple) and len(result) == 2):
            return Batch(self._checked(result, len(rows)), batch.targets)
        values, targets = (self._checked(part, len(rows)) for part in result)
        if not isinstance(targets, Tensor):
            raise UsageError(f"The targets that '{self._step.name}' returns must be a tensor.")
        return Batch(values, targets)

    def _checked(self, result: Any, rows: int) -> Values:
        if isinstance(result, np.ndarray) and result.dtype.name in STORABLE:
            result = to_tensor(result)
        if isinstance(result, Tensor):
            if result.shape[:1] == (rows,) and dtype_name(result) in STORABLE:
                # A copy, since the function may fill the same buffer again.
                return result.detach().to_dense().to("cpu", copy=True).as_subclass(Tensor)
            found = f"{dtype_name(result)}{list(result.shape)}"
        elif isinstance(result, list) and [type(text) for text in result] == [str] * rows:
            return list(result)
        else:
            found = f"a {type(result).__name__}"
        raise UsageError(
            f"The step '{self._step.name}' returned {found} for a batch of {rows}. Return a tensor "
            "or a list of texts with one entry for each row, or a pair of that and targets."
        )

    def _blame_a_row(
        self, error: Exception, apply: Callable[[Positions], Batch], rows: Positions, ids: list[str]
    ) -> NoReturn:
        for row in rows:
            try:
                apply(np.array([row]))
            except Exception as own:
                raise failure(self._step.name, f"the row {ids[row]}", own) from own
        where = f"the batch that starts with {ids[rows[0]]}, but on none of its rows alone"
        raise failure(self._step.name, where, error) from error
