"""Check how a function is to be called, and key it by its code."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Self

from pydantic import ConfigDict, Field, PositiveInt

from tensorprep.errors import UsageError
from tensorprep.hiding import without_credentials
from tensorprep.storage.format.state import State
from tensorprep.tasks.code.decorator import ALLOWS_NAN, marks_of
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import Operation
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.step import Needs, Scope, detail
from tensorprep.tasks.steps.custom.called import CalledStep
from tensorprep.tasks.steps.custom.options import take_options
from tensorprep.tasks.steps.custom.signatures import Signatures
from tensorprep.tasks.steps.own import CodeSpec, as_json, resolved


class CustomSpec(CodeSpec):
    """The settings of a step of the user's. Any unknown key is an argument of its function."""

    model_config = ConfigDict(extra="allow")

    batch_size: PositiveInt | None = None
    allow_nan: bool = Field(False, description="Keep rows that it turns into NaN or infinity.")


class Custom(CalledStep):
    kind = "custom"
    spec = CustomSpec
    takes_several = can_allow_nan = True

    batch_size: int | None = detail()
    allow_nan: bool = detail(False)

    @classmethod
    def from_spec(cls, name: str, spec: CustomSpec, scope: Scope) -> Self:
        function, arguments = resolved(spec.use, scope), dict(spec.model_extra or {})
        signatures = Signatures.of(name, function)
        options = take_options(name, function, arguments, signatures.names)
        if not spec.keep and (options.external or options.parallel):
            kind = "external" if options.external else "parallel"
            raise UsageError(f"The step '{name}' is {kind}, and so needs `keep: true`.")
        keyed = {key: without_credentials(v, key) for key, v in arguments.items() if as_json(v)}
        step = cls(
            name=name,
            calls=marks_of(function).get("calls", "per_row" if options.external else None),
            external=options.external or None,
            asks=signatures.asked_for(name, arguments, len(spec.input or [None])),
            makes_on_device=signatures.makes_on_device(arguments),
            options=options.model_dump(exclude_defaults=True) or None,
            arguments={key: plain for key, value in keyed.items() for plain in as_json(value)},
            classes=list(scope.classes),
            batch_size=spec.batch_size,
            allow_nan=spec.allow_nan or hasattr(getattr(function, "func", function), ALLOWS_NAN),
            location=spec.location(spec.use, scope),
        )
        code = spec.own_code(name, function, arguments, scope, is_external=options.external)
        return step.holding(code, scope.index)

    def settle(self, wishes: Wishes) -> Self:
        reads_classes = any(form.class_outputs for form in self.input_forms)
        return self if reads_classes else replace(self, classes=None)

    @property
    def form(self) -> Form:
        """Nothing is known, except that a function of one input is taken to move no pixels."""
        is_in_place = len(self.inputs) == 1 and self.calls != "expand"
        return Form(placement=self.given.placement if is_in_place else None)

    @property
    def needs(self) -> Needs:
        code, is_seeded = self.own_code, "seeds" in self.asks
        is_self_contained = (
            code and code.is_self_contained and not (is_seeded or self.default_dtype)
        )
        return Needs(
            rows="expand" if self.calls == "expand" else "map",
            rejects=bool(self.external or (code and code.rejects)),
            allows_nan=self.allow_nan,
            seeded=is_seeded,
            accelerator="device" in self.asks or self.makes_on_device,
            labels="labels" in self.asks,
            external=bool(self.external),
            parallel=self.run_options.parallel,
            unlocked=bool(self.external or is_self_contained),
        )

    def open(self, device: Device, state: State | None) -> Operation:
        from tensorprep.tasks.steps.custom.external.serving import serve
        from tensorprep.tasks.steps.custom.run import Caller

        if self.external:  # for `transform`; a run asks through `worker/asking.py`
            return Operation(partial(serve, self, device), threadsafe=False)
        size = self.batch_size or (1 if self.calls == "expand" else None)  # a row may give much
        return Operation(Caller(self, device), size, threadsafe=False, is_row_wise=bool(self.calls))
