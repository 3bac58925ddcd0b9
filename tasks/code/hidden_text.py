"""Hide the secrets that are written out in Python source."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter

from tensorprep.hiding import HIDDEN, is_secret_name, without_credentials, without_passwords

_LOOKUPS = ("get", "getenv", "setdefault", "add_argument", "option")  # a name, then a default
_READERS = (*_LOOKUPS, "open", "Path", "secret", "load", "getpass", "input", "read_text", "strip")
_SETTING = re.compile(r"(?i)\b(password|pwd)=(?!\{|%s)[^\s;]+")  # in a connection string


def without_secrets(source: str) -> str:
    """Return the source without comments, and with a placeholder for each secret in it."""
    tree, content = ast.parse(source := _without_comments(source)), source.encode()
    starts = [0, *accumulate(map(len, content.splitlines(keepends=True)))]
    edits = {part: HIDDEN for node in ast.walk(tree) for part in _secrets_named_by(node)}
    formatted = {
        p for n in ast.walk(tree) if isinstance(n, ast.JoinedStr) for p in ast.walk(n) if p is not n
    }
    for text in (node for node in ast.walk(tree) if isinstance(node, ast.Constant)):
        if isinstance(text.value, str) and _SETTING.search(text.value):
            edits.setdefault(text, _SETTING.sub(rf"\1={HIDDEN}", text.value))
    for node in sorted(
        edits.keys() - formatted, key=attrgetter("lineno", "col_offset"), reverse=True
    ):
        start = starts[node.lineno - 1] + node.col_offset
        end = starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
        content = (
            content[:start] + json.dumps(edits[node], ensure_ascii=False).encode() + content[end:]
        )
    return without_passwords(content.decode())


def drop_credentials(tree: ast.AST) -> None:
    """Put a placeholder in the place of each credential that is written out in a syntax tree."""
    for node in ast.walk(tree):
        for name, value in [(None, node), *_named_values(node)]:
            if isinstance(value, ast.Constant):
                is_entry = isinstance(node, ast.Dict)
                value.value = without_credentials(value.value, name, is_entry=is_entry)


def _without_comments(source: str) -> str:
    """Remove all comments, since one may hold an old key."""
    lines = io.StringIO(source).readlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            line, column = token.start
            lines[line - 1] = lines[line - 1][:column].rstrip() + "\n"
    return "".join(lines)


def _secrets_named_by(node: ast.AST) -> Iterator[ast.expr]:
    for name, value in _named_values(node):
        if is_secret_name(name):
            yield from _literals(value, is_secret_name(name, surely=True))


def _named_values(node: ast.AST) -> Iterator[tuple[object, ast.expr | None]]:
    """Yield each name and value that a node pairs up, as a variable, an argument or an entry."""
    match node:
        case ast.Assign(targets, ast.Tuple(values)) if isinstance(targets[0], ast.Tuple):
            yield from zip(map(_name_of, targets[0].elts), values, strict=False)
        case ast.Assign(targets, value):
            yield from ((_name_of(target), value) for target in targets)
        case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target, value):
            yield _name_of(target), value
        case ast.keyword(name, value):
            yield name, value
        case ast.Dict(keys, values):
            yield from zip(map(_name_of, keys), values, strict=True)
        case ast.Call(function, [key, *rest], keywords) if _name_of(function) in _LOOKUPS:
            defaults = (given.value for given in keywords if given.arg == "default")
            yield from ((_name_of(key), value) for value in (*rest, *defaults))
        case ast.arguments():
            positional = reversed([*node.posonlyargs, *node.args])
            yield from zip((a.arg for a in positional), reversed(node.defaults), strict=False)
            yield from zip((a.arg for a in node.kwonlyargs), node.kw_defaults, strict=True)


def _name_of(node: ast.AST | None) -> object:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Constant(name):
            return name
        case ast.Subscript(slice=ast.Constant(name)):
            return name
    return None


def _literals(value: ast.AST | None, is_sure: bool) -> Iterator[ast.expr]:
    """Yield the literals that make up a value, but not one that only says where to look it up.

    Unless it `is_sure` to be a secret, only plain texts count, and not those of `f"{key}_mask"`.
    """
    parts: Sequence[ast.AST] = ()
    match value:
        case ast.Constant(constant):
            is_text = isinstance(constant, str | bytes) and len(constant) > 1
            yield from [value] * (is_text or (is_sure and type(constant) is int))
        case ast.JoinedStr(pieces):
            texts = (str(piece.value) for piece in pieces if isinstance(piece, ast.Constant))
            yield from [value] * (is_sure and any(re.search(r"\S{8}", text) for text in texts))
        case ast.BoolOp(values=parts) | ast.Dict(values=parts):
            pass
        case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
            pass
        case ast.IfExp(_, body, other):
            parts = body, other
        case ast.BinOp(left, _, right) if is_sure or {type(left), type(right)} == {ast.Constant}:
            parts = left, right
        case ast.Call(function, arguments, keywords) if is_sure:
            parts = [*arguments[_name_of(function) in _READERS :], *(k.value for k in keywords)]
            parts += [function.value] if isinstance(function, ast.Attribute) else []
    for part in parts:
        yield from _literals(part, is_sure)
