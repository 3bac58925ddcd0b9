"""The windows step: a sound is cut into pieces of one length, which become its children."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from tensorprep.storage.format.state import State
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import Operation, RowInfo, require_few_children
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.step import Needs, Scope
from tensorprep.tasks.steps.sound.rates import SoundSpec, SoundStep

if TYPE_CHECKING:
    import torch

    from tensorprep.storage.batch import Batch


class WindowsSpec(SoundSpec):
    seconds: float = Field(gt=0, le=3600)
    overlap: float = Field(0, ge=0, description="In seconds.")

    @model_validator(mode="after")
    def _moves_on(self) -> Self:
        if self.overlap >= self.seconds:
            raise ValueError("overlap must be less than seconds")
        return self


class Windows(SoundStep):
    kind = "windows"
    spec = WindowsSpec

    seconds: float
    overlap: float

    @classmethod
    def from_spec(cls, name: str, spec: WindowsSpec, scope: Scope) -> Self:
        return cls(
            name=name, rate=spec.rate or 0, seconds=spec.seconds, overlap=float(spec.overlap)
        )

    @property
    def form(self) -> Form:
        return Form("float32", [self.values_in(self.seconds)], content="sound", rate=self.rate)

    @property
    def needs(self) -> Needs:
        return Needs(rows="expand")

    def open(self, device: Device, state: State | None) -> Operation:
        import torch

        def windows(batch: Batch, rows: RowInfo) -> Batch:
            each = [self._cut(sound) for sound in self.sounds(batch)]
            return batch.expanded(
                torch.stack([w for of_sound in each for w in of_sound]), [*map(len, each)]
            )

        return Operation(windows)

    def _cut(self, sound: torch.Tensor) -> list[torch.Tensor]:
        """Cut a sound into windows.

        The last ends with the sound, so only a short sound is padded.
        """
        from torch.nn.functional import pad

        length, stride = self.values_in(self.seconds), self.values_in(self.seconds - self.overlap)
        sound = sound if len(sound) >= length else pad(sound, (0, length - len(sound)))
        starts = range(0, len(sound) - length, stride)
        require_few_children(self.name, len(starts) + 1, 4 * length * (len(starts) + 1))
        return [sound[start : start + length] for start in (*starts, len(sound) - length)]
