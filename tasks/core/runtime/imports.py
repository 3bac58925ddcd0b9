"""Import the user's own code by `module:name`, as it is on disk now."""

import importlib
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.backend.files import Stamp, stamp_of

_sources: dict[str, tuple[Path, bytes]] = {}  # of the modules imported here, by name
_watched: dict[Path, Stamp | None] = {}
_folder: Path | None = None
_lock = threading.RLock()


def import_reference(reference: str, folder: Path) -> Any:
    """Import the object named `module:name`. A module in `folder` comes before an installed one."""
    module_name, _, attribute = reference.partition(":")
    with modules_in(folder):
        try:
            module = importlib.import_module(module_name)
        except Exception as error:
            if f"{module_name}.".startswith(f"{getattr(error, 'name', None)}."):
                raise UsageError(
                    f"There is no module '{module_name}' for '{reference}'. "
                    f"Put {module_name}.py in {folder}, or install it."
                ) from None
            raise UsageError(f"Importing '{module_name}' failed: {error!r}. Repair it.") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        known = [name for name in vars(module) if not name.startswith("_")]
        raise UsageError(
            f"'{module_name}' has no '{attribute}'. {suggest(attribute, known)}"
        ) from None


@contextmanager
def modules_in(folder: Path) -> Iterator[None]:
    """Let the block import from `folder`. Modules that have changed on disk are imported anew."""
    global _folder
    finder = _Finder(folder)
    with _lock:
        is_stale = any(_has_changed(*source) for source in _sources.values())
        if is_stale or folder != _folder or any(stamp_of(p) != was for p, was in _watched.items()):
            _watched.clear()
            for name in _sources:  # all of them, since each holds on to what it imported
                sys.modules.pop(name, None)
            _sources.clear()
            _folder = folder
        importlib.invalidate_caches()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)


def prefer(folder: Path) -> None:
    """Forget modules from elsewhere that the folder has too, so that its own are imported."""
    names = {path.name.removesuffix(".py") for path in folder.iterdir()} - {
        "__main__",
        "tensorprep",
    }
    with _lock:
        for name in [name for name in sys.modules if name.partition(".")[0] in names]:
            file = getattr(sys.modules[name], "__file__", None)
            if file and not (is_library_file(file) or Path(file).is_relative_to(folder)):
                del sys.modules[name]


def watch(paths: Iterable[Path]) -> None:
    """Have the user's modules imported anew once one of these files changes.

    A module may hold what it has read from them.
    """
    _watched.update({path: stamp_of(path) for path in paths if path not in _watched})


@cache
def is_library_file(path: str) -> bool:
    roots = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    parts = Path(path).parts
    is_installed = "site-packages" in parts or "dist-packages" in parts
    return (
        is_installed
        or path.startswith("<frozen")
        or any(Path(path).is_relative_to(r) for r in roots)
    )


def _has_changed(path: Path, source: bytes) -> bool:
    return not path.is_file() or path.read_bytes() != source


class _Finder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path or [str(self._folder)])
        if spec and spec.origin is None and path is None:  # a mere folder hides no library
            return None if PathFinder.find_spec(name) else self._noted(spec)
        if (
            spec is None
            or not str(spec.origin).endswith(".py")
            or is_library_file(str(spec.origin))
        ):
            return None
        if name.partition(".")[0] in (*sys.stdlib_module_names, "tensorprep"):
            return None
        spec.loader = _SourceLoader(name, str(spec.origin))
        return spec

    def _noted(self, spec: ModuleSpec) -> ModuleSpec:
        # A namespace package looks its folders up in sys.path again, and ours is not there.
        spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        return spec


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compile the source itself. A .pyc misses an edit within a second that keeps the size."""
        source = self.get_data(self.path)
        _sources[fullname] = Path(self.path), source
        return self.source_to_code(source, self.path)
