"""`@tp.step`."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, overload

Function = TypeVar("Function", bound=Callable[..., Any])
Files: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

MARK = "__tensorprep_step__"
UNCHECKED = "__tensorprep_unchecked__"  # apart from the mark, which is hashed
ALLOWS_NAN = "__tensorprep_allows_nan__"


@overload
def step(function: Function, /) -> Function: ...
@overload
def step(
    *,
    version: str | int | None = None,
    files: Files = (),
    spot_check: bool = True,
    per_row: bool = False,
    expand: bool = False,
    allow_nan: bool = False,
) -> Callable[[Function], Function]: ...
def step(
    function: Any = None,
    /,
    *,
    version: str | int | None = None,
    files: Files = (),
    spot_check: bool = True,
    per_row: bool = False,
    expand: bool = False,
    allow_nan: bool = False,
) -> Any:
    """Mark `function(batch, ...)` as a step of a pipeline. It stays an ordinary function.

    Parameters named `labels`, `seeds` and `device` are filled in. The others take their values from
    the step's settings.

    Args:
        version: Stands in for code that cannot be hashed. Raise it whenever that part changes.
        files: Files or folders that it reads where Python cannot see it, as through another
            program. A change to them recomputes the step.
        spot_check: Whether each run computes a few stored rows again, and stops if they differ. A
            step with a `version` is not checked.
        per_row: It takes one row instead of a batch.
        expand: It takes one row, and returns or yields any number of new ones.
        allow_nan: Keep the rows that it turns into NaN or infinity, instead of rejecting them.

    Example:
        @tp.step
        def brightness(images, scale=1.0):
            return scale * images.float().mean((1, 2, 3))
    """
    paths = [files] if isinstance(files, str | os.PathLike) else files

    def mark(function: Function) -> Function:
        marks: dict[str, Any] = {"version": version, "files": [os.fspath(p) for p in paths]}
        if per_row or expand:  # only then, since the marks are hashed
            marks["calls"] = "expand" if expand else "per_row"
        setattr(function, MARK, marks)
        if not spot_check:
            setattr(function, UNCHECKED, True)
        if allow_nan:
            setattr(function, ALLOWS_NAN, True)
        return function

    return mark if function is None else mark(function)


def marks_of(target: Any) -> dict[str, Any]:
    """Return the options that `@tp.step` put on a function, or on the one inside a partial."""
    return dict(getattr(getattr(target, "func", target), MARK, {}))
