"""Records, which are nested JSON, and the dotted names that reach into them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


class Record(bytes):
    """The JSON of one row of a step, which users get as plain lists and dicts."""

    def part(self, path: str) -> "Record | str":
        """Return what a dotted name means in it. A text comes as one, for steps that take texts."""
        found = reach(json.loads(self), path)
        return found if isinstance(found, str) else Record(json.dumps(found).encode())


def parsed(values: Any) -> Any:
    """Return some rows' values with plain lists and dicts in place of any records."""
    if not isinstance(values, list):
        return values
    return [json.loads(value) if isinstance(value, Record) else value for value in values]


def first_steps(path: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a dotted name into a key and the rest, with the longest key first."""
    parts = path.split(".")
    return ((".".join(parts[:at]), ".".join(parts[at:])) for at in range(len(parts), 0, -1))


def matching(key: str, keys: Any) -> Any:
    """Return the key itself if it is among the keys, else one in another case, else None."""
    if key in keys:
        return key
    return next((other for other in keys if str(other).casefold() == key.casefold()), None)


def index_in(path: str) -> tuple[int | None, str]:
    """Return the position in a list that a dotted name starts with, if any, and the rest."""
    first, _, rest = path.partition(".")
    return int(first) if first.removeprefix("-").isdecimal() else None, rest


def reach(record: Any, path: str) -> Any:
    """Return what a dotted name such as `messages.0.content` means in a record, or None."""
    if not path:
        return record
    if isinstance(record, Mapping):
        for key, rest in first_steps(path):
            if (found := matching(key, record)) is not None:
                return reach(record[found], rest)
    elif isinstance(record, list | tuple) or (isinstance(record, np.ndarray) and record.ndim):
        at, rest = index_in(path)
        if at is not None and -len(record) <= at < len(record):
            return reach(record[at], rest)
    return None
