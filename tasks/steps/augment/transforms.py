"""Transforms as a pipeline file names them: `RandomInvert`, or `{RandomRotation: {degrees: 9}}`."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tensorprep.errors import UsageError, suggest
from tensorprep.tasks.core.runtime.imports import import_reference

MAX_SIDE = 16_384
_MIXING = ("CutMix", "MixUp")
_IN_PIXELS = ("size", "min_size", "max_size", "target_size", "padding", "kernel_size")


def in_full(step: str, transforms: list[Any], folder: Path) -> list[Any]:
    """Return each transform as {name: arguments} if it is torchvision's, else as an object."""
    found: list[Any] = []
    for transform in transforms:
        transform = {transform: {}} if isinstance(transform, str) else transform
        if callable(transform) and not isinstance(transform, type):
            found.append(transform)
            continue
        if not isinstance(transform, dict) or len(transform) != 1:
            raise UsageError(
                f"The step '{step}' has {transform!r} for a transform. Give a name, a name with "
                "arguments such as {RandomRotation: {degrees: 15}}, or a transform object."
            )
        ((name, arguments),) = transform.items()
        arguments = {} if arguments is None else arguments
        if not isinstance(arguments, dict):
            arguments = {"": arguments}  # the first one
        if ":" in str(name):
            found.append(_made(step, name, import_reference(name, folder), arguments))
            continue
        if isinstance(inner := arguments.get("transforms"), list):
            arguments = arguments | {"transforms": in_full(step, inner, folder)}
        found.append({str(name): arguments})
    return found


def build_transforms(step: str, transforms: list[Any]) -> list[Callable[[Any], Any]]:
    built = [t if callable(t) else _torchvisions(step, *next(iter(t.items()))) for t in transforms]
    if mixing := [type(t).__name__ for t in built if type(t).__name__ in _MIXING]:
        raise UsageError(f"{mixing[0]} mixes rows. Apply it to the loader's batches instead.")
    for transform in built:
        if (side := largest_side([transform])) > MAX_SIDE:
            raise UsageError(
                f"The step '{step}' gives {type(transform).__name__} a size of {side:,} pixels, "
                f"and the limit is {MAX_SIDE:,}. Lower it."
            )
    return built


def largest_side(transforms: Iterable[Any]) -> int:
    """Return the largest size in pixels that any of torchvision's transforms was given, or 0."""
    sides: list[Any] = [0]
    for transform in transforms:
        if any(kind.__module__.startswith("torchvision.") for kind in type(transform).__mro__):
            for name in _IN_PIXELS:
                given = getattr(transform, name, None)
                sides += given if isinstance(given, list | tuple) else [given]
            sides.append(largest_side(getattr(transform, "transforms", ())))
    return int(max(side for side in sides if isinstance(side, int | float)))


def _torchvisions(step: str, name: str, arguments: dict[str, Any]) -> Any:
    from torchvision.transforms import InterpolationMode, v2

    known = [n for n, kind in vars(v2).items() if isinstance(kind, type) and n != "Transform"]
    if name not in known:
        raise UsageError(f"torchvision has no transform '{name}'. {suggest(name, known)}")
    if "transforms" in arguments:
        arguments = arguments | {"transforms": build_transforms(step, arguments["transforms"])}
    if mode := getattr(InterpolationMode, str(arguments.get("interpolation")).upper(), None):
        arguments = arguments | {"interpolation": mode}
    return _made(step, name, getattr(v2, name), arguments)


def _made(step: str, name: str, maker: Any, arguments: dict[str, Any]) -> Any:
    first = [arguments[""]] if "" in arguments else []
    named = {key: value for key, value in arguments.items() if key}
    try:
        if isinstance(maker, type):
            return maker(*first, **named)
        if first:
            raise TypeError("its arguments need names")
        return partial(maker, **named) if named else maker
    except Exception as error:
        raise UsageError(f"The step '{step}' cannot make {name}: {error}. Correct that.") from None
