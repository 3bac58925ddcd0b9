"""Cut the user's modules down to the statements that some steps reach."""

import ast
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sized
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import PurePosixPath

from tensorprep.tasks.code import syntax
from tensorprep.tasks.code.hidden_text import without_secrets
from tensorprep.tasks.code.texts import Sources

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Import = ast.Import | ast.ImportFrom
# Calls on libraries that decide what later statements give.
_SETS_UP = re.compile(r"seed$|set_default_|^sys\.path\.|load_dotenv$")


def excerpts(sources: Sources) -> dict[str, str]:
    """Return the text of each reached module, without unused statements and without secrets."""
    modules = {
        path: _Module(path, text, path in sources.scripts) for path, text in sources.texts.items()
    }
    for path in sources.names.keys() | sources.lines.keys():
        if path in modules:
            modules[path].reach(sources.names[path], sources.lines[path])
    size = -1
    while size < (size := sum(module.size for module in modules.values())):
        reached = [module for module in modules.values() if module.is_reached]
        attributes = set[str]().union(*(module.attributes for module in reached))
        for module in reached:
            module.grow(modules, attributes)
    return {
        path: m.text() for path, m in modules.items() if m.is_reached and m.statements is not None
    }


class _Module:
    def __init__(self, path: str, text: str, is_script: bool) -> None:
        # What runs only in a script uses its variables; what runs on import may set them up.
        self._is_script, self._guarded = is_script, set[ast.stmt]()
        self._path, self._whole, self._text = PurePosixPath(path), text, text.removeprefix("\ufeff")
        self.statements: list[ast.stmt] | None = None  # None if it is no Python that we can read
        with suppress(SyntaxError, ValueError):
            self.statements = [*self._top_level(ast.parse(self._text))]
        self.is_reached = self.is_held = False  # code may take any attribute from a held one
        self.wanted: set[str] = set()
        self.attributes: set[str] = set()
        self._kept: set[ast.stmt] = set()
        self._aliases: set[ast.alias] = set()
        self._inner: dict[ast.stmt, set[ast.stmt | ast.expr]] = defaultdict(set)
        self._imports: list[tuple[_Import, ast.alias]] = []

    @property
    def size(self) -> int:
        """A count that grows whenever the search reaches more of this module."""
        parts: list[Sized] = [self.wanted, self._kept, self.attributes, self._imports]
        return self.is_reached + self.is_held + sum(map(len, parts))

    def reach(self, names: set[str], lines: set[int]) -> None:
        """Mark some names as used, and the functions that begin on some lines."""
        self.is_reached = True
        self.wanted.update(names)
        for statement in self.statements or ():
            found = [node for node in ast.walk(statement) if syntax.first_line(node) in lines]
            if statement in found or (found and isinstance(statement, ast.ClassDef)):
                self._keep(statement)
            # One inside a function or a table stands alone, unless that is reached by its name.
            inside = {part for node in found for part in ast.walk(node) if part is not node}
            for node in (n for n in found if n not in inside and statement not in self._kept):
                assert isinstance(node, ast.stmt | ast.expr)
                self._inner[statement].add(node)
                self._note_uses(node)

    def grow(self, modules: dict[str, "_Module"], attributes: set[str]) -> None:
        self.wanted |= attributes if self.is_held else set()
        for package in self._path.parents[:-1]:
            if init := modules.get(f"{package}/__init__.py"):
                init.is_reached = True
        statements = self.statements or []
        assigned = (name for statement in statements for name in _sets_globals(statement))
        variables = self.wanted.intersection(assigned) | self.wanted.intersection(
            name
            for s in statements
            if not isinstance(s, _Import | _Definition)
            for name in _bound(s)
        )
        for statement in statements:
            if isinstance(statement, _Import):
                self._keep_imports(statement, modules)
            elif statement not in self._kept and self._is_needed(statement, variables):
                self._keep(statement)
        for statement, alias in self._imports:
            for module, name in self._imported(statement, alias, modules):
                module.is_reached = True
                module.is_held |= name is None
                module.wanted.update(self.wanted if name == "*" else filter(None, [name]))

    def text(self) -> str:
        parts = []
        for statement in self.statements or ():
            if isinstance(statement, _Import):
                statement.names = [alias for alias in statement.names if alias in self._aliases]
                parts += [ast.unparse(statement) + "\n"] * bool(statement.names)
                continue
            inner = sorted(self._inner[statement], key=lambda node: (node.lineno, node.col_offset))
            for node in [statement] if statement in self._kept else inner:
                gap = "\n\n" * (isinstance(node, _Definition) or node is not statement)
                parts.append(f"{gap}{self._source(node)}\n{gap}")
        text = re.sub(r"\n{4,}(?=@|def |class |\Z)", "\n\n\n", "".join(parts)).strip("\n")
        return syntax.as_excerpt(without_secrets(text + "\n" * bool(text)), self._whole)

    def _top_level(self, tree: ast.Module) -> Iterator[ast.stmt]:
        for statement in tree.body:
            if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
                self._guarded.update(statement.body)
                yield from statement.body
            else:
                yield statement

    def _is_needed(self, statement: ast.stmt, variables: set[str]) -> bool:
        """Whether a statement gives a wanted name its value, or changes that value."""
        if not self.wanted.isdisjoint(_bound(statement)):
            return True
        is_set_up = not (self._is_script or statement in self._guarded)
        for node in _run_on_import(statement):
            if isinstance(node, ast.Attribute | ast.Subscript):
                if _is_assigned(node) and _root(node) in self.wanted:
                    return True
            elif isinstance(call := getattr(node, "value", None), ast.Call):
                name, is_bare = ast.unparse(call.func), isinstance(node, ast.Expr)
                is_in_place = name.endswith(("_", "shuffle", "load_state_dict"))
                touched = {_root(call), *map(_root, call.args * (is_set_up or is_in_place))}
                touched |= self._touched_by(name, only_globals=not is_set_up)
                if _SETS_UP.search(name) or ((is_bare or is_in_place) and touched & variables):
                    return True
        return False

    def _touched_by(self, function: str, *, only_globals: bool) -> set[str]:
        """Return the names that a function of this module uses, or only the globals it assigns."""
        found = (s for s in self.statements or () if getattr(s, "name", None) == function)
        names = (_sets_globals(s) if only_globals else syntax.names_used(s) for s in found)
        return set[str]().union(*names)

    def _keep(self, statement: ast.stmt) -> None:
        self._kept.add(statement)
        self._note_uses(statement)

    def _note_uses(self, node: ast.stmt | ast.expr) -> None:
        self.wanted |= syntax.names_used(node)
        for part in ast.walk(node):
            if isinstance(part, ast.Attribute):
                self.attributes.add(part.attr)
            elif isinstance(part, _Import):
                self._imports += [(part, alias) for alias in part.names]

    def _keep_imports(self, statement: _Import, modules: dict[str, "_Module"]) -> None:
        for alias in (alias for alias in statement.names if alias not in self._aliases):
            name = alias.asname or alias.name.partition(".")[0]
            found = [*self._imported(statement, alias, modules)]
            # A plug-in is imported for what it does, and reached by another road.
            is_plug_in = any(module.is_reached for module, wanted in found[-1:] if wanted is None)
            is_future = getattr(statement, "module", None) == "__future__"
            if name in self.wanted or name == "*" or is_plug_in or is_future:
                self._aliases.add(alias)
                self._imports.append((statement, alias))

    def _imported(
        self, statement: _Import, alias: ast.alias, modules: dict[str, "_Module"]
    ) -> Iterator[tuple["_Module", str | None]]:
        """Yield each module of the user's that an import names, with the name taken from it."""
        wanted: dict[str, str | None] = {}
        if isinstance(statement, ast.Import):
            parts = alias.name.split(".")
            wanted = dict.fromkeys(".".join(parts[: n + 1]) for n in range(len(parts)))
        else:
            with suppress(ImportError):
                relative = "." * statement.level + (statement.module or "")
                name = resolve_name(relative, ".".join(self._path.parent.parts))
                wanted = {name: alias.name, f"{name}.{alias.name}": None}
        for name, attribute in wanted.items():
            stem = name.replace(".", "/")
            if module := modules.get(f"{stem}.py") or modules.get(f"{stem}/__init__.py"):
                yield module, attribute

    def _source(self, node: ast.stmt | ast.expr) -> str:
        """Return a node's source as it was written, since a lambda is found by its line."""
        if not isinstance(node, _Definition):
            text = ast.get_source_segment(self._text, node, padded=True) or ""
            return f"({text.strip()})" if isinstance(node, ast.expr) else _dedented(text, node)
        first = min(part.lineno for part in (node, *node.decorator_list))
        lines = self._text.encode().splitlines()[first - 1 : node.end_lineno]
        return _dedented(b"\n".join(lines).decode(), node)


def _dedented(text: str, node: ast.stmt) -> str:
    """Remove a statement's indent, unless that would change a string in it."""
    with suppress(SyntaxError):
        plain = textwrap.dedent(text) if node.col_offset else text
        if ast.dump(ast.parse(plain).body[0]) == ast.dump(node):
            return plain
    return ast.unparse(node)


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, _Definition | ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _run_on_import(child)


def _bound(statement: ast.stmt) -> Iterator[str]:
    """Yield the module-level names that a statement may set."""
    for node in _run_on_import(statement):
        if isinstance(node, ast.Name) and _is_assigned(node):
            yield node.id
        elif isinstance(node, _Definition):
            yield node.name
            yield from _sets_globals(node)
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]


def _sets_globals(definition: ast.AST) -> list[str]:
    return [n for node in ast.walk(definition) if isinstance(node, ast.Global) for n in node.names]


def _root(node: ast.AST) -> str | None:
    """Return the name that an expression such as `a.b[c].d()` starts with."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_assigned(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return isinstance(node.ctx, ast.Store | ast.Del)
