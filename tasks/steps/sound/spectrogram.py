"""The spectrogram step: a sound's power in mel bands over time, in decibels."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import Field

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.step import Scope
from tensorprep.tasks.steps.sound.rates import SoundSpec, SoundStep

if TYPE_CHECKING:
    from torch import Tensor


# Slaney's scale is linear up to a knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_E = 1000, 15, 27 / np.log(6.4)
_SILENCE = 1e-10
_VALUES_AT_ONCE = 2**20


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

    def open(self, device: Device, state: State | None) -> Operation:
        import torch

        from tensorprep.storage.batch import Batch
        from tensorprep.storage.ragged import Ragged

        sizes = self.rate, self.values_in(self.window), self.values_in(self.hop), self.mels
        join = Ragged.of if VARIES in (self.form.shape or ()) else torch.stack

        def spectrograms(batch: Batch, rows: RowInfo) -> Batch:
            return Batch(
                join([log_mel(sound, *sizes) for sound in self.sounds(batch)]), batch.targets
            )

        return Operation(spectrograms)


def log_mel(sound: Tensor, rate: int, window: int, hop: int, mels: int) -> Tensor:
    """Return a sound's log-mel spectrogram as [mels, columns], with librosa's conventions.

    Each column is centred on its time, with zeros beyond the ends.
    """
    import torch

    filters, taper = torch.from_numpy(mel_filters(rate, window, mels)), torch.hann_window(window)
    margins = window // 2, max(window // 2, window - window // 2 - len(sound))
    columns = torch.nn.functional.pad(sound, margins).unfold(0, window, hop)
    spectra = (
        torch.fft.rfft(block * taper) for block in columns.split(_VALUES_AT_ONCE // window + 1)
    )
    powers = [filters @ (spectrum.real.square() + spectrum.imag.square()).T for spectrum in spectra]
    return torch.cat(powers, dim=1).clamp_(min=_SILENCE).log10_().mul_(10)


@lru_cache(8)
def mel_filters(rate: int, window: int, mels: int) -> Array:
    """Return a triangular filter of unit area for each band, over a window's frequencies."""
    top = rate / 2 / _KNEE_HERTZ
    steps = np.linspace(0, min(top, 1) * _KNEE_MELS + np.log(max(top, 1)) * _MELS_PER_E, mels + 2)
    growth = np.exp((steps - _KNEE_MELS).clip(min=0) / _MELS_PER_E)
    edges = _KNEE_HERTZ * (steps / _KNEE_MELS).clip(max=1) * growth
    hertz = np.fft.rfftfreq(window, 1 / rate)
    corners = (edges[band : band + 3] for band in range(mels))
    triangles = [
        np.interp(hertz, triple, [0, 2 / (triple[2] - triple[0]), 0]) for triple in corners
    ]
    return np.array(triangles, np.float32)
