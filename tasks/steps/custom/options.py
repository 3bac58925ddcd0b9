"""How a step of the user's is to be run. None of this changes a value, or is in its key."""

import inspect
import re
from typing import Any

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from tensorprep.errors import UsageError
from tensorprep.tasks.code.decorator import OPTIONS, marks_of
from tensorprep.tasks.core.settings import Settings

_RATE = re.compile(r"([\d,_]*\.?\d+) ?(?:/| per ) ?(\d*) ?([a-z]+?)s?")
_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
_OF_ANY_STEP = {"parallel", "external"}


class RunOptions(Settings):
    """The options of `@tp.step` that a pipeline may also set."""

    parallel: bool = False
    external: bool = False
    concurrency: PositiveInt = 8
    rate: PositiveFloat | None = None  # calls in a second
    retries: NonNegativeInt = 5
    timeout: PositiveFloat = 300
    max_calls: NonNegativeInt | None = None

    @field_validator("rate", mode="before")
    @classmethod
    def _per_second(cls, given: Any) -> float | None:
        if given is None:
            return None
        found = _RATE.fullmatch(str(given).strip().lower())
        if not (found and found[3] in _SECONDS and int(found[2] or 1)):
            raise ValueError('write calls and their time, as "600/min", "10/s" or "5000/day"')
        return float(found[1].replace(",", "")) / (int(found[2] or 1) * _SECONDS[found[3]])


def take_options(step: str, target: Any, arguments: dict[str, Any], taken: set[str]) -> RunOptions:
    """Move a step's options out of its `arguments`, unless its code has `taken` their names.

    "**" stands for code that takes any name.
    """
    given = marks_of(target, OPTIONS)
    given["external"] = given.get("external", is_async(target))

    def take(names: set[str]) -> None:
        given.update({name: arguments.pop(name) for name in names & arguments.keys() - taken})

    take(set() if "**" in taken else _OF_ANY_STEP)
    take(set(RunOptions.model_fields) if given["external"] or "**" not in taken else set())
    try:
        options = RunOptions(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(
            f"The step '{step}' has {problem['loc'][0]}={problem['input']!r}: "
            f"{problem['msg'].removeprefix('Value error, ')}."
        ) from None
    if not options.external and (is_async(target) or given.keys() - _OF_ANY_STEP):
        cause = "is async" if is_async(target) else f"has `{min(given.keys() - _OF_ANY_STEP)}`"
        raise UsageError(f"The step '{step}' {cause}, so it must be external. Set `external=True`.")
    if options.external and options.parallel:
        raise UsageError(f"The step '{step}' is external. Set `concurrency`, and not `parallel`.")
    return options


def is_async(target: Any) -> bool:
    """Whether a function, or the `__call__` of an object or a class, is defined by `async def`."""
    inner = getattr(target, "func", target)
    if not inspect.isroutine(inner):
        inner = inner.__call__ if callable(inner) else None
    return any(
        inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f)
        for f in (inner, inner and inspect.unwrap(inner))
    )
