"""Some rows of a column, whatever their values are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.format.outputs import group_of, require_output
from tensorprep.storage.images import ImageFile
from tensorprep.storage.keys import Array, Positions, offsets_of, runs_at
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.records import Record, parsed
from tensorprep.storage.tensors import Dense, concatenated, is_dense, is_tensor, to_array, to_tensor

if TYPE_CHECKING:
    from torch import Tensor

Values: TypeAlias = Dense | Ragged | list[str] | list[bytes]
# A dict has a step's named outputs, and a tuple its several inputs.
Nested: TypeAlias = Values | dict[str, Values] | tuple["Nested", ...]


@dataclass(frozen=True)
class Batch:
    """The values of some rows: a tensor or an array, ragged rows, texts, bytes, or several."""

    values: Nested
    targets: Tensor | None = None  # set once a step has replaced the labels
    counts: Positions | None = None  # if the values are children: how many each row has

    def __len__(self) -> int:
        return len(self.parts()[0] if self.counts is None else self.counts)

    def __getitem__(self, rows: slice) -> Batch:
        return self.take(np.arange(*rows.indices(len(self))))

    @property
    def children(self) -> Batch:
        return replace(self, counts=None)

    @property
    def nbytes(self) -> int:
        held = (part.values if isinstance(part, Ragged) else part for part in self.parts())
        return sum(sum(map(len, v)) if isinstance(v, list) else v.nbytes for v in held)

    def parts(self) -> list[Values]:
        """Return the values of each input or named output in a flat list, and then any targets."""
        return _flat(self.values) + ([] if self.targets is None else [self.targets])

    def non_finite(self) -> NDArray[np.bool_]:
        """Return a mask of the rows that hold a NaN or an infinity, or whose children do."""
        is_bad = np.zeros(len(self.children), bool)
        for part in _flat(self.values):
            if (flags := _non_finite(part.values if isinstance(part, Ragged) else part)) is None:
                continue
            if isinstance(part, Ragged):
                is_bad[np.searchsorted(part.offsets, np.flatnonzero(flags), "right") - 1] = True
            else:
                is_bad |= flags.reshape(len(flags), -1).any(1)
        if self.counts is None:
            return is_bad
        parents = np.repeat(np.arange(len(self)), self.counts)
        return np.isin(np.arange(len(self)), parents[is_bad])

    def output(self, name: str | None, step: str) -> Batch:
        """Return the named output, or the whole batch for None. `step` is for the error message."""
        if name is None:
            return self
        if isinstance(self.values, list) and self.values and isinstance(self.values[0], Record):
            return replace(self, values=[cast(Any, record).part(name) for record in self.values])
        named = self.values if isinstance(self.values, dict) else {}
        require_output(step, name, named)
        group = {short: named[full] for short, full in group_of(name, named).items()}
        return replace(self, values=group or named[name])

    def take(self, rows: Positions) -> Batch:
        """Return a copy of the rows at those positions."""
        if self.counts is not None:
            children = self.children.take(runs_at(offsets_of(self.counts), rows))
            return replace(children, counts=self.counts[rows])
        targets = None if self.targets is None else self.targets[rows]
        return Batch(partwise(lambda values: _taken(values, rows), self.values), targets)

    def expanded(self, children: Values, counts: Sequence[int]) -> Batch:
        """Return a batch of these rows' children, each of which has its parent's target."""
        owners = np.repeat(np.arange(len(self)), counts)
        targets = None if self.targets is None else self.targets[owners]
        return Batch(children, targets, np.array(counts, np.int64))

    def on_cpu(self) -> Batch:
        targets = None if self.targets is None else self.targets.cpu()
        return Batch(moved(self.values, lambda tensor: tensor.cpu()), targets, self.counts)

    def decoded(self) -> Batch:
        """Return the batch with pixels in place of its encoded images."""
        return replace(self, values=partwise(_pixels, self.values))

    def in_torch(self) -> Batch:
        """Return the batch with tensors in place of its arrays and its encoded images."""
        values = partwise(
            lambda v: to_tensor(v) if isinstance(v, np.ndarray) else _pixels(v), self.values
        )
        return Batch(values, self.targets, self.counts)

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        counts = [batch.counts for batch in batches if batch.counts is not None]
        filled = [batch for batch in batches if len(batch.children)] or batches[:1]
        targets = [batch.targets for batch in filled if batch.targets is not None]
        return Batch(
            partwise(_joined, *(batch.values for batch in filled)),
            to_tensor(concatenated(targets)) if targets else None,
            np.concatenate(counts) if counts else None,
        )

    @staticmethod
    def beside(inputs: Sequence[Batch]) -> Batch:
        """Combine a step's inputs into one batch, with the targets of the first that has any."""
        if len(inputs) == 1:
            return inputs[0]
        targets = next((batch.targets for batch in inputs if batch.targets is not None), None)
        return Batch(tuple(batch.values for batch in inputs), targets)


def partwise(function: Callable[..., Any], *nested: Any) -> Any:
    """Apply a function to the matching leaves of some dicts or tuples of one structure."""
    if isinstance(first := nested[0], dict):
        return {name: partwise(function, *(each[name] for each in nested)) for name in first}
    if type(first) is tuple:
        return tuple(partwise(function, *parts) for parts in zip(*nested, strict=True))
    return function(*nested)


def moved(nested: Nested, move: Callable[[Tensor], Tensor]) -> Any:
    def one(values: Values) -> Values:
        if isinstance(values, Ragged):
            return replace(values, values=move(values.values))
        return move(values) if is_tensor(values) else values

    return partwise(one, nested)


def as_lists(nested: Nested) -> Any:
    """Return the values as users get them, with ragged rows as a list of tensors."""
    return partwise(lambda v: v.rows() if isinstance(v, Ragged) else parsed(v), nested)


def only_row(batch: Batch) -> Array:
    """Return the numbers of a batch's one row as an array."""
    return to_array(as_lists(batch.values)[0])


def are_image_files(values: object) -> TypeGuard[list[ImageFile]]:
    return isinstance(values, list) and bool(values) and isinstance(values[0], ImageFile)


def _pixels(values: Values) -> Values:
    if not are_image_files(values):
        return values
    from tensorprep.storage.images.coding import decoded  # only such a column needs Pillow

    return Ragged.of([*map(decoded, values)])


def _non_finite(values: Values) -> NDArray[np.bool_] | None:
    """Mark each NaN and infinity. Return None if there is none."""
    if isinstance(values, np.ndarray):
        is_finite = values.dtype.kind not in "fc" or np.isfinite(values).all()
        return None if is_finite else ~np.isfinite(values)
    if not is_tensor(values) or not (values.is_floating_point() or values.is_complex()):
        return None
    # The sum is many times faster than a look at each value.
    return None if values.sum().isfinite() else (~values.isfinite()).cpu().numpy()


def _flat(nested: Nested) -> list[Values]:
    if isinstance(nested, dict):
        return [nested[name] for name in sorted(nested)]
    return [v for part in nested for v in _flat(part)] if isinstance(nested, tuple) else [nested]


def _taken(values: Values, rows: Positions) -> Any:
    if isinstance(values, Ragged):
        return values.take(rows)
    return [values[row] for row in rows] if isinstance(values, list) else values[rows]


def _joined(*parts: Any) -> Values:
    if isinstance(parts[0], Ragged):
        return Ragged.join(parts)
    return concatenated(parts) if is_dense(parts[0]) else [*chain.from_iterable(parts)]
