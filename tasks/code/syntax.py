"""What a piece of code says, apart from its comments, its layout and its place in the file."""

import ast
import copy
import dis
import linecache
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any

from tensorprep.storage.keys import content_key
from tensorprep.tasks.code.hidden_text import drop_credentials, without_secrets

_EXCERPT = "# What the steps use of this module. This line ties it to their keys: "
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def function_text(code: CodeType, *, with_credentials: bool) -> str | None:
    """Return a function's source without comments or layout.

    Return None unless the source at hand compiles to this very code, since the file may have been
    edited.
    """
    linecache.checkcache(code.co_filename)
    for source in _sources(code.co_filename):
        if (tree := _parse(source)) and _compiles_to(source, code):
            found = [n for n in ast.walk(tree) if isinstance(n, _Function) and _is_at(n, code)]
            if len(found) == 1:  # two lambdas may share a line
                node = copy.deepcopy(found[0])
                if not isinstance(node, ast.Lambda):  # what decorators did shows in live objects
                    node.name, node.decorator_list = "_", []
                return _plain(node, with_credentials)
    return None


def is_outdated(code: CodeType) -> bool:
    """Whether the code's file has been edited, so that it no longer compiles to this code."""
    is_on_disk = code.co_filename.endswith(".py") and Path(code.co_filename).is_file()
    return is_on_disk and not any(
        _parse(source) and _compiles_to(source, code) for source in _sources(code.co_filename)
    )


def module_digest(path: str, *, with_credentials: bool = False) -> str:
    content = Path(path).read_bytes()
    is_text = path.endswith(".py")
    return _text_digest(content, with_credentials) if is_text else content_key(content).hex()


def as_excerpt(text: str, whole: str) -> str:
    """Add a header to a part of a module, by which it hashes as the whole until it is edited."""
    return f"{_EXCERPT}{_text_digest(whole.encode())} {_text_digest(text.encode(), True)}\n{text}"


def is_excerpt(text: str) -> bool:
    return text.startswith(_EXCERPT)


def names_used(node: ast.stmt | ast.expr) -> set[str]:
    """Return the names that a statement or an expression takes from its module."""
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    with suppress(SyntaxError):  # out of its place, it may lack a `nonlocal` name
        code = _compile(ast.unparse(node))
        names.intersection_update(global_names(code))
    return names


def first_line(node: ast.AST) -> int | None:
    """Return the line at which a function's code starts, which is that of its first decorator."""
    if not isinstance(node, _Function):
        return None
    return next(iter(getattr(node, "decorator_list", ())), node).lineno


def _text_digest(content: bytes, with_credentials: bool = False) -> str:
    if not (tree := _parse(content)):
        return content_key(content).hex()
    if content.startswith(_EXCERPT.encode()):
        header, _, text = content.decode(errors="replace").partition("\n")
        if header.endswith(f" {_text_digest(without_secrets(text).encode(), True)}"):
            return header.split()[-2]
    return content_key(_plain(copy.deepcopy(tree), with_credentials).encode()).hex()


def imports(code: CodeType) -> Iterator[tuple[str, int, tuple[str, ...]]]:
    """Yield the module, the number of leading dots and the names of each import statement."""
    for part in nested(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield step.argval, level.argval, names.argval or ()


def imported_packages(path: Path) -> set[str]:
    """Return the top-level package of each absolute import in a file."""
    nodes = list(ast.walk(_parse(path.read_bytes()) or ast.Pass()))
    names = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    names += [n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module and not n.level]
    return {name.partition(".")[0] for name in names}


def global_names(code: CodeType) -> list[str]:
    steps = (step for part in nested(code) for step in dis.get_instructions(part))
    loads = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    return sorted({step.argval for step in steps if step.opname in loads})


def assigns_globals(code: CodeType) -> bool:
    return any(step.opname == "STORE_GLOBAL" for step in dis.get_instructions(code))


def reads_attribute(code: CodeType, owner: str, attribute: str) -> bool:
    operands = (step.argval for part in nested(code) for step in dis.get_instructions(part))
    return (owner, attribute) in pairwise(operands)


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def bytecode(code: CodeType) -> list[Any]:
    """Return all parts of a code object except its name and its line numbers."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return [code.co_code, code.co_exceptiontable, code.co_consts, counts, names]


def _sources(filename: str) -> Iterator[str]:
    yield "".join(linecache.getlines(filename))  # a notebook's cells are here too
    with suppress(OSError, ValueError):  # linecache misses an edit that keeps size and time
        yield Path(filename).read_text(encoding="utf-8-sig")


@lru_cache(64)
def _parse(source: str | bytes) -> ast.Module | None:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def _compile(source: Any) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: CodeType = compile(source, "", "exec", flags, dont_inherit=True)
    return code


def _compiles_to(source: str, code: CodeType) -> bool:
    return code in _compiled(source, whole=True) or code in _compiled(source, whole=False)


@lru_cache(64)
def _compiled(source: str, *, whole: bool) -> list[CodeType]:
    """Compile a source into all its code objects, either `whole` or statement by statement.

    A notebook compiles each statement alone, which can give other bytecode.
    """
    body = getattr(_parse(source), "body", [])
    codes: list[CodeType] = []
    for statements in [body] if whole else [[statement] for statement in body]:
        with suppress(SyntaxError, ValueError):
            codes += nested(_compile(ast.Module(statements, [])))
    return codes


def _is_at(node: _Function, code: CodeType) -> bool:
    return (getattr(node, "name", "<lambda>"), first_line(node)) == (
        code.co_name,
        code.co_firstlineno,
    )


def _plain(tree: ast.AST, with_credentials: bool) -> str:
    if not with_credentials:
        drop_credentials(tree)
    for node in ast.walk(tree):
        if isinstance(node, _Documented) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree)
