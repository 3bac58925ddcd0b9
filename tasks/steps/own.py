"""What the steps that may hold the user's own code share."""

from __future__ import annotations

import json
import os
import re
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from tensorprep.errors import CancelledError, TensorprepError, UsageError
from tensorprep.hiding import hide_secrets_in, revealed, without_known_secrets
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import canonical
from tensorprep.tasks.core.runtime.imports import import_reference, is_library_file, prefer
from tensorprep.tasks.core.settings import StepSpec, listed
from tensorprep.tasks.core.step import Scope, Step, detail
from tensorprep.tasks.core.user_code import UserCode


class CodeSpec(StepSpec):
    """The settings of a step that may hold the user's own code."""

    version: str | None = Field(None, description="Stands in for code that cannot be hashed.")
    files: Annotated[list[Path], listed] = Field([], description="Those that the code reads.")

    def own_code(
        self,
        name: str,
        target: Any,
        arguments: dict[str, Any],
        scope: Scope,
        *,
        is_external: bool = False,
    ) -> UserCode:
        from tensorprep.tasks.code.own_code import OwnCode

        return OwnCode(
            name,
            target,
            arguments,
            scope.folder,
            self.version,
            self.files,
            scope.source,
            is_external=is_external,
        )

    def location(self, given: Any, scope: Scope) -> dict[str, Any]:
        """Return what a later process needs to import the code again, to transform new samples."""
        names = [getattr(given, part, "?") for part in ("__module__", "__qualname__")]
        reference = given if isinstance(given, str) else ":".join(map(str, names))
        settings = {"version": self.version, "files": [str(path) for path in self.files]}
        return {"reference": reference, "folder": str(scope.folder), **settings}


class CodeStep(Step):
    """The base of the steps that may hold the user's own code, which then joins their key."""

    code: str | None = None  # these three are `OwnCode.settings`
    version: str | None = None
    files: str | None = None
    default_dtype: str | None = None
    arguments: dict[str, Any] | None = None
    location: dict[str, Any] | None = detail(stored_as="code")

    def holding(self, code: UserCode, index: Index) -> Self:
        import torch

        # Built-in steps ignore the caller's default dtype, but the user's code may count on it.
        name = str(torch.get_default_dtype()).removeprefix("torch.")
        dtype = None if name == "float32" else name
        return replace(self, own_code=code, default_dtype=dtype, **code.settings(index))

    def is_same_code(self, code: UserCode, index: Index) -> bool:
        return any(found.items() <= self.settings().items() for found in possible_keys(code, index))

    def running(self) -> AbstractContextManager[None]:
        return self.own_code.running(self.default_dtype) if self.own_code else nullcontext()

    def with_own_code(self, code: UserCode | Path | None, index: Index) -> Self:
        """Attach the very code that made the column, and raise an error if it has changed."""
        if not (self.location or self.code):
            return self
        problem = "has changed since this version, or cannot be imported here"
        try:
            if code is None or isinstance(code, Path):
                code = self._imported(code)
            else:
                code = code.as_it_is_now()
            if code and self.is_same_code(code, index):
                return replace(self, own_code=code)
        except UsageError as error:
            problem += f" ({str(error).rstrip('.')})"
        raise UsageError(
            f"The code of the step '{self.name}' {problem}. Get this version's back with "
            "`tensorprep show NAME@VERSION --save FOLDER`, and name that folder in tp.open's "
            "`code=`, or in --code. Or run the pipeline again, and use its new version."
        )

    def _imported(self, folder: Path | None) -> UserCode | None:
        from tensorprep.tasks.code.own_code import OwnCode

        if not (place := self.location):
            return None
        if folder:
            prefer(folder)
        folder, arguments = folder or Path(place["folder"]), revealed(self.arguments or {})
        target = import_reference(place["reference"], folder)
        known = folder, place["version"], place["files"]
        return OwnCode(self.name, target, arguments, *known, is_external=self.needs.external)


def possible_keys(code: UserCode, index: Index) -> Iterator[dict[str, Any]]:
    """Yield the code's part of a key as it is now, and then as formats 1 and 2 have it."""
    yield code.settings(index)
    with suppress(UsageError):  # those could not hash a client
        yield code.settings(index, as_in_format_2=True)


def is_own_code(given: Any) -> bool:
    """Whether a setting is the user's code: an object, or its place as `module:name`."""
    if isinstance(given, str):
        return bool(re.fullmatch(r"\w[\w.]*:\w[\w.]*", given))
    return given is not None


def resolved(given: Any, scope: Scope) -> Any:
    return import_reference(given, scope.folder) if isinstance(given, str) else given


def as_json(value: Any) -> list[Any]:
    """Return [value] if it survives a round trip through JSON, and otherwise []."""
    with suppress(TypeError, ValueError):
        if json.loads(canonical(value)) == value:
            return [json.loads(json.dumps(value))]  # in its own order, which the code's hash covers
    return []


def failure(
    step: str, where: str, error: Exception, hint: str = "", ending: str = "Finished work is kept."
) -> TensorprepError:
    if isinstance(error, BdbQuit):
        return CancelledError("The debugger was quit; finished work is kept.")
    hide_secrets_in(error)
    frames = traceback.extract_tb(error.__traceback__)
    ours = os.path.dirname(__file__)
    user_frames = [
        f for f in frames if not (is_library_file(f.filename) or f.filename.startswith(ours))
    ]
    place = f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
    cause = without_known_secrets(f"{type(error).__name__}: {error}")
    return TensorprepError(f"The step '{step}' failed on {where}: {cause}{place}. {hint}{ending}")
