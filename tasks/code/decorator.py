"""`@tp.step`."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, overload

Function = TypeVar("Function", bound=Callable[..., Any])
Files: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

MARK = "__tensorprep_step__"
# These three stand apart from the mark, which is hashed.
UNCHECKED = "__tensorprep_unchecked__"
ALLOWS_NAN = "__tensorprep_allows_nan__"
OPTIONS = "__tensorprep_options__"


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
    parallel: bool | None = None,
    external: bool | None = None,
    concurrency: int | None = None,
    rate: str | float | None = None,
    retries: int | None = None,
    timeout: float | None = None,
    max_calls: int | None = None,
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
    parallel: bool | None = None,
    external: bool | None = None,
    concurrency: int | None = None,
    rate: str | float | None = None,
    retries: int | None = None,
    timeout: float | None = None,
    max_calls: int | None = None,
) -> Any:
    """Mark `function(batch, ...)`, or a class with `__call__`, as a step. It works as before.

    Parameters named `labels`, `seeds` and `device` are filled in. The others take their values from
    the step's settings. A class is made once in each process, and only if rows are missing.

    Args:
        version: Stands in for code that cannot be hashed. Raise it whenever that part changes.
        files: Files or folders that it reads where Python cannot see it, as through another
            program. A change to them recomputes the step.
        spot_check: Whether each run computes a few stored rows again, and stops if they differ. A
            step with a `version` is not checked.
        per_row: It takes one row instead of a batch.
        expand: It takes one row, and returns or yields any number of new ones.
        allow_nan: Keep the rows that it turns into NaN or infinity, instead of rejecting them.
        parallel: Run it in one process for each core.
        external: It takes one row and asks a service. Each answer is recorded, and never asked for
            again. `async def` implies this, and the options below need it.
        concurrency: The most calls in flight; 8 by default.
        rate: The most calls in a time, such as "600/min".
        retries: How often a failed call is tried again; 5 by default.
        timeout: The seconds after which a call counts as failed; 300 by default.
        max_calls: The most calls in one run.

    Example:
        @tp.step
        def brightness(images, scale=1.0):
            return scale * images.float().mean((1, 2, 3))
    """
    paths = [files] if isinstance(files, str | os.PathLike) else files
    options = {"parallel": parallel, "external": external, "concurrency": concurrency, "rate": rate}
    options |= {"retries": retries, "timeout": timeout, "max_calls": max_calls}

    def mark(function: Function) -> Function:
        marks: dict[str, Any] = {"version": version, "files": [os.fspath(p) for p in paths]}
        if per_row or expand:  # only then, since the marks are hashed
            marks["calls"] = "expand" if expand else "per_row"
        setattr(function, MARK, marks)
        setattr(function, OPTIONS, {name: v for name, v in options.items() if v is not None})
        if not spot_check:
            setattr(function, UNCHECKED, True)
        if allow_nan:
            setattr(function, ALLOWS_NAN, True)
        return function

    return mark if function is None else mark(function)


def marks_of(target: Any, kind: str = MARK) -> dict[str, Any]:
    """Return the options that `@tp.step` put on a function, or on the one inside a partial."""
    return dict(getattr(getattr(target, "func", target), kind, {}))
