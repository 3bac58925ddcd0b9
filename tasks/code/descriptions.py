"""Docstrings and annotations, which a client may send to a service as part of a prompt."""

import re
import typing
from collections.abc import Iterator
from typing import Any

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_OF_A_FIELD = ("alias", "title", "description", "examples", "json_schema_extra")


def docstring(owner: Any) -> str:
    return _ADDRESS.sub("", str(owner.__doc__ or ""))  # a dataclass's quotes its defaults


def schema_of(kind: type) -> list[Any]:
    """Return what a class says of its fields, with the classes that their annotations name."""
    annotations = dict(getattr(kind, "__annotations__", {}))
    fields = vars(kind).get("__pydantic_fields__", {}).values()
    described = [[getattr(field, name) for name in _OF_A_FIELD] for field in fields]
    return [_ADDRESS.sub("", repr(annotations)), [*_classes_in(annotations.values())], described]


def _classes_in(annotations: Any) -> Iterator[type]:
    for annotation in annotations:
        yield from [annotation] if isinstance(annotation, type) else ()
        yield from _classes_in(typing.get_args(annotation))
