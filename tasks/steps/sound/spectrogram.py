"""The spectrogram step: a sound's power in mel bands over time, in decibels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import Field

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.step import Scope
from tensorprep.tasks.steps.sound.mel import mel_filters
from tensorprep.tasks.steps.sound.rates import SoundSpec, SoundStep

if TYPE_CHECKING:
    import torch


class SpectrogramSpec(SoundSpec):
    mels: int = Field(80, ge=1, le=512)
    window: float = Field(0.025, gt=0, le=1, description="The seconds that a column sees.")
    hop: float = Field(0.01, ge=0.001, le=1, description="The seconds from column to column.")


class Spectrogram(SoundStep):
    kind = "spectrogram"
    spec = SpectrogramSpec

    mels: int
    window: float
    hop: float

    @classmethod
    def from_spec(cls, name: str, spec: SpectrogramSpec, scope: Scope) -> Self:
        return cls(name=name, rate=spec.rate or 0, mels=spec.mels, window=spec.window, hop=spec.hop)

    def settle(self, wishes: Wishes) -> Self:
        step = super().settle(wishes)
        if not mel_filters(step.rate, step.values_in(step.window), step.mels).any(1).all():
            raise UsageError(
                f"Some of the {step.mels} bands of '{step.name}' would be empty. Lower `mels`, or "
                f"raise `window` above {step.window:g} seconds."
            )
        return step

    @property
    def form(self) -> Form:
        (length,), columns = self.given.shape or [VARIES], VARIES
        if length != VARIES:
            columns = 1 + (length - self.values_in(self.window) % 2) // self.values_in(self.hop)
        share = self.mels / self.values_in(self.hop)
        typical = int(self.given.nbytes * share)
        return Form("float32", [self.mels, columns], typical_bytes=typical, content="spectrogram")

    def open(self, device: torch.device, state: State | None) -> Operation:
        import torch

        from tensorprep.storage.batch import Batch
        from tensorprep.storage.ragged import Ragged
        from tensorprep.tasks.steps.sound.mel import log_mel

        sizes = self.rate, self.values_in(self.window), self.values_in(self.hop), self.mels
        join = Ragged.of if VARIES in (self.form.shape or ()) else torch.stack

        def spectrograms(batch: Batch, rows: RowInfo) -> Batch:
            return Batch(join([log_mel(own, *sizes) for own in self.sounds(batch)]), batch.targets)

        return Operation(spectrograms)
