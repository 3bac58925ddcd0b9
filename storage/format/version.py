"""A version: which rows a dataset has, and which step made each of its columns."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.format.artifact import Artifact
from tensorprep.storage.keys import Array, Keys, Positions, digest, mix

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))
NO_LABEL = -1
NO_EPOCH = -1
ID_LENGTH = 12

Mixes: TypeAlias = tuple[Literal["label", "epoch"], ...]


@dataclass(frozen=True)
class Rows:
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


def column_keys(keys: Keys, mixes: Mixes, labels: Array, epochs: Positions) -> Keys:
    """The keys under which a column holds rows: content, and what else its steps have read."""
    for what in mixes:
        if what == "label":
            keys = mix(keys, what, labels)
        else:
            keys, varied = keys.copy(), epochs != NO_EPOCH
            keys[varied] = mix(keys[varied], what, epochs[varied].astype("<i8"))
    return keys


@dataclass(frozen=True)
class ColumnInfo:
    name: str
    kind: str
    key: str
    input: str | None
    kept: bool
    view: bool  # its artifact holds a mean and std, to apply to its input's rows
    fitted: bool  # it has parameters that were fitted to training rows
    mixes: Mixes
    epochs: int  # 0 unless it has a copy of the training rows for each epoch


@dataclass(frozen=True)
class Version:
    rows: Rows
    columns: dict[str, ColumnInfo]

    @cached_property
    def id(self) -> str:
        columns = [asdict(self.columns[name]) for name in sorted(self.columns)]
        description = ["version", self.rows.classes, self.rows.labels.dtype.name, columns]
        return digest(description, self.rows.keys, *self.arrays().values())[:ID_LENGTH]

    def arrays(self) -> dict[str, Array]:
        ids = np.frombuffer("\0".join(self.rows.ids).encode(), np.uint8)
        return {"ids": ids, "labels": self.rows.labels, "splits": self.rows.splits}

    def facts(self) -> dict[str, Any]:
        columns = [asdict(c) | {"mixes": list(c.mixes)} for c in self.columns.values()]
        return {"classes": self.rows.classes, "splits": list(SPLITS), "columns": columns}

    @classmethod
    def from_artifact(cls, manifest: Artifact) -> Self:
        arrays, facts = manifest.arrays, manifest.metadata
        ids = arrays["data.ids"].tobytes().decode().split("\0")
        labels, splits = arrays["data.labels"], arrays["data.splits"]
        columns = [ColumnInfo(**c | {"mixes": tuple(c["mixes"])}) for c in facts["columns"]]
        rows = Rows(ids, manifest.keys, labels, splits, facts["classes"])
        return cls(rows, {column.name: column for column in columns})

    def keys(self, column: ColumnInfo) -> Keys:
        """The key of each of `rows.copies(column.epochs)`."""
        if not column.mixes:
            return self.rows.keys
        rows, epochs = self.rows.copies(column.epochs)
        return column_keys(self.rows.keys[rows], column.mixes, self.rows.labels[rows], epochs)
