"""Check how a function is to be called, and key it by its code."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import ConfigDict, Field, PositiveInt

from tensorprep.errors import UsageError, counted, suggest
from tensorprep.storage.format.state import State
from tensorprep.tasks.code.decorator import ALLOWS_NAN, marks_of
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import Operation
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.step import Needs, Scope, detail
from tensorprep.tasks.steps.own import CodeSpec, CodeStep, as_json, resolved

if TYPE_CHECKING:
    pass

_FILLED_IN = ("labels", "seeds", "device")


class CustomSpec(CodeSpec):
    """The settings of a step of the user's. Any unknown key is an argument of its function."""

    model_config = ConfigDict(extra="allow")

    batch_size: PositiveInt | None = None
    allow_nan: bool = Field(False, description="Keep rows that it turns into NaN or infinity.")


class Custom(CodeStep):
    kind = "custom"
    spec = CustomSpec
    takes_several = can_allow_nan = True

    calls: Literal["per_row", "expand"] | None = None  # else it takes a batch
    classes: list[str] | None = None  # the classes' names, if its inputs hold their numbers
    asks: list[str] = detail()
    batch_size: int | None = detail()
    allow_nan: bool = detail(False)

    @classmethod
    def from_spec(cls, name: str, spec: CustomSpec, scope: Scope) -> Self:
        function, arguments = resolved(spec.use, scope), dict(spec.model_extra or {})
        step = cls(
            name=name,
            calls=marks_of(function).get("calls"),
            asks=_asked_for(name, function, arguments, len(spec.input or [None])),
            arguments={key: plain for key, value in arguments.items() for plain in as_json(value)},
            classes=list(scope.classes),
            batch_size=spec.batch_size,
            allow_nan=spec.allow_nan or hasattr(getattr(function, "func", function), ALLOWS_NAN),
            location=spec.location(spec.use, scope),
        )
        return step.holding(spec.own_code(name, function, arguments, scope), scope.index)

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
        return Needs(
            rows="expand" if self.calls == "expand" else "map",
            rejects=bool(self.own_code and self.own_code.rejects),
            allows_nan=self.allow_nan,
            seeded="seeds" in self.asks,
            accelerator="device" in self.asks,
            labels="labels" in self.asks,
        )

    def open(self, device: Device, state: State | None) -> Operation:
        from tensorprep.tasks.steps.custom.run import Caller

        size = self.batch_size or (1 if self.calls == "expand" else None)  # a row may give much
        caller = Caller(self, self.asks, self.calls, self.classes, device)
        return Operation(caller, size, threadsafe=False, is_row_wise=bool(self.calls))


def _asked_for(step: str, function: Any, arguments: dict[str, Any], inputs: int) -> list[str]:
    """Return which of labels, seeds and device a function takes, and check its other arguments."""
    if not callable(function) or isinstance(function, type):
        raise UsageError(
            f"The step '{step}' uses {function!r}, which is not a function on a batch."
        )
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # written in C
        return []
    names = list(signature.parameters)[inputs:]
    given = {*arguments, *getattr(function, "keywords", ())}  # a partial has its own
    asked = [name for name in _FILLED_IN if name in names and name not in given]
    try:
        signature.bind(*[None] * inputs, **arguments, **dict.fromkeys(asked))
    except TypeError as error:
        unknown = next((name for name in arguments if name not in names), None)
        remedy = suggest(unknown, names) if unknown else "Set that beside `use:`, or in `input:`."
        if "too many positional" in str(error):
            remedy = f"It has {counted(inputs, 'input')}, and needs a parameter for each."
        raise UsageError(f"The step '{step}' cannot be called: {error}. {remedy}") from None
    return asked
