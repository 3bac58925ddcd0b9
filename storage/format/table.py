"""The rows of a dataset."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.scratch import picked
from tensorprep.storage.format.ids import ChildIds, Ids
from tensorprep.storage.format.labels import NO_LABEL as NO_LABEL
from tensorprep.storage.format.labels import Labels, Tags, are_all_absent, labels_at, tags_of
from tensorprep.storage.keys import KeyLists, Keys, Positions, row_keys, text_keys

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))
NO_EPOCH = -1
ROOT = ""  # the name of the source's table, and of its field if it has just one


class Parentage(NamedTuple):
    """For each child in a table, which row of the parent table it comes from."""

    table: str
    rows: Positions  # in that table, in order
    numbers: Positions  # among all that its parent gave

    def take(self, positions: Positions) -> "Parentage":
        return Parentage(self.table, self.rows[positions], self.numbers[positions])


@dataclass(frozen=True)
class Table:
    """Rows without their values: ids, labels, splits, and the keys under which values lie.

    A basis names one key for each row: a field's, or one that a step has made of others.
    """

    ids: Ids
    keys: Keys  # of all that a row holds
    labels: Labels
    splits: NDArray[np.uint8]  # positions in SPLITS
    classes: list[str]
    bases: dict[str, Keys]
    parentage: Parentage | None = None
    # Known to a run alone, and by basis:
    unrevised: dict[str, Keys] = field(default_factory=dict)  # where some keys are revised
    members: dict[str, KeyLists] = field(default_factory=dict)  # the children that are pooled
    traces: dict[str, list[str]] = field(default_factory=dict)  # the files that each row reads

    def __len__(self) -> int:
        return len(self.keys)

    def contents(self, basis: str) -> Keys:
        """Return the keys of the rows' raw bytes, as they were before any key was revised."""
        return self.unrevised.get(basis, self.bases[basis])

    def take(self, positions: Positions) -> Self:
        keys = picked(self.keys, positions)
        return replace(
            self,
            ids=self.ids.take(positions),
            keys=keys,
            labels=labels_at(self.labels, positions),
            splits=picked(self.splits, positions),
            bases={
                n: keys if k is self.keys else picked(k, positions) for n, k in self.bases.items()
            },
            parentage=self.parentage and self.parentage.take(positions),
            unrevised={name: picked(old, positions) for name, old in self.unrevised.items()},
            members={name: lists.take(positions) for name, lists in self.members.items()},
            traces={n: [texts[at] for at in positions] for n, texts in self.traces.items()},
        )

    def children(self, parentage: Parentage, keys: Keys, bases: dict[str, Keys]) -> "Table":
        """Return a table of these rows' children, which inherit their labels and splits."""
        labels, splits = labels_at(self.labels, parentage.rows), picked(self.splits, parentage.rows)
        ids = ChildIds(self.ids, parentage.rows, parentage.numbers)
        return Table(ids, keys, labels, splits, self.classes, bases, parentage)

    def split_counts(self) -> dict[str, int]:
        counts = (int(np.count_nonzero(self.splits == split)) for split in range(len(SPLITS)))
        return {split: count for split, count in zip(SPLITS, counts, strict=True) if count}

    def class_counts(self, split: int | None = None) -> dict[str, int]:
        if not self.classes or are_all_absent(self.labels):  # objects have classes too
            return {}
        counts = np.zeros(len(self.classes), np.int64)
        for rows in scratch.spans(len(self)):
            labels = self.labels[rows]
            labels = labels if split is None else labels[self.splits[rows] == split]
            if isinstance(labels, Tags) or labels.ndim == 2:
                counts += tags_of(labels).counts()
            else:
                counts += np.bincount(labels[labels >= 0], minlength=len(counts))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def label_keys(self) -> Keys:
        """Hash each row's label by name, so that a shift of the class numbers changes no hash."""
        if isinstance(self.labels, Tags):
            return text_keys(map(ascii, self.labels.names(self.classes)))
        if self.classes and self.labels.ndim == 1:
            return text_keys([*self.classes, ""])[self.labels]
        return row_keys(self.labels, "label")


def copies_of(splits: NDArray[np.uint8], epochs: int) -> tuple[Positions, Positions]:
    """Return the row and the epoch of each value that a column with so many epochs holds.

    The val and test rows come first, and then the training rows once for each epoch.
    """
    if not epochs:
        return scratch.counting(len(splits)), scratch.filled(len(splits), NO_EPOCH)
    train, others = np.flatnonzero(splits == TRAIN), np.flatnonzero(splits != TRAIN)
    rows = np.concatenate([others, np.tile(train, epochs)])
    repeats = [len(others), *[len(train)] * epochs]
    return rows, np.repeat(np.arange(NO_EPOCH, epochs), repeats)
