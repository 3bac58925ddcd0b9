"""A version: which rows a dataset has, and which step made each of its columns."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from tensorprep.storage.backend.scratch import counting, joined, picked, spans
from tensorprep.storage.format.ids import Ids
from tensorprep.storage.format.labels import Labels, Tags, as_stored, labels_at
from tensorprep.storage.format.table import NO_EPOCH, ROOT, SPLITS, Parentage, Table, copies_of
from tensorprep.storage.keys import KEY, Array, Implied, Keys, Positions, as_lines, digest, mix

ID_LENGTH = 12
_MOST_CELLS_HASHED = 2**31  # of multi-hot rows; hashing their zeros takes seconds by then

KeyedBy: TypeAlias = tuple[Literal["label", "epoch"], ...]  # what a key covers besides content


def column_keys(keys: Keys, keyed_by: KeyedBy, labels: Labels, epochs: Positions) -> Keys:
    """Return the keys of a column's values: row keys, mixed with what it is `keyed_by`."""

    def mixed(keys: Keys, labels: Labels, epochs: Positions) -> Keys:
        for what in keyed_by:
            if what == "label":
                keys = mix(keys, what, np.asarray(labels))
            else:
                keys, varied = keys.copy(), epochs != NO_EPOCH
                keys[varied] = mix(keys[varied], what, epochs[varied].astype("<i8"))
        return keys

    if not keyed_by:
        return keys
    size = labels.piece_rows if isinstance(labels, Tags) and "label" in keyed_by else None
    return joined(mixed(keys[rows], labels[rows], epochs[rows]) for rows in spans(len(keys), size))


@dataclass(frozen=True)
class ColumnInfo:
    """What a version records of one step's column."""

    name: str
    kind: str
    key: str
    input: str | None
    kept: bool
    view: bool  # its artifact holds a mean and std, to apply to its input's rows
    fitted: bool  # it has a state that was fitted to training rows
    keyed_by: KeyedBy
    epochs: int  # 0 unless it has a copy of the training rows for each epoch

    # The rest are stored only where they differ from their defaults.
    inputs: list[str] = field(default_factory=list)  # unless `input` says it all
    table: str = ROOT
    basis: str = ROOT
    listed: bool = False  # it reads as lists, even if all its rows have one shape
    rule: dict[str, Any] | None = None  # by which a filter drops rows
    named: list[str] = field(default_factory=list)  # the outputs that hold the names of classes

    def to_json(self) -> dict[str, Any]:
        """Return it as stored. Version ids hash this, so a new field is left out at its default."""
        same = ("name", "kind", "key", "input", "kept", "view", "fitted", "epochs")
        optional = ("inputs", "table", "basis", "listed", "rule", "named")
        stored = {name: getattr(self, name) for name in same} | {"mixes": list(self.keyed_by)}
        return stored | {name: value for name in optional if (value := getattr(self, name))}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        same = {name: value for name, value in stored.items() if name != "mixes"}
        return cls(**same, keyed_by=tuple(stored["mixes"]))


class Spare(NamedTuple):
    """Stored rows that no column shows, but that a rerun would otherwise compute again."""

    column: str
    step_key: str
    keys: Keys


Dropped: TypeAlias = dict[str, list[tuple[str, str]]]  # by filter, each row's id and the reason


