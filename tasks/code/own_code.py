"""Hold the user's code for a step: key it, call it as it was keyed, and send it to workers."""

import functools
import inspect
import io
import marshal
import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

import cloudpickle
import torch

from tensorprep.errors import SourceChangedError, UsageError, some
from tensorprep.hiding import remember_secrets
from tensorprep.storage.backend.files import Stamp, stamp
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import file_digest
from tensorprep.storage.keys import digest
from tensorprep.tasks.code.decorator import UNCHECKED, marks_of
from tensorprep.tasks.code.fingerprint import Fingerprint
from tensorprep.tasks.code.roads import environment
from tensorprep.tasks.code.texts import snapshot_of
from tensorprep.tasks.code.traces import Surroundings
from tensorprep.tasks.code.values import UnhashableError
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.walk import walk
from tensorprep.tasks.core.runtime.imports import is_library_file, modules_in, watch
from tensorprep.tasks.core.runtime.numerics import own_turn
from tensorprep.tasks.core.user_code import UserCode

# A step may fill a cache, or load its model on first use. That makes it no other step.
_before_running: dict[tuple[object, ...], str] = {}
_with_empty_caches: set[str] = set()  # the digests that such steps had before they ran
_MOST_NAMED = 16  # more are a list from which each row takes its own
_SHIPPED = (
    "_packed",
    "_hashes",
    "_step",
    "_paths",
    "_secrets",
    "is_spot_checked",
    "rejects",
    "is_class",
    "is_self_contained",
    "digest",
)
# What Git, editors and systems leave in a folder. Other hidden files may well be read.
_CLUTTER = re.compile(
    r"\.(git\w*|hg|svn|idea|vscode|venv|\w*cache|ipynb_checkpoints|DS_Store|Trash.*|nfs\w+|[_#~].*)"
    r"|\..*\.sw\w|__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information|lost\+found"
)


