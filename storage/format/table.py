"""The rows of a dataset."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.keys import Array, KeyLists, Keys, Positions

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))
NO_LABEL = -1
NO_EPOCH = -1
ROOT = ""  # the name of the source's table, and of its field if it has just one


class Parentage(NamedTuple):
    """Where each child comes from."""

    table: str
    rows: Positions  # in that table, in order
    numbers: Positions  # among all that its parent gave

    def take(self, positions: Positions) -> "Parentage":
        return Parentage(self.table, self.rows[positions], self.numbers[positions])


@dataclass(frozen=True)
class Table:
    """Rows without their values: who they are, and the keys under which the values lie.

    A basis names one key for each row: a field's, or one that a step has made of others.
    """

    ids: list[str]
    keys: Keys  # of all that a row holds
    labels: Array  # int64 class numbers, or float32 numbers or multi-hot vectors
    splits: NDArray[np.uint8]  # positions in SPLITS
    classes: list[str]
    bases: dict[str, Keys]
    parentage: Parentage | None = None
    # Known to a run alone, and by basis:
    unrevised: dict[str, Keys] = field(default_factory=dict)  # where some keys are revised
    members: dict[str, KeyLists] = field(default_factory=dict)  # the children that are pooled

    def __len__(self) -> int:
        return len(self.ids)

    def contents(self, basis: str) -> Keys:
        """The keys of the rows' bytes. A file that is decoded better than before has another."""
        return self.unrevised.get(basis, self.bases[basis])

    def take(self, positions: Positions) -> Self:
        return replace(
            self,
            ids=[self.ids[position] for position in positions.tolist()],
            keys=self.keys[positions],
            labels=self.labels[positions],
            splits=self.splits[positions],
            bases={name: keys[positions] for name, keys in self.bases.items()},
            parentage=self.parentage and self.parentage.take(positions),
            unrevised={name: keys[positions] for name, keys in self.unrevised.items()},
            members={name: lists.take(positions) for name, lists in self.members.items()},
        )

    def children(self, parentage: Parentage, keys: Keys, bases: dict[str, Keys]) -> "Table":
        """They have their parent's label and split."""
        rows = parentage.rows
        places = zip(rows.tolist(), parentage.numbers.tolist(), strict=True)
        ids = [f"{self.ids[row]}#{number}" for row, number in places]
        return Table(
            ids, keys, self.labels[rows], self.splits[rows], self.classes, bases, parentage
        )

    def split_counts(self) -> dict[str, int]:
        counts = np.bincount(self.splits, minlength=len(SPLITS)).tolist()
        return {split: count for split, count in zip(SPLITS, counts, strict=True) if count}

    def class_counts(self, among: Array | slice = slice(None)) -> dict[str, int]:
        if not self.classes or (self.labels.size and self.labels.max() < 0):  # objects have them
            return {}
        labels = self.labels[among]
        if labels.ndim == 2:
            counts = (labels > 0).sum(axis=0)
        else:
            counts = np.bincount(labels[labels >= 0], minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))


def copies_of(splits: NDArray[np.uint8], epochs: int) -> tuple[Positions, Positions]:
    """The row and the epoch of all that a column holds: training rows once for each epoch."""
    if not epochs:
        return np.arange(len(splits)), np.full(len(splits), NO_EPOCH)
    train, others = np.flatnonzero(splits == TRAIN), np.flatnonzero(splits != TRAIN)
    rows = np.concatenate([others, np.tile(train, epochs)])
    repeats = [len(others), *[len(train)] * epochs]
    return rows, np.repeat(np.arange(NO_EPOCH, epochs), repeats)
