"""A step at work: the function that it applies to a batch, and what that may know."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array, Keys, Positions, mix, prefixes, scramble

if TYPE_CHECKING:
    from torch import Tensor

    from tensorprep.storage.tensors import Batch, Values


@dataclass(frozen=True)
class RowInfo:
    """The rows of a batch, apart from their values."""

    ids: Callable[[], list[str]]
    contents: Keys
    labels: Array
    epochs: Positions
    notice: Callable[[str, int], None]  # a warning with {} for "3 rows", and how many there are
    reject: Callable[[int, str], None]  # a position in the batch, and the reason
    is_spot_check: bool = False  # then these rows have been tried alone before

    def seeds(self, *stream: object) -> Positions:
        """32 bits for each row, from its content, its epoch and the name of the stream."""
        keys = mix(self.contents, "epoch", self.epochs.astype("<i8"))
        return (scramble(prefixes(keys), *stream) >> np.uint64(32)).astype(np.int64)


@dataclass(frozen=True)
class Operation:
    """A row's result must not depend on the other rows in its batch."""

    apply: Callable[[Batch, RowInfo], Batch]
    batch_size: int | None = None
    threadsafe: bool = True


class Fitter(Protocol):
    """Sees each batch of training rows once."""

    def add(self, values: Tensor) -> None: ...

    def state(self) -> State: ...


def on_tensors(
    step: str, function: Callable[[Tensor, RowInfo], Tensor]
) -> Callable[[Batch, RowInfo], Batch]:
    return lambda batch, rows: replace(batch, values=function(as_tensor(step, batch.values), rows))


def as_tensor(step: str, values: Values) -> Tensor:
    if isinstance(values, list):
        raise UsageError(f"The step '{step}' takes tensors, but its input is text. Embed it first.")
    return values
