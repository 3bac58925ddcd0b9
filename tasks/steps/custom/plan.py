"""Check how a function is to be called, and key it by its code."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Self

from pydantic import ConfigDict, PositiveInt

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.format.state import State
from tensorprep.tasks.core.operation import Operation
from tensorprep.tasks.core.step import Needs, Scope, detail
from tensorprep.tasks.steps.own import CodeSpec, CodeStep, as_json, resolved

if TYPE_CHECKING:
    import torch

_FILLED_IN = ("labels", "seeds", "device")


class CustomSpec(CodeSpec):
    """Any other key is an argument of the function."""

    model_config = ConfigDict(extra="allow")

    batch_size: PositiveInt | None = None


class Custom(CodeStep):
    kind = "custom"
    spec = CustomSpec

    asks: list[str] = detail()
    batch_size: int | None = detail()

    @classmethod
    def from_spec(cls, name: str, spec: CustomSpec, scope: Scope) -> Self:
        function, arguments = resolved(spec.use, scope), dict(spec.model_extra or {})
        step = cls(
            name=name,
            asks=_asked_for(name, function, arguments),
            arguments={key: plain for key, value in arguments.items() for plain in as_json(value)},
            batch_size=spec.batch_size,
            location=spec.location(spec.use, scope),
        )
        return step.holding(spec.own_code(name, function, arguments, scope), scope.index)

    @property
    def needs(self) -> Needs:
        return Needs(accelerator="device" in self.asks, labels="labels" in self.asks)

    def open(self, device: torch.device, state: State | None) -> Operation:
        from tensorprep.tasks.steps.custom.run import Caller

        return Operation(Caller(self, self.asks, device), self.batch_size, threadsafe=False)


def _asked_for(step: str, function: Any, arguments: dict[str, Any]) -> list[str]:
    """Which of labels, seeds and device a function takes. Checks its other arguments too."""
    if not callable(function) or isinstance(function, type):
        raise UsageError(
            f"The step '{step}' uses {function!r}, which is not a function on a batch."
        )
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # written in C
        return []
    names = list(signature.parameters)[1:]
    given = {*arguments, *getattr(function, "keywords", ())}  # a partial has its own
    asked = [name for name in _FILLED_IN if name in names and name not in given]
    try:
        signature.bind(None, **arguments, **dict.fromkeys(asked))
    except TypeError as error:
        unknown = next((name for name in arguments if name not in names), None)
        remedy = suggest(unknown, names) if unknown else "Set that beside `use:`."
        raise UsageError(f"The step '{step}' cannot be called: {error}. {remedy}") from None
    return asked
