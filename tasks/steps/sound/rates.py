"""What the steps on sounds share: their input, and its rate."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Self

from pydantic import Field

from tensorprep.errors import UsageError
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.operation import as_tensors
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Step

if TYPE_CHECKING:
    from torch import Tensor

    from tensorprep.storage.batch import Batch


class SoundSpec(StepSpec):
    rate: int | None = Field(None, ge=1, description="Of its input; by default that of `load`.")


class SoundStep(Step):
    rate: int

    def settle(self, wishes: Wishes) -> Self:
        given = self.given
        if self.reads_features:
            raise UsageError(
                f"The step '{self.name}' takes sounds, and its input is a table's rows. For "
                "windows of a time series, give the source a `time:`, and the loaders a `window:`."
            )
        if given.content not in (None, "sound") or len(given.shape or [0]) != 1:
            raise self._no_sounds()
        if given.rate and self.rate not in (0, given.rate):
            raise UsageError(f"The step '{self.name}' does not resample. Set `rate` on the load.")
        if not (rate := self.rate or self.input_rate):
            raise UsageError(f"The step '{self.name}' needs the `rate` of its input, in Hz.")
        return replace(self, rate=rate)

    def values_in(self, seconds: float) -> int:
        return max(round(seconds * self.rate), 1)

    def sounds(self, batch: Batch) -> list[Tensor]:
        from tensorprep.storage.batch import as_lists

        rows = list(as_lists(as_tensors(self.name, batch.values)))
        if rows[0].ndim != 1 or not rows[0].is_floating_point():
            raise self._no_sounds()
        return [row.float().cpu() for row in rows]

    def _no_sounds(self) -> UsageError:
        return UsageError(
            f"The step '{self.name}' takes one channel of floats. Check its `input:`."
        )
