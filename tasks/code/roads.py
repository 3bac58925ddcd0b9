"""Find the user's code where no name in a step leads to it."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType

from tensorprep.tasks.code import syntax
from tensorprep.tasks.core.runtime.imports import is_library_file

_PATH = re.compile(r"[^\n\0]{1,400}")


def patches(libraries: Iterable[object], words: set[str]) -> dict[str, FunctionType]:
    """The user's functions that stand in libraries' modules and classes under one of `words`."""
    found: dict[str, FunctionType] = {}
    waiting, seen = list(libraries), set[int]()
    while waiting:
        owner = waiting.pop()
        if isinstance(owner, ModuleType | type) and id(owner) not in seen:
            seen.add(id(owner))
            for word in words.intersection(vars(owner)):
                value = vars(owner)[word]
                if isinstance(value, FunctionType) and _is_users(value):
                    found[f"{owner.__name__}.{word}"] = value
                elif isinstance(value, type) or _is_library_module(value):
                    waiting.append(value)
    return found


def modules_off_the_path(names: set[str], words: set[str], homes: Iterable[Path]) -> list[str]:
    """The digests of modules in folders that the code names, and may add to `sys.path` itself."""
    if not names or "path" not in words:
        return []
    named = [os.path.expanduser(word) for word in {".", *words} if _PATH.fullmatch(word)]
    folders = [home / name for home in homes for name in named if os.path.isdir(home / name)]
    return sorted({found for folder in folders for found in _with_imports(folder, set(names))})


def _with_imports(folder: Path, names: set[str]) -> Iterator[str]:
    done: set[str] = set()
    while names - done:
        done.add(name := min(names - done))
        for path in (folder / f"{name}.py", *(folder / name).rglob("*.py")):
            if path.is_file():
                names |= syntax.imported_packages(path)
                yield f"{path.relative_to(folder)} {syntax.module_digest(str(path))}"


def _is_users(function: FunctionType) -> bool:
    """Code that a library generates has no file either, but is not in `__main__`."""
    scope = function.__globals__
    path = scope.get("__file__")
    is_ours = scope.get("__name__", "").partition(".")[0] == "tensorprep"
    return not (is_ours or is_library_file(path)) if path else scope.get("__name__") == "__main__"


def _is_library_module(value: object) -> bool:
    if not isinstance(value, ModuleType):
        return False
    return is_library_file(vars(value).get("__file__") or "<frozen>")
