"""The filter step: rows stay if their input is true, or within bounds."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from pydantic import model_validator

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import BYTES, TEXT, VARIES
from tensorprep.tasks.core.operation import Operation, RowInfo, one_output
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import IdsAt, Needs, Scope, Step, detail


class FilterSpec(StepSpec):
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(
                f"min is above max, so no row could stay ({self.min:g} > {self.max:g})"
            )
        return self


class Filter(Step):
    """Drops rows by a stored number. Its bounds are in no key, so moving them computes nothing."""

    kind = "filter"
    spec = FilterSpec
    has_column = False

    min: float | None = detail()
    max: float | None = detail()

    @classmethod
    def from_spec(cls, name: str, spec: FilterSpec, scope: Scope) -> Self:
        return cls(name=name, min=spec.min, max=spec.max)

    def settle(self, wishes: Wishes) -> Self:
        form = self.given
        if form.dtype in (TEXT, BYTES) or any(side not in (1, VARIES) for side in form.shape or ()):
            raise self._not_one_number()
        return self

    @property
    def needs(self) -> Needs:
        return Needs(rows="filter", task_rows=None)

    @property
    def rule(self) -> dict[str, Any]:
        return {"min": self.min, "max": self.max}

    def open(self, device: Device, state: State | None) -> Operation:
        import torch

        from tensorprep.storage.batch import Batch
        from tensorprep.storage.ragged import Ragged

        def numbers(batch: Batch, rows: RowInfo) -> Batch:
            values = one_output(self.name, batch.values)
            if isinstance(values, Ragged) and (values.sizes == 1).all():
                values = values.values
            if not torch.is_tensor(values) or values.numel() != len(batch) or values.is_complex():
                raise self._not_one_number()
            return Batch((values.float() if values.dtype == torch.bfloat16 else values).flatten())

        return Operation(numbers)

    def judge(self, stored: dict[str, Array], ids_at: IdsAt) -> dict[int, str]:
        # Python's numbers are compared in the values' own type, so float32's 0.1 is not above 0.1.
        values, about = stored["data"], self.references[0]
        failings = {"NaN": np.isnan(values)}
        with np.errstate(over="ignore"):
            if self.min is not None:
                failings[f"{{:.6g}}, below {self.min:g}"] = values < self.min
            if self.max is not None:
                failings[f"{{:.6g}}, above {self.max:g}"] = values > self.max
        if self.min is None and self.max is None:
            failings["false"] = values == 0
        return {
            row: f"{about} is {how.format(values[row].item())}"
            for how, fails in failings.items()
            for row in np.flatnonzero(fails).tolist()
        }

    def _not_one_number(self) -> UsageError:
        return UsageError(
            f"The step '{self.name}' needs one number or truth value for each row, and "
            f"'{self.references[0]}' gives something else. Give it the `input:` that does."
        )
