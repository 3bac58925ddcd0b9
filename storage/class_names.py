"""A row's classes are stored by name, so that a new class changes no stored row."""

from collections.abc import Container, Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.batch import Nested
from tensorprep.storage.ragged import Ragged


def joined(names: Iterable[str]) -> str:
    return "\n".join(names)


def names_of(row: str) -> list[str]:
    return row.split("\n") if row else []


def numbered(rows: Sequence[str], classes: Sequence[str]) -> Ragged:
    numbers, each = {name: at for at, name in enumerate(classes)}, [*map(names_of, rows)]
    for name in {name for own in each for name in own} - numbers.keys():
        raise UsageError(f"There is no class '{name}'. {suggest(name, classes)}")
    values = torch.tensor([numbers[name] for own in each for name in own], dtype=torch.int64)
    return Ragged(values, np.array([*map(len, each)], np.int64)[:, None])


def with_numbers(values: Any, outputs: Container[str], classes: Sequence[str]) -> Nested:
    """In place of the names in those outputs, or with "" in the values themselves."""
    if not isinstance(values, dict):
        return numbered(values, classes) if "" in outputs else cast(Nested, values)
    return {n: numbered(own, classes) if n in outputs else own for n, own in values.items()}
