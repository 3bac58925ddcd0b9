"""The rows' labels: an array, or tags if each row may have several classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Self, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.backend import scratch
from tensorprep.storage.keys import Array, Implied, Positions, offsets_of

NO_LABEL = -1
_FEW_CLASSES = 16  # up to so many, multi-hot rows are stored as they are
_PIECE_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class Tags:
    """Multi-hot rows, held as the numbers of each row's classes.

    They are indexed like their matrix, which `np.asarray` gives. A row without a label, unlike
    one without tags, has just the number NO_LABEL.
    """

    numbers: NDArray[np.int32]  # ascending within each row
    offsets: Positions
    width: int
    unknown: Positions  # the classes for which a row without a label has -1, ascending

    dtype: ClassVar[np.dtype[np.float32]] = np.dtype(np.float32)
    ndim: ClassVar[int] = 2

    @classmethod
    def of(cls, rows: Array, numbers: Array, shape: tuple[int, int], unknown: Positions) -> Self:
        """Give each of the `rows` the class beside it in `numbers`. They may come in any order."""
        count, width = shape
        cells = np.unique(rows.astype(np.int64) * (width + 1) + (numbers - NO_LABEL))
        rows, numbers = np.divmod(cells, width + 1)
        offsets = offsets_of(np.bincount(rows, minlength=count))
        return cls((numbers + NO_LABEL).astype(np.int32), offsets, width, np.sort(unknown))

    @classmethod
    def unlabelled(cls, count: int, width: int) -> Self:
        numbers = np.full(count, NO_LABEL, np.int32)
        return cls(numbers, np.arange(count + 1), width, np.arange(width))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        numbers = np.concatenate([part.numbers for part in parts])
        offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
        return cls(
            numbers, offsets, parts[0].width, max((p.unknown_if_used for p in parts), key=len)
        )

    @classmethod
    def popped_from(cls, arrays: dict[str, Array], width: int) -> Self:
        """Take tags out of some arrays, where they have the names that `arrays` gives them."""
        numbers, offsets = arrays.pop("tags.numbers"), arrays.pop("tags.offsets")
        return cls(numbers, offsets, width, arrays.pop("tags.unknown"))

    def arrays(self) -> dict[str, Array]:
        unknown = self.unknown_if_used
        return {"tags.numbers": self.numbers, "tags.offsets": self.offsets, "tags.unknown": unknown}

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, chosen: int) -> Array: ...
    @overload
    def __getitem__(self, chosen: Array | slice) -> Self: ...
    def __getitem__(self, chosen: Any) -> Any:
        if isinstance(chosen, int | np.integer):
            return np.asarray(self[np.array([chosen])])[0]
        starts = self.offsets[:-1][chosen]
        offsets = offsets_of(counts := self.offsets[1:][chosen] - starts)
        places = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
        return replace(self, numbers=self.numbers[places], offsets=offsets)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        matrix, rows = np.zeros(self.shape, dtype or self.dtype), self.rows
        is_class = self.numbers != NO_LABEL
        matrix[rows[is_class], self.numbers[is_class]] = 1
        matrix[rows[~is_class, None], self.unknown] = NO_LABEL
        return matrix

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def rows(self) -> Positions:
        """The row that each of the `numbers` belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def is_absent(self) -> NDArray[np.bool_]:
        """A mask of the rows without a label."""
        return np.bincount(self.rows[self.numbers == NO_LABEL], minlength=len(self)) > 0

    @property
    def unknown_if_used(self) -> Positions:
        return self.unknown if NO_LABEL in self.numbers else np.arange(0)

    @property
    def piece_rows(self) -> int:
        """How many rows to turn into a matrix at a time."""
        return max(_PIECE_CELLS // self.width, 1)

    @property
    def matrix(self) -> Implied:
        pieces = (np.asarray(self[rows]) for rows in scratch.spans(len(self), self.piece_rows))
        return Implied(self.shape, self.dtype.itemsize, pieces)

    def counts(self) -> Positions:
        """Return how many rows have each class."""
        return np.bincount(self.numbers - NO_LABEL, minlength=self.width + 1)[1:]

    def names(self, classes: list[str]) -> list[list[str]]:
        """Return the names of each row's classes, sorted."""
        numbers, spans = self.numbers.tolist(), pairwise(self.offsets.tolist())
        return [sorted(classes[n] for n in numbers[a:b] if n != NO_LABEL) for a, b in spans]

    def renumbered(self, new: Sequence[int] | Array, width: int) -> Self:
        """Return the same rows with the `new` number of each class, among `width` classes."""
        numbers = np.append(new, NO_LABEL).astype(np.int64)
        unknown = numbers[self.unknown_if_used]
        return self.of(self.rows, numbers[self.numbers], (len(self), width), unknown)


# An array has int64 class numbers, or else numbers of any shape.
Labels: TypeAlias = Array | Tags


class LabelPile:
    """Collects the labels of page after page. They stay tags if all of them are."""

    def __init__(self) -> None:
        self._tags: list[Tags] = []
        self._pile: scratch.Pile | None = None

    def add(self, labels: Labels) -> None:
        if self._pile is not None:
            self._pile.add(np.asarray(labels))
        elif isinstance(labels, Tags):
            self._tags.append(labels)
        else:
            self._pile = scratch.Pile(*map(np.asarray, self._tags), labels)

    def labels(self) -> Labels:
        return Tags.joined(self._tags) if self._pile is None else self._pile.array()


def labels_at(labels: Labels, chosen: Array | slice) -> Labels:
    return labels[chosen] if isinstance(labels, Tags) else scratch.picked(labels, chosen)


def are_all_absent(labels: Labels) -> bool:
    """Whether there are rows, and none has a label of classes."""
    if isinstance(labels, Tags):
        return bool(len(labels) and labels.is_absent.all())
    return bool(labels.size and labels.max() < 0)


def tags_of(labels: Labels) -> Tags:
    """Return the classes that are above 0 in each row of a matrix."""
    if isinstance(labels, Tags):
        return labels
    rows, numbers = np.nonzero(labels > 0)
    unlabelled = np.flatnonzero((labels < 0).any(axis=1))
    rows = np.append(rows, unlabelled)
    numbers = np.append(numbers, np.full(len(unlabelled), NO_LABEL))
    unknown = np.nonzero(labels[unlabelled[:1]] < 0)[1]
    return Tags.of(rows, numbers, (len(labels), labels.shape[1]), unknown)


def compacted(labels: Labels, classes: Sequence[str]) -> Labels:
    """Return multi-hot rows as tags, and any other labels as they are."""
    if isinstance(labels, Tags):
        return replace(labels, width=max(labels.width, len(classes)))  # objects may have added some
    if not classes or (labels.dtype, labels.shape[1:]) != (Tags.dtype, (len(classes),)):
        return labels
    tags = tags_of(labels)
    pieces = scratch.spans(len(tags), tags.piece_rows)
    is_exact = all(np.asarray(tags[rows]).tobytes() == labels[rows].tobytes() for rows in pieces)
    return tags if is_exact else labels


def as_stored(labels: Labels) -> dict[str, Array]:
    """Return the arrays in which a manifest or a page holds these labels."""
    if isinstance(labels, Tags) and labels.width > _FEW_CLASSES:
        return labels.arrays()
    return {"labels": np.asarray(labels)}


def popped_labels(arrays: dict[str, Array], classes: Sequence[str]) -> Labels | None:
    """Take the labels out of the arrays of a manifest or a page, if they are there."""
    if "tags.numbers" in arrays:
        return Tags.popped_from(arrays, len(classes))
    return compacted(arrays.pop("labels"), classes) if "labels" in arrays else None
