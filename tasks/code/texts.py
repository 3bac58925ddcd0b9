"""Collect the text of the user's code, of which a version keeps excerpts that are never run."""

import ast
import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source, resolve_name
from pathlib import Path
from typing import Any, Self

from tensorprep.tasks.core.runtime.imports import is_library_file
from tensorprep.tasks.core.user_code import Reach, Snapshot

NOTEBOOK = "notebook.py"
_REFERENCE = re.compile(r"([\w.]+):(\w+)[\w.]*")


@dataclass
class Sources:
    """The texts of some modules, by their import paths, and the names and lines used in each."""

    texts: dict[str, str] = field(default_factory=dict)
    names: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    lines: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # of functions
    scripts: set[str] = field(default_factory=lambda: {NOTEBOOK})

    def reaching(self, settings: Any) -> Self:
        """Also mark as used whatever a JSON value names as `module:name`."""
        if isinstance(settings, dict | list):
            for item in [*settings, *settings.values()] if isinstance(settings, dict) else settings:
                self.reaching(item)
        elif isinstance(settings, str) and (match := _REFERENCE.fullmatch(settings)):
            stem = match[1].replace(".", "/")
            for path in self.texts.keys() & {f"{stem}.py", f"{stem}/__init__.py"}:
                self.names[path].add(match[2])
        return self


def snapshot_of(origins: Mapping[str, Reach]) -> Snapshot:
    snapshot = Snapshot()
    for file, origin in origins.items():
        module = origin.module
        is_in_notebook = module == "__main__" and not hasattr(sys.modules[module], "__file__")
        if is_in_notebook or not os.path.isfile(file):
            snapshot.cells[file] = "".join(linecache.getlines(file)), origin
        elif not is_library_file(file):
            depth = module.count(".") + (Path(file).name == "__init__.py")
            path = _add(
                snapshot.texts, Path(os.path.abspath(file)), depth, follow=module != "__main__"
            )
            snapshot.reached[path] = origin
    return snapshot


def joined(snapshots: Iterable[Snapshot]) -> Sources:
    """Merge the code of several steps. A notebook's cells become one file."""
    whole, starts = Sources(), dict[str, int]()
    for snapshot in snapshots:
        whole.texts |= snapshot.texts
        for path, origin in snapshot.reached.items():
            whole.names[path] |= origin.names
            whole.lines[path] |= origin.lines
            whole.scripts.update([path] * (origin.module == "__main__"))
        for cell, (text, origin) in snapshot.cells.items():
            if text and cell not in starts:
                starts[cell] = (before := whole.texts.get(NOTEBOOK, "")).count("\n")
                whole.texts[NOTEBOOK] = f"{before}{text}\n"
            if text:
                whole.names[NOTEBOOK] |= origin.names
                whole.lines[NOTEBOOK] |= {starts[cell] + line for line in origin.lines}
    return whole


def _add(texts: dict[str, str], first: Path, depth: int, *, follow: bool) -> str:
    """Add a file, its packages and the modules beside it that it imports. Return its path."""
    top, waiting = first.parents[min(depth, len(first.parents) - 1)], [first]
    for file in waiting:
        if (path := file.relative_to(top)).as_posix() in texts or not _is_readable(file):
            continue
        with suppress(SyntaxError, ValueError):  # a compiled module has no text
            texts[path.as_posix()] = decode_source(content := file.read_bytes())
            waiting += [top / package / "__init__.py" for package in path.parents[:-1]]
            for name in _imported(content, ".".join(path.parent.parts)) if follow else ():
                module = top.joinpath(*name.split("."))
                waiting += [module.with_suffix(".py"), module / "__init__.py"]
    return first.relative_to(top).as_posix()


def _is_readable(file: Path) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK)


@lru_cache(maxsize=64)
def _imported(content: bytes, package: str) -> list[str]:
    """Return the dotted names in a file's imports, each of which may be a module."""
    names = []
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(content)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names
