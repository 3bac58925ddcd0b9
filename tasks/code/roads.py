"""Find what code depends on without holding it: patches, modules off the path, the environment."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType

from tensorprep.hiding import holds_credential, without_credentials
from tensorprep.tasks.code import syntax
from tensorprep.tasks.core.runtime.imports import is_library_file

_PATH = re.compile(r"[^\n\0]{1,400}")

_READS_ARGUMENTS = {"argv", "parse_args", "parse_known_args"}
_READS_VARIABLES = {"environ", "getenv", "expandvars"}
_PLACEHOLDER = re.compile(r"\{\w*\}|%[sd]")
_ADDRESS = re.compile(r"_(BASE_URL|API_BASE|ENDPOINT(_URL)?|HOST)$")
SURROUNDINGS = _READS_ARGUMENTS | _READS_VARIABLES


def patches(libraries: Iterable[object], words: set[str]) -> dict[str, FunctionType]:
    """Return the user's functions that were patched into libraries under one of `words`."""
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
    """Hash the modules in folders that the code names, and may add to `sys.path` itself."""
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
    """Whether the user wrote a function. One without a file counts only if it is in `__main__`."""
    scope = function.__globals__
    path = scope.get("__file__")
    is_ours = scope.get("__name__", "").partition(".")[0] == "tensorprep"
    return not (is_ours or is_library_file(path)) if path else scope.get("__name__") == "__main__"


def _is_library_module(value: object) -> bool:
    if not isinstance(value, ModuleType):
        return False
    return is_library_file(vars(value).get("__file__") or "<frozen>")


def environment(words: list[str], *, with_credentials: bool = False) -> dict[str, str]:
    """Return the environment variables and the command line that the code's words may read.

    The words may name a variable whole, in pieces, as $NAME, or by a start such as APP_.
    """
    found = {}
    if _READS_VARIABLES.intersection(words):
        pieces = {piece for word in words for piece in _PLACEHOLDER.split(word)}
        pieces |= {name for word in words for name in re.findall(r"\$\{?(\w+)", word)}
        if "upper" in words:
            pieces |= {piece.upper() for piece in pieces}
        starts = tuple(word for word in words if word.endswith("_") and word.isupper())
        found = {
            n: ascii(v if with_credentials else without_credentials(v))
            for n, v in os.environ.items()
            if n.startswith(starts) or _is_spelled(n, pieces)
            if with_credentials or not holds_credential(n)
        }
    if _READS_ARGUMENTS.intersection(words):
        found["the command line"] = ascii(sys.argv[1:])
    return found


def service_addresses(packages: set[str]) -> dict[str, str]:
    """Return the variables, such as OPENAI_BASE_URL, that tell those packages where to call."""
    return {
        name: without_credentials(value)
        for name, value in os.environ.items()
        if _ADDRESS.search(name) and not packages.isdisjoint(name.lower().split("_"))
    }


def _is_spelled(name: str, pieces: set[str]) -> bool:
    """Whether a name consists of those pieces and digits. The shell's volatile `_` never counts."""
    ends = {0}
    for end in range(1, len(name) + 1):
        if any(name[start:end] in pieces or name[start:end].isdecimal() for start in ends):
            ends.add(end)
    return len(name) in ends and name != "_"
