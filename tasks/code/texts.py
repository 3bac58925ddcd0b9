"""The text of the user's code, to be kept with a version. Nothing ever runs it from there."""

import ast
import linecache
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from pathlib import Path

from tensorprep.tasks.imports import is_library_file

NOTEBOOK = "notebook.py"


def texts_of(origins: Mapping[str, str]) -> dict[str, str]:
    """By the path at which each would be imported again. A notebook's cells make one file."""
    texts, cells = dict[str, str](), []
    for file, module in origins.items():
        is_in_notebook = module == "__main__" and not hasattr(sys.modules[module], "__file__")
        if is_in_notebook or not os.path.isfile(file):
            cells.append("".join(linecache.getlines(file)))
        elif not is_library_file(file):
            depth = module.count(".") + (Path(file).name == "__init__.py")
            _add(texts, Path(os.path.abspath(file)), depth, follow=module != "__main__")
    return texts | ({NOTEBOOK: "\n\n".join(filter(None, cells))} if any(cells) else {})


def _add(texts: dict[str, str], first: Path, depth: int, *, follow: bool) -> None:
    """With its packages, and the modules beside it that it needs in order to be imported."""
    top, waiting = first.parents[min(depth, len(first.parents) - 1)], [first]
    for file in waiting:
        if (path := file.relative_to(top)).as_posix() in texts or not _is_readable(file):
            continue
        texts[path.as_posix()] = (content := file.read_bytes()).decode(errors="surrogateescape")
        waiting += [top / package / "__init__.py" for package in path.parents[:-1]]
        for name in _imported(content, ".".join(path.parent.parts)) if follow else ():
            own = top.joinpath(*name.split("."))
            waiting += [own.with_suffix(".py"), own / "__init__.py"]


def _is_readable(file: Path) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK)


@lru_cache(maxsize=64)
def _imported(content: bytes, package: str) -> list[str]:
    """What may be modules."""
    names = []
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(content)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names
