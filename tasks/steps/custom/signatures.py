"""Find out which arguments the user's function or class takes, and check those that it is given."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from tensorprep.errors import UsageError, counted, suggest

_FILLED_IN = ("labels", "seeds", "device")


class Signatures(NamedTuple):
    """The parameters of a step's call, and of its constructor if it is a class.

    Either is None if it is unknown, as for code that is written in C.
    """

    call: inspect.Signature | None
    make: inspect.Signature | None
    preset: set[str]  # the arguments that a partial has of its own

    @classmethod
    def of(cls, step: str, target: Any) -> Self:
        inner, preset = getattr(target, "func", target), set(getattr(target, "keywords", ()))
        is_class = isinstance(inner, type)
        if not callable(target) or (
            is_class and not any("__call__" in vars(c) for c in inner.mro())
        ):
            what = "a class without `__call__`" if is_class else "not a function on a batch"
            raise UsageError(f"The step '{step}' uses {target!r}, which is {what}.")
        if not is_class:
            return cls(_signature(getattr(target, "forward", target)), None, preset)
        method = getattr(inner, "forward", None) if hasattr(inner, "eval") else None
        return cls(_signature(partial(method or inner.__call__, None)), _signature(target), preset)

    @property
    def names(self) -> set[str]:
        """The names of all parameters, with "**" for one that takes any other."""
        known = (p for each in (self.call, self.make) if each for p in each.parameters.values())
        return {"**" if p.kind is p.VAR_KEYWORD else p.name for p in known}

    def split(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments for the constructor, and those for each call."""
        if self.make is None:
            return {}, arguments
        of_call = self.call.parameters if self.call else {}
        first = {
            n: v for n, v in arguments.items() if n in self.make.parameters or n not in of_call
        }
        return first, {n: v for n, v in arguments.items() if n in of_call}

    def makes_on_device(self, arguments: dict[str, Any]) -> bool:
        """Whether the constructor asks for the run's device."""
        asks = self.make is not None and "device" in self.make.parameters
        return asks and "device" not in {*arguments, *self.preset}

    def asked_for(self, step: str, arguments: dict[str, Any], inputs: int) -> list[str]:
        """Return which of labels, seeds and device a call takes, and check the other arguments."""
        for_making, for_calls = self.split(arguments)
        names = [*self.call.parameters][inputs:] if self.call else []
        asked = [n for n in _FILLED_IN if n in names and n not in {*arguments, *self.preset}]
        for_making |= {"device": None} if self.makes_on_device(arguments) else {}
        try:
            if self.make:
                self.make.bind(**for_making)
            if self.call:
                self.call.bind(*[None] * inputs, **for_calls, **dict.fromkeys(asked))
        except TypeError as error:
            names += self.make.parameters if self.make else []
            unknown = next((name for name in arguments if name not in names), None)
            remedy = (
                suggest(unknown, names) if unknown else "Set that beside `use:`, or in `input:`."
            )
            if "too many positional" in str(error):
                remedy = f"It has {counted(inputs, 'input')}, and needs a parameter for each."
            raise UsageError(f"The step '{step}' cannot be called: {error}. {remedy}") from None
        return asked


def _signature(function: Any) -> inspect.Signature | None:
    with suppress(TypeError, ValueError):
        return inspect.signature(function)
    return None
