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
    """Mark `function(batch, ...)` as a step. It stays an ordinary function.

    Arguments named `labels`, `seeds` and `device` are filled in; the others are its parameters.
    With `per_row` it takes one row. With `expand` it takes one, and returns or yields any number.
    `files` are those that it reads where Python cannot see it, as through another program.
    `version` stands in for what cannot be hashed. Unless it has one, or `spot_check` is off, each
    run computes a few stored rows again to compare. A row that it turns into NaN or infinity is
    rejected, unless `allow_nan` is set.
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
    """Those of a function, or of the one in a partial."""
    return dict(getattr(getattr(target, "func", target), MARK, {}))
