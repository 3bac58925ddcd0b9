"""Hash the user's code with all that it reaches: helpers, modules and captured values.

It walks live objects, since those are what will run, whatever the files say by now.
"""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import torch
from torch import nn

from tensorprep.errors import Reject
from tensorprep.hiding import HIDDEN, Secret, fetched_in, is_secret_name, without_credentials
from tensorprep.storage.keys import digest
from tensorprep.tasks.code import roads, syntax
from tensorprep.tasks.code.clients import client_keys, client_settings
from tensorprep.tasks.code.decorator import ALLOWS_NAN, OPTIONS, UNCHECKED
from tensorprep.tasks.code.descriptions import docstring, schema_of
from tensorprep.tasks.code.roads import SURROUNDINGS, environment
from tensorprep.tasks.code.values import UnhashableError, leaf, parts
from tensorprep.tasks.core.runtime.imports import is_library_file
from tensorprep.tasks.core.user_code import Reach

_LOOKS_UP_BY_NAME = {"eval", "exec", "globals", "__import__"}
_FUNCTION_BOOKKEEPING = (
    "__signature__",
    "_torchdynamo",
    "get_compiler_config",
    "aot_compile",
    UNCHECKED,
    ALLOWS_NAN,
    OPTIONS,
)
_CLASS_BOOKKEEPING = ("__", "_abc_")
# Python itself opens the first kinds of file, and the second too unless one of these reads them.
_OPENED_BY_PYTHON = r"py|log|out|md|pth?|ckpt|pkl|pickle|joblib|np[yz]"
_TEXT_FILES = r"txt|[ct]sv|jsonl?|ya?ml|toml|xml"
_NATIVE_READERS = {"pyarrow", "polars", "duckdb", "tokenizers", "lxml", "cv2", "subprocess"}
_PROCESS_WIDE = re.compile(
    r"(?i)seed|rand|rng|^set_|^setattr$|chdir|putenv|thread|pool$|^(py)?pl(o)?t$|redirect_|^catch_"
    r"|^compile$|^train$"
    r"|write|save|dump$|^to_(csv|json|parquet|pickle)|^copy(file|2)$|^export$|subprocess|^system$"
)
_WRITING_MODE = re.compile(r"[wax][bt+]{0,2}|r[bt]?\+b?")
_UNCHANGING = (
    ModuleType, type, CodeType, FunctionType, BuiltinFunctionType, tuple, frozenset, bytes,
    PurePath, re.Pattern, torch.dtype,
)  # fmt: skip
_MOST_SETTINGS = 1000  # a larger collection is data
_FRAMEWORKS = {"tensorprep", "torch", "torchvision", "timm", "transformers", "numpy", "prefect"}
# Public names are hashed under the module that they were released in, wherever they are now.
_RELEASED_AS = {
    "tensorprep.flows.spec.pipeline": "tensorprep.flows.pipeline",
    "tensorprep.storage.tensor_files.saving": "tensorprep.storage.tensor_files",
}

Scope: TypeAlias = Mapping[str, Any]  # a module's globals


