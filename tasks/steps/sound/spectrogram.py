"""The spectrogram step: a sound's power in mel bands over time, or a model's own features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, model_validator

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Batch
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import to_tensor
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.step import Needs, Scope
from tensorprep.tasks.steps.sound.extractor import Extractor, features_of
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
    model: str | Path | None = Field(None, description="Give this speech model's own features.")
    revision: str | None = Field(None, description="A commit, tag or branch on the Hub.")

    @model_validator(mode="after")
    def _one_recipe(self) -> Self:
        if self.model and (own := self.model_fields_set & {"mels", "window", "hop"}):
            raise ValueError(f"has a `model`, which decides `{min(own)}`. Remove one of the two.")
        return self


class Spectrogram(SoundStep):
    kind = "spectrogram"
    spec = SpectrogramSpec

    mels: int
    window: float
    hop: float
    extractor: dict[str, Any] | None = None  # a model's, which takes the place of those three

    @classmethod
    def from_spec(cls, name: str, spec: SpectrogramSpec, scope: Scope) -> Self:
        step = cls(name=name, rate=spec.rate or 0, mels=spec.mels, window=spec.window, hop=spec.hop)
        if not spec.model:
            return step
        return replace(step, extractor=asdict(Extractor.of(spec.model, spec.revision, scope)))

    def settle(self, wishes: Wishes) -> Self:
        step = super().settle(wishes)
        if self.extractor:
            if step.rate != (rate := Extractor(**self.extractor).rate):
                raise UsageError(
                    f"The model of '{self.name}' hears {rate:,} Hz, but the sounds have "
                    f"{step.rate:,}. Set `rate: {rate}` on the load."
                )
            return step
        if not mel_filters(step.rate, step.values_in(step.window), step.mels).any(1).all():
            raise UsageError(
                f"Some of the {step.mels} bands of '{step.name}' would be empty. Lower `mels`, or "
                f"raise `window` above {step.window:g} seconds."
            )
        return step

    @property
    def needs(self) -> Needs:
        return Needs(rejects=bool(self.extractor))

    @property
    def model_argument(self) -> str | None:
        return self.extractor["argument"] if self.extractor else None

    @property
    def form(self) -> Form:
        if self.extractor:
            form = Form("float32", self.extractor["shape"], typical_bytes=self.given.nbytes)
            if len(self.extractor["shape"]) == 1:  # such a model takes the waveform
                return replace(form, content="sound", rate=self.rate)
            return replace(form, content="spectrogram")
        (length,), columns = self.given.shape or [VARIES], VARIES
        if length != VARIES:
            columns = 1 + (length - self.values_in(self.window) % 2) // self.values_in(self.hop)
        share = self.mels / self.values_in(self.hop)
        typical = int(self.given.nbytes * share)
        return Form("float32", [self.mels, columns], typical_bytes=typical, content="spectrogram")

    def open(self, device: Device, state: State | None) -> Operation:
        import torch

        sizes = self.rate, self.values_in(self.window), self.values_in(self.hop), self.mels
        join = Ragged.of if VARIES in (self.form.shape or ()) else torch.stack

        def spectrograms(batch: Batch, rows: RowInfo) -> Batch:
            return Batch(
                join([log_mel(sound, *sizes) for sound in self.sounds(batch)]), batch.targets
            )

        return Operation(self._own_features(join) if self.extractor else spectrograms)

    def _own_features(
        self, join: Callable[[list[Tensor]], Any]
    ) -> Callable[[Batch, RowInfo], Batch]:
        extractor = Extractor(**self.extractor or {})
        loaded, most = extractor.open(), extractor.longest

        def features(batch: Batch, rows: RowInfo) -> Batch:
            made = {}
            for row, sound in enumerate(self.sounds(batch)):
                if most and len(sound) > most:  # its transcript would tell of what was cut off
                    heard = f"the model hears {most / self.rate:g}; cut it into shorter parts"
                    rows.reject(row, f"it lasts {len(sound) / self.rate:.1f} seconds, and {heard}")
                else:
                    made[row] = to_tensor(features_of(loaded, sound.numpy()))
            targets = None if batch.targets is None else batch.targets[[*made]]
            return Batch(join([*made.values()]), targets) if made else Batch([])

        return features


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
