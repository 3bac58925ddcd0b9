"""A step at work: the function that it applies to a batch, and what that may know."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, cast

import numpy as np

from tensorprep.errors import UsageError, some
from tensorprep.storage.format.state import State
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import KEY, Array, Keys, Positions, as_keys, mix, prefixes, scramble
from tensorprep.storage.tensors import Dense, to_tensor

if TYPE_CHECKING:
    from torch import Tensor

    from tensorprep.storage.batch import Batch, Nested, Values
    from tensorprep.storage.ragged import Ragged

MAX_CHILDREN, MAX_CHILDREN_BYTES = 100_000, 2**31


@dataclass(frozen=True)
class RowInfo:
    """What an operation may know of a batch's rows besides their values, and how it reports."""

    ids: Callable[[], list[str]]
    contents: Keys
    labels: Array
    epochs: Positions
    # A warning with {} for "3 rows", and how many there are.
    notice: Callable[[str, int], None] = lambda *_: None
    reject: Callable[[int, str], None] = lambda *_: None  # a position in the batch, and the reason
    is_spot_check: bool = False  # then these rows have been tried alone before
    stop_if_asked: Callable[[], None] = lambda: None  # for an operation that takes long
    put_away: Callable[[Batch], Batch] = lambda children: children  # see `Operation.streams`
    # These two are for `in_turn`. The second leaves the rows from a position on for another batch.
    is_overdue: Callable[[], bool] | None = None
    postpone: Callable[[int, Exception | None], None] | None = None

    def take(self, rows: Positions) -> RowInfo:
        return replace(
            self,
            ids=lambda: [*map(self.ids().__getitem__, rows)],
            contents=self.contents[rows],
            labels=self.labels[rows],
            epochs=self.epochs[rows],
            reject=lambda row, reason: self.reject(int(rows[row]), reason),
            postpone=None,
        )

    def seeds(self, *stream: object) -> Positions:
        """Return a 32-bit seed for each row, from its content, its epoch and the stream's name."""
        keys = mix(self.contents, "epoch", self.epochs.astype("<i8"))
        return (scramble(prefixes(keys), *stream) >> np.uint64(32)).astype(np.int64)


@dataclass(frozen=True)
class Operation:
    """A step's function on batches, and how it may be called.

    A row's result must not depend on the other rows in its batch.
    """

    apply: Callable[[Batch, RowInfo], Batch]
    batch_size: int | None = None
    threadsafe: bool = True
    most_rows: int | None = None  # in a batch, if the worker chooses its size
    # An expansion that passes its children through `put_away` as they come, and joins what that
    # gives back, need not hold them all.
    streams: bool = False
    is_row_wise: bool = False  # it is no faster on a batch than row by row


class Fitter(Protocol):
    """Fits a step's state. It is given each batch of training rows once."""

    def add(self, values: Any) -> None: ...

    def state(self) -> State: ...


class MergingFitter(Fitter, Protocol):
    def merge(self, other: Self) -> None:
        """Take in what another fitter has seen, as if those rows had been added to this one."""


class Compared(NamedTuple):
    """The rows that a filter judges together, in the order in which it prefers them."""

    keys: Keys
    earlier: Mapping[str, Array] | None  # its state for other rows, if the store has one
    read_above: Callable[[Positions], Batch]  # the input of its helper, for some of the rows


def keys_in(earlier: Mapping[str, Array] | None) -> Keys:
    """Return the keys of the rows in a filter's `earlier` state, which an old one does not list."""
    return earlier["rows"].ravel().view(KEY) if earlier and "rows" in earlier else as_keys([])


def are_new(earlier: Mapping[str, Array] | None, keys: Keys) -> Array:
    """Mark the keys that are not among the rows of a filter's `earlier` state."""
    return ~contains(keys_in(earlier), keys)


def in_turn(rows: RowInfo, work: Callable[[int], None]) -> int:
    """Call `work` on one row after another, and return how many are done.

    It ends early if a stop is asked for, time is up or a row fails, so that the finished rows can
    be stored.
    """
    for row in range(count := len(rows.contents)):
        postpone = rows.postpone if row else None
        if postpone and rows.is_overdue and rows.is_overdue():
            postpone(row, None)
            return row
        try:
            work(row)
        except Exception as error:
            if not postpone:
                raise
            postpone(row, error)
            return row
    return count


def on_tensors(
    step: str, function: Callable[[Any, RowInfo], Dense]
) -> Callable[[Batch, RowInfo], Batch]:
    """Turn a function on tensors into one on batches. Ragged rows reach it one shape at a time."""
    from tensorprep.storage.ragged import Ragged

    def apply(batch: Batch, rows: RowInfo) -> Batch:
        if isinstance(values := as_numbers(step, batch.values), Ragged):
            return replace(
                batch, values=values.map(lambda alike, at: function(alike, rows.take(at)))
            )
        return replace(batch, values=function(values, rows))

    return apply


def as_tensors(step: str, values: Nested) -> Tensor | Ragged:
    numbers = as_numbers(step, values)
    return to_tensor(numbers) if isinstance(numbers, np.ndarray) else numbers


def as_numbers(step: str, values: Nested) -> Dense | Ragged:
    if isinstance(values := one_output(step, values), list):
        raise UsageError(f"The step '{step}' takes tensors, but its input is text. Embed it first.")
    return values


def one_output(step: str, values: Nested) -> Values:
    if isinstance(values, dict | tuple):
        raise UsageError(
            f"The input of '{step}' has several outputs: {some(map(str, values))}. Name one, as in "
            f"`input: STEP.{next(iter(values))}`."
        )
    return values


def as_texts(step: str, values: Nested) -> list[str]:
    texts = one_output(step, values)
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise not_text(step)
    return cast(list[str], texts)


def not_text(step: str) -> UsageError:
    return UsageError(f"The step '{step}' takes text. Check its `input:`.")


def require_few_children(step: str, count: int, size: int = 0) -> None:
    """Raise an error if one row has too many children, or too many bytes of them."""
    if count > MAX_CHILDREN or size > MAX_CHILDREN_BYTES:
        raise UsageError(
            f"The step '{step}' gives one row over {MAX_CHILDREN:,} children, or over "
            f"{MAX_CHILDREN_BYTES >> 30} GiB of them. Make fewer, or cut that row up in the source."
        )