class OwnCode:
    """The user's function, network or transforms. It implements `core.user_code.UserCode`."""

    _packed: bytes | None
    _networks: list[torch.nn.Module]
    surroundings: Surroundings

    def __init__(
        self,
        step: str,
        target: Any,
        arguments: dict[str, Any],
        folder: Path,
        version: str | None = None,
        files: Sequence[str | Path] = (),
        source: Path | None = None,
        *,
        is_external: bool = False,
    ) -> None:
        """Hash the code. `source` is the dataset's file, which the code may name but not read."""
        self._source, self._is_external = source, is_external
        self.target, self.arguments, self._step, self._folder = target, arguments, step, folder
        function = _innermost(target)
        marked = marks_of(target)
        self._version = marked.get("version") if version is None else version
        self._homes = {getattr(_innermost(f), "__module__", None) or "" for f in _each(target)}
        self._homes.discard("")
        self.is_spot_checked = self._version is None and not any(map(_is_exempt, _each(target)))
        self.is_unchecked = any(hasattr(getattr(f, "func", f), UNCHECKED) for f in _each(target))
        self.is_class = isinstance(function, type)
        home = sys.modules.get(function.__module__) if self.is_class else None
        scope = vars(home) if home else getattr(function, "__globals__", {})
        beside = Path(scope.get("__file__") or folder / "_").parent
        self._beside = beside
        self._paths = [folder / Path(path).expanduser() for path in files]
        self._paths += [beside / Path(path).expanduser() for path in marked.get("files", ())]
        self._look()

    def __getstate__(self) -> dict[str, Any]:
        """Pack the code by value for a worker, with the hashes of its files and variables."""
        if self._packed is None:
            found = self._found
            live = self.target, self.arguments, self._networks, self.surroundings
            try:
                self._packed = pack(live, *found.own_modules())
            except Exception as error:  # each class refuses in its own way
                raise UsageError(
                    f"The step '{self._step}' cannot be sent to a worker: {error}. Open or build "
                    "that inside the function."
                ) from error
            hints, files = found.hints(), self._files_digest(Index(None))
            self._hashes = digest(environment(hints)), hints, files
        self._require_unchanged_files()  # or a worker would match a hash that is not the key's
        return {name: vars(self)[name] for name in _SHIPPED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stamps=None)
        remember_secrets(state["_secrets"])
        self._unpack()
        if any(map(self.surroundings.outdated, self.surroundings.sites())):
            unpack.cache_clear()  # a worker outlives a run, and so would the code's caches
            self._unpack()

    def _unpack(self) -> None:
        live, self._imported = unpack(self._packed, self._hashes[2])
        self.target, self.arguments, self._networks, self.surroundings = live

    def as_it_is_now(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._look()
        return other

    def settings(self, index: Index, *, as_in_format_2: bool = False) -> dict[str, Any]:
        """Return the code's part of the step's key."""
        code = self._fingerprint(as_in_format_2=True).digest if as_in_format_2 else self.digest
        settings: dict[str, Any] = {"code": code}
        if self._version is not None:
            settings["version"] = str(self._version)
        if self._paths:
            settings["files"] = self._files_digest(index)
        return settings

    def shares_objects_with(self, other: "UserCode") -> bool:
        assert isinstance(other, OwnCode)
        return other is self or not self._mutable_ids.isdisjoint(other._mutable_ids)

    @contextmanager
    def running(self, default_dtype: str | None) -> Iterator[None]:
        """Put each network in eval mode for the block, then check that no declared file changed."""
        if self._stamps is None:
            self._settle_in()
        # One task at a time: the modes are shared, as is the generator that a step may seed.
        with own_turn():
            modes = [(network, network.training) for network in self._networks]
            usual_dtype = torch.get_default_dtype()
            try:
                torch.set_default_dtype(getattr(torch, default_dtype or "float32"))
                for network in self._networks:
                    if network.training:
                        network.eval()
                yield
            finally:
                torch.set_default_dtype(usual_dtype)
                for network, was_training in modes:
                    network.training = was_training
        self._require_unchanged_files()

    def _require_unchanged_files(self) -> None:
        if self._stamps is not None and self._file_stamps() != self._stamps:
            raise SourceChangedError(f"A file of the step '{self._step}' changed during the run.")

    def note_own_changes(self) -> None:
        """Remember what running did to the code's state, so that its key stays the same."""
        with suppress(UsageError):
            after = self._fingerprint().digest
            _before_running[after, *(self._stamps or ())] = self.digest
            if after != self.digest:
                _with_empty_caches.add(self.digest)

    def _look(self) -> None:
        self._stamps: list[Stamp] | None = self._file_stamps()
        self._found = found = self._fingerprint()
        self._networks, self.rejects = found.networks, found.rejects
        self.is_self_contained, self._mutable_ids = found.is_self_contained, found.mutable_ids()
        self.outdated = sorted(filterfalse(is_library_file, found.outdated))
        self._packed, self.snapshot = None, snapshot_of(found.origins)
        self.digest = _before_running.get((found.digest, *self._stamps), found.digest)
        owners, places = [self.target, *found.codes], (self._paths, self._named_files())
        traits = found.looks_beside_itself, self.digest in _with_empty_caches
        self.surroundings = Surroundings(self._step, owners, *places, self._beside, *traits)
        for site in self.surroundings.sites() if found.digest in _with_empty_caches else ():
            site.held.clear()
        self._secrets = found.secrets
        remember_secrets(found.secrets)
        watch(Path(file.path) for path in self._paths for file in _files_in(path))

    @property
    def identity(self) -> str:
        """A hash that changes with anything from which a class's object is made, keys included."""
        return digest([self.digest, self._file_stamps(), sorted(self._secrets)])

    def _settle_in(self) -> None:
        """Check that this worker has the files and the environment that the key stands for."""
        self._stamps = self._file_stamps()
        variables, hints, files = self._hashes
        here = environment(hints)
        if (digest(here), self._files_digest(Index(None))) != (variables, files):
            raise UsageError(
                f"A worker has other files or environment variables than those that the step "
                f"'{self._step}' reads here ({some(map(str, [*self._paths, *here]))}). Match them."
            )
        sys.modules.update(self._imported)  # for imports inside functions

    def _files_digest(self, index: Index) -> str:
        listings = map(_files_in, self._paths)
        return digest(
            [[[f.id, file_digest(index, Path(f.path))] for f in files] for files in listings]
        )

    def _fingerprint(self, *, as_in_format_2: bool = False) -> Fingerprint:
        how = {"lenient": self._version is not None, "as_in_format_2": as_in_format_2}
        how["is_external"] = self._is_external
        try:
            with modules_in(self._folder):
                return Fingerprint(self.target, self.arguments, self._homes, self._places(), **how)
        except UnhashableError as error:
            where = f" (through {', then '.join(error.path)})" if error.path else ""
            raise UsageError(
                f"The code of the step '{self._step}' cannot be hashed{where}: {error}. Or give "
                'it a version, as @tp.step(version="1") or `version: 1`, and raise that whenever '
                "this part changes."
            ) from None

    def _named_files(self) -> list[str]:
        """Return the files that the code names but does not declare. A version stands for those."""
        names = self._found.file_names() if self._version is None else []
        places = ([home / os.path.expanduser(name) for home in self._places()] for name in names)
        files = [
            file for candidates in places for file in islice(filter(os.path.isfile, candidates), 1)
        ]
        declared = [path.resolve() for path in (*self._paths, self._source) if path]
        files = [file for file in files if not any(map(file.resolve().is_relative_to, declared))]
        return [*map(str, files)] if len(files) <= _MOST_NAMED else []

    def _places(self) -> list[Path]:
        """Return the folders that a relative path in the code may start from."""
        return [Path(), self._folder, self._beside]

    def _file_stamps(self) -> list[Stamp]:
        for path in self._paths:
            if not os.path.exists(path):
                raise UsageError(f"The step '{self._step}' names the file {path}. Check that path.")
        return [stamp(file.status) for path in self._paths for file in _files_in(path)]


def _innermost(target: Any) -> Any:
    while isinstance(target, partial):
        target = target.func
    return inspect.unwrap(target) if inspect.isroutine(target) else target


def _each(target: Any) -> list[Any]:
    """Return a list of the one function, or of all transforms in some nested lists."""
    if isinstance(target, dict | list):
        items = target.values() if isinstance(target, dict) else target
        return [function for item in items for function in _each(item)]
    return [target]


def _is_exempt(function: Any) -> bool:
    function = getattr(function, "func", function)
    return hasattr(function, UNCHECKED) or marks_of(function).get("version") is not None


def _files_in(path: Path) -> list[File]:
    return list(walk(path, skips=lambda name: bool(_CLUTTER.fullmatch(name))).files)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # The wrapper of lru_cache would go by its name.
        if isinstance(value, functools._lru_cache_wrapper):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which errors need
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(content: object, by_value: Iterable[str], imported: dict[str, ModuleType]) -> bytes:
    """Pickle code with the user's modules by value, since a worker need not have their files."""
    with ExitStack() as stack:
        for name in (
            set(by_value) & sys.modules.keys() - cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module := sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(file := io.BytesIO()).dump((content, imported))
    return file.getvalue()


@functools.lru_cache(4)  # so that a model stays loaded from one task to the next
def unpack(packed: bytes, _files_digest: str) -> tuple[Any, dict[str, ModuleType]]:
    content, imported = pickle.loads(packed)
    return content, imported


def _cached(function: Any, settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)