class Fingerprint:
    """A hash of some code, its arguments and all that they reach, and what was found on the way.

    The modules that `target` is defined in, `homes`, count only as far as they are reached. Its
    relative paths may start at any of `places`. If `lenient`, what cannot be hashed is known by its
    type alone. Code that `is_external` may send its docstrings to a service, so those count.
    `as_in_format_2`, keys and passwords count, and docstrings never do.
    """

    def __init__(
        self,
        target: object,
        arguments: dict[str, Any],
        homes: set[str],
        places: list[Path],
        *,
        lenient: bool,
        is_external: bool = False,
        as_in_format_2: bool = False,
    ) -> None:
        self._with_credentials, self._is_external = as_in_format_2, is_external
        self._own_class = target if isinstance(target, type) and not as_in_format_2 else None
        self._documented: list[Any] = []  # the user's functions and classes
        self.networks: list[nn.Module] = []  # all that were met on the way
        self.codes: list[CodeType] = []  # of the user's functions, and of those inside them
        self.secrets: set[str] = set()  # the texts that it holds under a secret's name
        self.outdated: set[str] = set()  # files that were edited after they were imported
        self._homes, self._lenient = homes, lenient
        self._done: dict[int, tuple[object, str]] = {}  # keeps each object, and so its id
        self._open: dict[int, int] = {}
        self._path: list[str] = []
        self._files: dict[str, str] = {}  # of the other modules that were reached, by name
        self._modules: dict[str, ModuleType] = {}  # those that code holds as objects
        self._words: set[str] = set()  # names and texts, any of which may select an attribute
        self._mentions: set[str] = set()  # the words that are in no vocabulary
        self._spoken: set[str] = set()  # the words that stand in code, and not in its values
        self._names: set[str] = set()  # those of them that are no texts
        self._libraries: list[object] = []  # libraries' modules and classes that the code reaches
        self._classes: list[type] = []  # the user's classes that were met
        self.origins: dict[str, Reach] = {}  # of each file or cell with the user's code
        self._not_found: set[str] = set()  # packages that functions import
        try:
            hashed = [
                self._hash([target, self._variables(dict(sorted(arguments.items())))]),
                self._attributes(),
                self._texts(),
                environment(self.hints(), with_credentials=as_in_format_2),
                *([] if as_in_format_2 else self._read_by_others(target)),
            ]
            off_path = roads.modules_off_the_path(self._not_found, self._words, places)
            self.digest = digest(hashed + off_path)
        except RecursionError:
            raise UnhashableError("it reaches values that are nested too deeply") from None

    def _read_by_others(self, target: Any) -> list[Any]:
        """Return the names, docstrings and addresses that count only where something reads them."""
        found: list[Any] = []
        if self._own_class and self._names & {"__name__", "__qualname__"}:
            found.append(self._own_class.__name__)
        owners = self._documented
        if self._names & {"__doc__", "getdoc"}:
            owners = [*owners, *filter(None, map(inspect.getmodule, owners))]
        elif self._is_external:  # those of the step itself and of its methods are for people
            own = f"{getattr(target, '__qualname__', '')}."
            owners = [each for each in owners if not f"{each.__qualname__}.".startswith(own)]
        else:
            return found
        found += sorted(filter(None, map(docstring, owners)))
        return [*found, roads.service_addresses(self._packages())] if self._is_external else found

    def _variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        return {name: self._variable(value, name) for name, value in variables.items()}

    def _variable(self, value: Any, name: str | None, *, is_entry: bool = False) -> Any:
        """Return a named value as it is hashed, with a placeholder for each credential."""
        is_secret = is_secret_name(name)
        if is_secret and type(value) in (list, tuple) and {*map(type, value)} <= {str, Secret}:
            return type(value)(self._variable(item, name, is_entry=is_entry) for item in value)
        if not isinstance(value, str):
            return value
        self.secrets.update([value] * (is_secret and value != HIDDEN), fetched_in(value))
        if self._with_credentials:
            return value
        return without_credentials(value, name, is_entry=is_entry)

    def _defaults(self, function: FunctionType) -> list[Any]:
        code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
        if defaults and len(defaults) <= code.co_argcount:
            names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            defaults = tuple(map(self._variable, defaults, names))
        return [defaults, keywords and self._variables(keywords)]

    def _hash(self, value: Any, name: str | None = None) -> Any:
        if isinstance(value, str):
            value = self._variable(value, name, is_entry=True)
        if isinstance(value, str | PurePath):
            self._note_words(str(value) if isinstance(value, PurePath) else value)
        if value is None or type(value) in (bool, str):
            return value
        if type(value) in (int, float):
            return [value.hex() if isinstance(value, float) else hex(value)]
        if id(value) in self._open:
            return ["cycle", len(self._open) - self._open[id(value)]]
        if id(value) not in self._done:
            self._open[id(value)] = len(self._open)
            self._path += [name] if name else []
            self._done[id(value)] = value, digest(self._describe_or_excuse(value))
            del self._open[id(value)], self._path[len(self._path) - bool(name) :]
        return ["hash", self._done[id(value)][1]]

    def _describe_or_excuse(self, value: Any) -> Any:
        mentions = self._mentions
        if self._is_vocabulary(value):  # it may have "environ" and "glob", yet it reads nothing
            self._mentions = set()
        try:
            return self._describe(value)
        except UnhashableError as error:
            if self._lenient:
                return ["unhashable", type(value).__qualname__]
            error.path = error.path or list(self._path)
            raise
        finally:
            self._mentions = mentions

    def _is_vocabulary(self, value: Any) -> bool:
        if isinstance(value, dict | list | tuple | set | frozenset):
            return len(value) > _MOST_SETTINGS
        return "Tokenizer" in type(value).__name__ and not self._is_users(_scope_of(type(value)))

    def _describe(self, value: Any) -> Any:
        if (plain := leaf(value)) is not None:
            return plain
        if type(value) in (list, tuple):
            return [type(value).__name__, [self._hash(item) for item in value]]
        if isinstance(value, set | frozenset):
            # A set's order varies, and the way into a cycle decides the digests within it.
            self._hash(sorted({type(item) for item in value}, key=lambda kind: kind.__qualname__))
            return ["set", sorted(digest(self._hash(item)) for item in value)]
        if type(value) is dict:
            named = ((k, v, k if isinstance(k, str) else None) for k, v in value.items())
            return ["dict", [[self._hash(k), self._hash(v, name)] for k, v, name in named]]
        if isinstance(value, CodeType):
            return ["code", self._hash(syntax.bytecode(value))]
        if isinstance(value, ModuleType):
            self._note_module(value)
            return ["module", value.__name__]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return ["method", self._hash(value.__func__), self._hash(value.__self__)]
        if isinstance(value, type):
            return self._class(value)
        if value is os.environ:
            self._note_code_words("environ")
            return ["environment"]
        if isinstance(value, nn.Module):
            if "_orig_mod" in value._modules:  # torch.compile
                return self._hash(value._orig_mod)
            self.networks.append(value)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        is_users = self._is_users(_scope_of(type(value)))
        if not (is_users or self._with_credentials) and (to := client_settings(value)) is not None:
            self.secrets |= client_keys(value)
            return ["client", self._hash(type(value)), self._hash(to)]
        state = parts(value, is_users=is_users)
        return ["object", self._hash(type(value)), self._hash(state)]

    def _function(self, function: FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        held = [*self._defaults(function), self._variables(_closure(function))]
        if not self._is_users(scope):
            if original := getattr(function, "_torchdynamo_orig_callable", None):  # torch.compile
                return self._hash(original)
            if code.co_qualname.startswith("singledispatch."):
                return self._hash(dict(vars(function)["registry"]))
            # A library's wrapper, such as torch.no_grad(), may hold a function of the user's.
            self._note_code_words(function.__name__)  # it may be getenv under another name
            module = _RELEASED_AS.get(scope["__name__"], scope["__name__"])
            names = [module, code.co_qualname, function.__qualname__]
            return ["library", names, self._hash(held) if self._is_made(function) else None]
        self._note_file(scope)
        self._documented.append(function)
        origin = Reach(scope.get("__name__", ""))
        self.origins.setdefault(code.co_filename, origin).lines.add(code.co_firstlineno)
        for part in syntax.nested(code):
            self.codes.append(part)
            self._names.update(part.co_names)
            self._note_code_words(*part.co_names, *(c for c in part.co_consts if type(c) is str))
            self._hash([c for c in part.co_consts if isinstance(c, str | tuple | frozenset)])
        for name, level, wanted in syntax.imports(code):
            self._note_import(name, level, wanted, scope.get("__package__"))
        # Nobody can add a version to an installed package's code, so it is never refused.
        lenient = self._lenient or is_library_file(scope.get("__file__") or "")
        if not lenient:
            _refuse_lookups_by_name(code, scope)
        names = [name for name in syntax.global_names(code) if not name.endswith("__")]
        reached = self._variables({name: scope[name] for name in names if name in scope})
        text = syntax.function_text(code, with_credentials=self._with_credentials)
        if not text and syntax.is_outdated(code):
            self.outdated.add(code.co_filename)
        text = text or self._hash(code)
        attributes = {
            k: v for k, v in vars(function).items() if not k.startswith(_FUNCTION_BOOKKEEPING)
        }
        lenient, self._lenient = self._lenient, lenient
        try:
            return ["function", text, self._hash([held, reached, attributes])]
        finally:
            self._lenient = lenient

    def _class(self, kind: type) -> Any:
        if not self._is_users(scope := _scope_of(kind)):
            self._libraries.append(kind)
            module = _module_of(kind)
            return ["library", _RELEASED_AS.get(module, module), kind.__qualname__]
        self._note_file(scope, kind.__qualname__)
        self._classes.append(kind)
        self._documented.append(kind)
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if not name.startswith(_CLASS_BOOKKEEPING)
            or isinstance(member, FunctionType | staticmethod | classmethod | property)
        }
        for name, field in vars(kind).get("__pydantic_fields__", {}).items():
            members[name] = [field.default, field.default_factory, field.annotation, field.metadata]
        held = [type(kind), kind.__bases__, self._variables(members)]
        if kind is self._own_class:  # like a function, it may be renamed
            return ["class", self._hash(held)]
        return [
            "class",
            kind.__name__,
            self._hash(held + schema_of(kind) if self._is_external else held),
        ]

    def _attributes(self) -> Any:
        """Hash what the code may look up by name: module attributes, patches and subclasses."""
        found: dict[str, Any] = {}
        while True:
            is_any = bool(self._words & {"getattr", "vars", "__dict__"})
            new = {
                f"{name}.{word}": value
                for name, module in self._modules.items()
                for word, value in vars(module).items()
                if (is_any or word in self._words) and not word.endswith("__")
            }
            new |= roads.patches(self._libraries, self._words)
            for kind in self._classes if "__subclasses__" in self._words else ():
                new[f"subclasses of {kind.__qualname__}"] = type.__subclasses__(kind)
            if not (new := {path: value for path, value in new.items() if path not in found}):
                return found
            new = self._variables(new)
            found |= {path: self._hash(new[path], path) for path in sorted(new)}
            for name, _, word in (path.rpartition(".") for path in new):
                if name in self._modules:
                    self._note_file(vars(self._modules[name]), word)

    def _texts(self) -> Any:
        digest_of = partial(syntax.module_digest, with_credentials=self._with_credentials)
        return {name: digest_of(path) for name, path in self._files.items()}

    def hints(self) -> list[str]:
        """Return the words that may name environment variables or arguments that the code reads."""
        if not self._spoken & SURROUNDINGS:
            return []
        return sorted(self._mentions - (SURROUNDINGS - self._spoken))

    @property
    def rejects(self) -> bool:
        """Whether the code names `tp.Reject`."""
        return Reject.__name__ in self._words or any(held is Reject for held in self._libraries)

    @property
    def is_self_contained(self) -> bool:
        """Whether the code leaves alone what all threads share, such as generators and files."""
        is_global = any(map(syntax.assigns_globals, self.codes))
        writes = "open" in self._names and any(map(_WRITING_MODE.fullmatch, self._spoken))
        return not (is_global or writes or any(map(_PROCESS_WIDE.search, self._names)))

    def mutable_ids(self) -> set[int]:
        """Return the ids of the objects and the user's functions that another step may also use."""
        others = (v for v, _ in self._done.values() if not isinstance(v, _UNCHANGING))
        return {
            *map(id, self.codes),
            *map(id, others),
        }  # closures of one code share its traced files

    @property
    def looks_beside_itself(self) -> bool:
        """Whether the code finds files through `__file__`."""
        return "__file__" in self._spoken

    def file_names(self) -> list[str]:
        """Return the words that look like the name of a file that a library may open by itself."""
        is_native = self._packages() & _NATIVE_READERS or self._spoken & {
            "read_csv",
            "from_file",
            "system",
        }
        others = _OPENED_BY_PYTHON + f"|{_TEXT_FILES}" * (not is_native)
        return sorted(
            filter(
                re.compile(rf"[^\n\0]{{1,400}}\.(?!({others})$)\w{{1,12}}").fullmatch,
                self._mentions,
            )
        )

    def _packages(self) -> set[str]:
        """Return the libraries that the code holds, and all words that may name others."""
        held = (
            getattr(o, "__name__" if isinstance(o, ModuleType) else "__module__", "")
            for o in self._libraries
        )
        return {str(name).partition(".")[0] for name in (*held, *self._spoken)}

    def own_modules(self) -> tuple[list[str], dict[str, ModuleType]]:
        """Return the names of the user's modules that were met, and the ones held as objects."""
        homes = [
            n for n in self._homes & sys.modules.keys() if self._is_users(vars(sys.modules[n]))
        ]
        return [*homes, *self._files, *self._modules], self._modules

    def _note_words(self, *words: str) -> None:
        self._words.update(words)
        self._mentions.update(words)

    def _note_code_words(self, *words: str) -> None:
        self._note_words(*words)
        self._spoken.update(words)

    def _note_file(self, scope: Scope, *used: str) -> None:
        name, path = scope.get("__name__", ""), scope.get("__file__")
        if path and os.path.isfile(path):
            self.origins.setdefault(path, Reach(name)).names.update(used)
            if name not in (*self._homes, "__main__"):
                self._files[name] = path

    def _note_module(self, module: ModuleType) -> None:
        if self._is_users(vars(module)):
            self._modules[module.__name__] = module
            self._note_file(vars(module))
        else:
            self._libraries.append(module)

    def _note_import(self, name: str, level: int, wanted: Sequence[str], package: Any) -> None:
        """Carry out an import that stands inside a function, if it is of the user's code."""
        with suppress(ImportError, ValueError):  # then the step fails, or has a way around it
            name = importlib.util.resolve_name("." * level + name, package)
            top = name.partition(".")[0]
            if top not in sys.modules:
                if not (spec := importlib.util.find_spec(top)):
                    self._not_found.add(top)
                origin = getattr(spec, "origin", None)
                if origin and not self._is_users({"__name__": top, "__file__": origin}):
                    return
            elif not self._is_users(vars(sys.modules[top])):
                self._libraries += [sys.modules[top], sys.modules.get(name)]
                return
            self._note_module(__import__(name, fromlist=wanted or ["__name__"]))
            self._note_module(sys.modules[top])

    def _is_users(self, scope: Scope) -> bool:
        top, path = scope.get("__name__", "").partition(".")[0], scope.get("__file__")
        if top in _FRAMEWORKS or (top in sys.stdlib_module_names and not path):
            return False
        is_home = any(top == home.partition(".")[0] for home in self._homes)
        is_home = is_home and top not in sys.stdlib_module_names
        places = [path] if path else list(scope.get("__path__", ()))
        return is_home or not any(map(is_library_file, places))

    def _is_made(self, function: FunctionType) -> bool:
        """Whether a library made the function at run time, so its name does not say all."""
        owner = sys.modules.get(function.__module__)
        is_named = getattr(owner, function.__qualname__, None) is function
        is_plain = is_named and owner is not None and not self._is_users(vars(owner))
        return "<" in function.__code__.co_qualname and not is_plain


def _scope_of(kind: type) -> Scope:
    module = sys.modules.get(_module_of(kind))
    return vars(module) if module else {"__name__": _module_of(kind)}


def _module_of(kind: type) -> str:
    """Return the name of a class's module. Cython's types have a descriptor in that place."""
    name: object = kind.__module__
    return name if isinstance(name, str) else "builtins"


def _closure(function: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            cells[name] = cell.cell_contents
    return cells


def _refuse_lookups_by_name(code: CodeType, scope: Scope) -> None:
    used = {name for part in syntax.nested(code) for name in part.co_names}
    found = _LOOKS_UP_BY_NAME.intersection(syntax.global_names(code)) - scope.keys()
    found |= used & {"import_module", "run_path", "run_module", "exec_module"}
    found |= {"sys.modules"} if syntax.reads_attribute(code, "sys", "modules") else set()
    if found:
        raise UnhashableError(f"{code.co_name} finds code while it runs, with {min(found)}")
