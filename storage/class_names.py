"""A row's classes are stored by name, so that a new class changes no stored row."""

from collections.abc import Container, Iterable, Sequence
from typing import Any, cast

import numpy as np

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.batch import Nested
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import to_tensor


def joined(names: Iterable[str]) -> str:
    return "\n".join(names)


def names_of(row: str) -> list[str]:
    return row.split("\n") if row else []


def numbered(rows: Sequence[str], classes: Sequence[str]) -> Ragged:
    """Turn each row's text of class names into the numbers of those classes."""
    numbers, each = {name: at for at, name in enumerate(classes)}, [*map(names_of, rows)]
    for name in {name for names in each for name in names} - numbers.keys():
        raise UsageError(f"There is no class '{name}'. {suggest(name, classes)}")
    values = to_tensor(np.array([numbers[name] for names in each for name in names], np.int64))
    return Ragged(values, np.array([*map(len, each)], np.int64)[:, None])


def with_numbers(values: Any, outputs: Container[str], classes: Sequence[str]) -> Nested:
    """Replace class names by their numbers in some `outputs`. "" stands for unnamed values."""
    if not isinstance(values, dict):
        return numbered(values, classes) if "" in outputs else cast(Nested, values)
    return {n: numbered(part, classes) if n in outputs else part for n, part in values.items()}