@dataclass(frozen=True)
class Version:
    """The rows of a dataset, its tables of children and its columns, without any values."""

    rows: Table
    columns: dict[str, ColumnInfo]
    children: dict[str, Table] = field(default_factory=dict)  # each after its parent
    spare: list[Spare] = field(default_factory=list)
    dropped: Dropped = field(default_factory=dict)
    scanned: str | None = None  # a hash of all the source's rows, if there is a filter
    known_id: str | None = None

    @cached_property
    def id(self) -> str:
        """A hash of the rows and the columns.

        It covers no child's key, since those hash values that may differ by rounding.
        """
        if self.known_id:
            return self.known_id
        if not isinstance(labels := self.rows.labels, Tags):
            return self.hashed_with(labels)[:ID_LENGTH]
        if len(labels) * labels.width > _MOST_CELLS_HASHED:
            return self.hashed_with(*labels.arrays().values())[:ID_LENGTH]
        return self.hashed_with(labels.matrix)[:ID_LENGTH]

    def hashed_with(self, *labels: Array | Implied) -> str:
        """Hash all that the id covers, with the labels in the given form."""
        columns = [self.columns[name].to_json() for name in sorted(self.columns)]
        description = ["version", self.rows.classes, self.rows.labels.dtype.name, columns]
        description += [self.scanned] if self.scanned else []
        arrays = [self.rows.keys, self.rows.ids.joined(), *labels, self.rows.splits]
        for parentage in (self.children[name].parentage for name in sorted(self.children)):
            arrays += parentage[1:] if parentage else ()
        return digest(description, *arrays)

    def table(self, name: str) -> Table:
        return self.children[name] if name else self.rows

    def keys(self, column: ColumnInfo) -> Keys:
        """Return the key of each value that a column holds, in the order of `copies_of`."""
        table = self.table(column.table)
        if not column.keyed_by:
            return table.bases[column.basis]
        rows, epochs = copies_of(table.splits, column.epochs)
        keys, labels = picked(table.bases[column.basis], rows), labels_at(table.labels, rows)
        return column_keys(keys, column.keyed_by, labels, epochs)

    def ancestors(self, table: str, above: str) -> Positions:
        """For each row of `table`, return the position of its ancestor in the table `above`."""
        rows = counting(len(self.table(table)))
        while table != above and (parentage := self.table(table).parentage):
            table, rows = parentage.table, picked(parentage.rows, rows)
        return rows

    def part(self, rows: Positions, splits: Array | None = None, of: str = ROOT) -> "Version":
        """Return a version to read from, with only those rows `of` a table, and their children.

        They may get new `splits`.
        """
        tables, kept = {ROOT: self.rows, **self.children}, {of: rows}
        tables[of] = tables[of].take(rows)
        tables[of] = tables[of] if splits is None else replace(tables[of], splits=splits)
        for name, table in self.children.items():
            assert table.parentage
            if (above := table.parentage.table) in kept:
                kept[name] = np.flatnonzero(np.isin(table.parentage.rows, kept[above]))
                parents = table.parentage.take(kept[name])
                parents = parents._replace(rows=np.searchsorted(kept[above], parents.rows))
                its_splits = tables[above].splits[parents.rows]
                tables[name] = replace(table.take(kept[name]), parentage=parents, splits=its_splits)
        return replace(self, rows=tables.pop(ROOT), children=tables, known_id=self.id)

    def is_stored_as(self, other: "Version") -> bool:
        """Whether the other version has the same id, and the same keys that an id leaves out."""
        ours, theirs = (
            digest([*arrays], *arrays.values())
            for arrays in (self._optional_arrays(), other._optional_arrays())
        )
        return self.id == other.id and ours == theirs

    def arrays(self) -> dict[str, Array]:
        arrays = {"ids": self.rows.ids.joined(), **as_stored(self.rows.labels)}
        return arrays | {"splits": self.rows.splits} | self._optional_arrays()

    def metadata(self) -> dict[str, Any]:
        columns = [column.to_json() for column in self.columns.values()]
        metadata = {"classes": self.rows.classes, "splits": list(SPLITS), "columns": columns}
        tables = {name: t.parentage.table for name, t in self.children.items() if t.parentage}
        spare = [[each.column, each.step_key] for each in self.spare]
        optional = {"tables": tables, "spare": spare, "scanned": self.scanned}
        return metadata | {name: value for name, value in optional.items() if value}

    @classmethod
    def from_stored(
        cls,
        metadata: dict[str, Any],
        arrays: dict[str, Array],
        ids: Ids,
        labels: Labels,
        dropped: Dropped,
    ) -> Self:
        columns = columns_in(metadata)

        def keys(name: str) -> Keys:
            return arrays[name].reshape(-1).view(KEY)

        def bases(table: str) -> dict[str, Keys]:
            return {b: keys(f"bases.{b}") if b else root_keys for b in _bases(columns, table)}

        root_keys, labelling = keys("keys"), (labels, arrays["splits"], metadata["classes"])
        tables = {ROOT: Table(ids, root_keys, *labelling, bases(ROOT))}
        for name, parent in metadata.get("tables", {}).items():
            parentage = Parentage(parent, arrays[f"parents.{name}"], arrays[f"numbers.{name}"])
            child_keys = keys(f"bases.{columns[name].basis}")
            tables[name] = tables[parent].children(parentage, child_keys, bases(name))
        spare = [
            Spare(column, step_key, keys(f"spare.{number}"))
            for number, (column, step_key) in enumerate(metadata.get("spare", ()))
        ]
        rows, known = tables.pop(ROOT), (metadata.get("scanned"), metadata["key"])
        return cls(rows, columns, tables, spare, dropped, *known)

    def table_arrays(self, name: str) -> dict[str, Array]:
        """Return a table's bases and parents, as arrays with a line for each of its rows."""
        table = self.table(name)
        # A plan's lacks those of the steps that are hidden.
        bases = (basis for basis in _bases(self.columns, name) if basis and basis in table.bases)
        arrays: dict[str, Array] = {f"bases.{b}": as_lines(table.bases[b]) for b in bases}
        if parentage := table.parentage:
            arrays |= {f"parents.{name}": parentage.rows, f"numbers.{name}": parentage.numbers}
        return arrays

    def _optional_arrays(self) -> dict[str, Array]:
        """Return the arrays that only some versions have: bases, parents, spare keys, drops."""
        arrays = {f"spare.{number}": as_lines(each.keys) for number, each in enumerate(self.spare)}
        for name in (ROOT, *self.children):
            arrays |= self.table_arrays(name)
        if self.dropped:
            arrays["dropped"] = np.frombuffer(json.dumps(self.dropped).encode(), np.uint8)
        return arrays


def columns_in(metadata: dict[str, Any]) -> dict[str, ColumnInfo]:
    return {column["name"]: ColumnInfo.from_json(column) for column in metadata["columns"]}


def _bases(columns: dict[str, ColumnInfo], table: str) -> list[str]:
    return sorted({column.basis for column in columns.values() if column.table == table})
