"""Settle where the statistics come from, and whether the rows are written out."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from tensorprep.errors import UsageError
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.storage.tensors import given_statistics
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.form import VARIES, Form, require_no_records
from tensorprep.tasks.core.operation import Fitter, Operation, on_tensors
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import Settings, StepSpec, listed
from tensorprep.tasks.core.step import Needs, Scope, Step, detail, transient
from tensorprep.tasks.steps.normalise.fitting import Moments, TableFit
from tensorprep.tasks.steps.normalise.run import (
    Normaliser,
    Normalising,
    TableNormaliser,
    by_own_statistics,
    categories,
    halved,
    over_time,
    within_memory,
)
from tensorprep.tasks.steps.normalise.widths import width_error

_FIT, _ROW = "fit", "row"


class Stats(Settings):
    mean: Annotated[list[float], listed, Field(min_length=1)]
    std: Annotated[list[PositiveFloat], listed, Field(min_length=1)]

    @model_validator(mode="after")
    def _same_length(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError(f"mean has {len(self.mean)} values but std has {len(self.std)}")
        return self


class NormaliseSpec(StepSpec):
    stats: Literal["model", "fit", "row"] | Stats | None = Field(
        None, description="By default the downstream model's, else fitted on the training rows."
    )
    freeze: bool = Field(False, description="Keep fitted statistics until a run asks to refit.")
    save_as: Literal["float32", "float16"] | None = Field(
        None, description="Write the tensors out, instead of applying the statistics on reading."
    )

    @field_validator("stats", mode="before")
    @classmethod
    def _one_clear_error(cls, given: Any) -> Any:
        if isinstance(given, str) and given not in ("model", _FIT, _ROW):
            raise ValueError(f"must be model, fit, row or {{mean: M, std: S}}, not {given!r}")
        return Stats.model_validate(given) if isinstance(given, dict) else given


class Normalise(Step):
    kind = "normalise"
    spec = NormaliseSpec
    takes_arrays = True

    # float32 on disk and statistics applied on reading give the same values, so the same key.
    stats: Any  # "fit", "row", or a mean and a std
    float16: bool | None
    from_model: bool = detail(False)
    is_view: bool = transient(False)
    is_idle: bool = transient(False)  # the model's processor has done it all
    freeze: bool = transient(False)

    @classmethod
    def from_spec(cls, name: str, spec: NormaliseSpec, scope: Scope) -> Self:
        return cls(
            name=name,
            stats=spec.stats.model_dump() if isinstance(spec.stats, Stats) else spec.stats,
            float16=spec.save_as == "float16" or None,
            is_view=spec.save_as is None,
            freeze=spec.freeze,
        )

    @classmethod
    def from_record(cls, record: StepRecord, **transients: Any) -> Self:
        return super().from_record(record, is_view=record.view, **transients)

    @classmethod
    def template(cls, field: Form, model: str | None) -> list[str]:
        if field.gives_pictures or (model and field.content != "sound"):
            return ["normalise:", "  stats: model        # or fit, or {mean: [...], std: [...]}"]
        return [
            "normalise:",
            "  stats: fit          # on the training rows",
            "  # freeze: true      # keep the fit as rows are added, until --refit",
        ]

    def settle(self, wishes: Wishes) -> Self:
        require_no_records(self.name, self.input_forms)
        name, given, is_open = self.name, self.given, self.stats in (None, "model")
        stats = wishes.agreed("stats", _FIT) if is_open else self.stats
        if stats == _FIT and self.stats == "model":
            raise UsageError(
                f"The step '{name}' has `stats: model`, but no model below it states any. "
                "Use `stats: fit` or `stats: {mean: [...], std: [...]}`."
            )
        has_width = given.dtype == "uint8" or self._is_timed or given.content == "volume"
        if stats not in (_FIT, _ROW) and has_width:
            self._require_width(len(stats["mean"]))
        if given.is_annotation or given.content == "classes":
            raise UsageError(
                f"The step '{name}' would scale the {given.content} of '{self.references[0]}'. "
                "Give it the image as its `input:`."
            )
        if stats != _FIT and given.columns is not None:
            raise UsageError(f"The step '{name}' reads a table, which needs `stats: fit`.")
        from_model = is_open and stats != _FIT
        is_idle = from_model and bool(wishes.of("packed"))
        step = replace(self, stats=stats, from_model=from_model and not is_idle, is_idle=is_idle)
        return replace(step, is_view=self.is_view and given.dtype == "uint8" and stats != _ROW)

    @property
    def form(self) -> Form:
        given = self.given
        about = {name: getattr(given, name) for name in ("listed", "content", "rate", "placement")}
        return Form("float16" if self.float16 else "float32", given.shape, **about)

    @property
    def needs(self) -> Needs:
        fit, keep = self.stats == _FIT, not self.is_idle
        return Needs(
            task_rows=None,
            fit=fit,
            fit_merges=True,
            frozen=self.freeze,
            view=self.is_view,
            keep=keep,
        )

    def open(self, device: Device, state: State | None) -> Operation:
        normalise, columns = self._normaliser(device, state), self.given.columns
        normalise = over_time(normalise) if self._is_timed else normalise
        normalise = halved(normalise) if self.float16 else normalise
        if columns is None:
            normalise = within_memory(self.name, normalise, device)
        return Operation(on_tensors(self.name, normalise))

    def _normaliser(self, device: Device, state: State | None) -> Normalising:
        if self.stats == _ROW:
            return by_own_statistics
        if (columns := self.given.columns) is not None:
            return TableNormaliser(columns, self._arrays(state))
        return Normaliser(
            self.name, self._arrays(state), device, fitted=bool(state), from_model=self.from_model
        )

    def fitter(self, codec: Codec) -> Fitter:
        columns = self.given.columns
        return (
            Moments(is_timed=self._is_timed) if columns is None else TableFit(columns, codec.words)
        )

    def statistics(self, state: State | None) -> dict[str, Any]:
        if self.stats == _ROW:
            return {}
        arrays, columns = self._arrays(state), self.given.columns
        found: dict[str, Any] = {"mean": arrays["mean"], "std": arrays["std"]}
        if state and columns is not None:
            found |= {
                "features": state.metadata["features"],
                "categories": categories(columns, state),
            }
        return found

    def _arrays(self, state: State | None) -> dict[str, Array]:
        # A view's are applied as they are stored, so they must have the right axes already.
        images = not self.is_view or len(self._loaded_shape) >= 3
        arrays = state.arrays if state else given_statistics(**self.stats, images=images)
        if self.given.content == "volume":
            return {name: values.reshape(-1, 1, 1, 1) for name, values in arrays.items()}
        return arrays

    @property
    def _loaded_shape(self) -> list[int]:
        shapes = (step.given.shape for step in (self, *self.above[:-1]))
        return next((shape for shape in shapes if shape is not None), [])

    @property
    def _is_timed(self) -> bool:
        """Whether a row's last axis is time, and not features."""
        return self.given.content in ("sound", "spectrogram")

    def _require_width(self, given: int) -> None:
        shape = self._loaded_shape
        width = shape[0] if len(shape) >= 3 else shape[-1]
        if self._is_timed:
            width = shape[0] if len(shape) > 1 else 1
        is_grey = width == 1 and len(shape) == 3  # it becomes RGB
        if width != VARIES and given not in (1, width) and not is_grey:
            raise width_error(self.name, given, width)
