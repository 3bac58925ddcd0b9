"""A version: which rows a dataset has, and which step made each of its columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from tensorprep.storage.format.artifact import Artifact
from tensorprep.storage.format.table import NO_EPOCH, SPLITS, Table
from tensorprep.storage.keys import Array, Keys, Positions, digest, mix

ID_LENGTH = 12

KeyedBy: TypeAlias = tuple[Literal["label", "epoch"], ...]  # what a key covers besides content


def column_keys(keys: Keys, keyed_by: KeyedBy, labels: Array, epochs: Positions) -> Keys:
    """The keys under which a column holds rows: content, and what else its steps have read."""
    for what in keyed_by:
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
    fitted: bool  # it has a state that was fitted to training rows
    keyed_by: KeyedBy
    epochs: int  # 0 unless it has a copy of the training rows for each epoch

    def to_json(self) -> dict[str, Any]:
        """Version ids hash this, so it must never gain or lose a name."""
        same = ("name", "kind", "key", "input", "kept", "view", "fitted", "epochs")
        return {name: getattr(self, name) for name in same} | {"mixes": list(self.keyed_by)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        same = {name: value for name, value in stored.items() if name != "mixes"}
        return cls(**same, keyed_by=tuple(stored["mixes"]))


@dataclass(frozen=True)
class Version:
    rows: Table
    columns: dict[str, ColumnInfo]

    @cached_property
    def id(self) -> str:
        columns = [self.columns[name].to_json() for name in sorted(self.columns)]
        description = ["version", self.rows.classes, self.rows.labels.dtype.name, columns]
        return digest(description, self.rows.keys, *self.arrays().values())[:ID_LENGTH]

    def arrays(self) -> dict[str, Array]:
        ids = np.frombuffer("\0".join(self.rows.ids).encode(), np.uint8)
        return {"ids": ids, "labels": self.rows.labels, "splits": self.rows.splits}

    def metadata(self) -> dict[str, Any]:
        columns = [column.to_json() for column in self.columns.values()]
        return {"classes": self.rows.classes, "splits": list(SPLITS), "columns": columns}

    @classmethod
    def from_artifact(cls, manifest: Artifact) -> Self:
        arrays, metadata = manifest.arrays, manifest.metadata
        ids = arrays["data.ids"].tobytes().decode().split("\0")
        labels, splits = arrays["data.labels"], arrays["data.splits"]
        columns = [ColumnInfo.from_json(column) for column in metadata["columns"]]
        rows = Table(ids, manifest.keys, labels, splits, metadata["classes"])
        return cls(rows, {column.name: column for column in columns})

    def keys(self, column: ColumnInfo) -> Keys:
        """The key of each of `rows.copies(column.epochs)`."""
        if not column.keyed_by:
            return self.rows.keys
        rows, epochs = self.rows.copies(column.epochs)
        return column_keys(self.rows.keys[rows], column.keyed_by, self.rows.labels[rows], epochs)
