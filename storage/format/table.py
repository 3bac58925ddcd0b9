"""The rows of a dataset."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.keys import Array, Keys, Positions

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))
NO_LABEL = -1
NO_EPOCH = -1


@dataclass(frozen=True)
class Table:
    """Rows without their values: who they are, and the keys under which the values lie."""

    ids: list[str]
    keys: Keys
    labels: Array  # int64 class numbers, or float32 numbers or multi-hot vectors
    splits: NDArray[np.uint8]  # positions in SPLITS
    classes: list[str]
    unrevised: Keys | None = None  # known to a run alone, and only if some keys are revised

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def contents(self) -> Keys:
        """The keys of the rows' bytes. A file that is decoded better than before has another."""
        return self.keys if self.unrevised is None else self.unrevised

    def take(self, positions: Positions) -> Self:
        return replace(
            self,
            ids=[self.ids[position] for position in positions.tolist()],
            keys=self.keys[positions],
            labels=self.labels[positions],
            splits=self.splits[positions],
            unrevised=None if self.unrevised is None else self.unrevised[positions],
        )

    def split_counts(self) -> dict[str, int]:
        counts = np.bincount(self.splits, minlength=len(SPLITS)).tolist()
        return {split: count for split, count in zip(SPLITS, counts, strict=True) if count}

    def class_counts(self, among: Array | slice = slice(None)) -> dict[str, int]:
        if not self.classes:
            return {}
        labels = self.labels[among]
        if labels.ndim == 2:
            counts = (labels > 0).sum(axis=0)
        else:
            counts = np.bincount(labels[labels >= 0], minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def copies(self, epochs: int) -> tuple[Positions, Positions]:
        """The row and the epoch of all that a column holds: training rows once for each epoch."""
        if not epochs:
            return np.arange(len(self)), np.full(len(self), NO_EPOCH)
        train, others = np.flatnonzero(self.splits == TRAIN), np.flatnonzero(self.splits != TRAIN)
        rows = np.concatenate([others, np.tile(train, epochs)])
        repeats = [len(others), *[len(train)] * epochs]
        return rows, np.repeat(np.arange(NO_EPOCH, epochs), repeats)
