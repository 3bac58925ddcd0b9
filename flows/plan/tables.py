"""A plan's tables, as its steps make them and drop rows from them."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.backend.scratch import by_page, filled, picked, where
from tensorprep.storage.format.table import NO_EPOCH, ROOT, Parentage, Table, copies_of
from tensorprep.storage.format.version import column_keys
from tensorprep.storage.keys import KeyLists, Keys, Positions, combined, offsets_of
from tensorprep.tasks.core.node import Keying, Node
from tensorprep.tasks.core.task import Rows


class Tables:
    def __init__(self, source: Table, positions: Positions) -> None:
        keys: dict[str, Any] = {"bases": dict(source.bases), "unrevised": dict(source.unrevised)}
        self._tables = {ROOT: replace(source, **keys, members={}, traces={})}
        self._is_left = {ROOT: np.ones(len(source), bool)}
        self._unknown: set[str] = set()
        self._left = {ROOT: positions}

    def __getitem__(self, name: str) -> Table:
        return self._tables[name]

    def hide(self, name: str) -> None:
        """Note that the table's rows depend on work that is not yet done."""
        self._unknown.add(name)

    def are_known(self, rows: Keying) -> bool:
        return self._unknown.isdisjoint(rows.tables)

    def left(self, name: str) -> Positions:
        """Return the table's rows that nothing has dropped so far."""
        if name not in self._left:
            self._left[name] = where(self.is_left(name))
        return self._left[name]

    def is_left(self, name: str) -> NDArray[np.bool_]:
        if not (parentage := self._tables[name].parentage):
            return self._is_left[name]
        return np.asarray(self._is_left[name] & self.is_left(parentage.table)[parentage.rows])

    def drop(self, name: str, rows: Positions) -> None:
        if len(rows):
            self._is_left[name][rows], self._left = False, {}

    def rows(self, node: Node) -> Rows:
        """Return the rows that the node has to hold. A training row comes once for each epoch."""
        table, left = self._tables[node.work.table], self.left(node.work.table)
        if not node.epochs:
            return Rows(node, table, left, filled(len(left), NO_EPOCH))
        copies, epochs = copies_of(table.splits[left], node.epochs)
        return Rows(node, table, left[copies], epochs)

    def add_keys(self, node: Node) -> None:
        """Give the node's table its basis, and those of its inputs."""
        work, table = node.work, self._tables[node.work.table]
        if node.needs.rows == "pool":
            table.members[work.basis] = self._members(node.inputs[0].node)
            table.bases[work.basis] = table.members[work.basis].digests()
        for above in node.aligned[1:]:
            self._inherit(work.table, above.result.basis)
        if len(node.bases) > 1:
            parts = (table.bases[basis] for basis in node.bases)
            table.bases[node.input_basis] = by_page(_combined, *parts)
            if any(above.is_traced for above in node.aligned):  # files change no row's seeds
                contents = map(table.contents, node.bases)
                table.unrevised[node.input_basis] = by_page(_combined, *contents)

    def add_traces(self, node: Node, keys: Keys, texts: list[str]) -> None:
        """Key a step's rows by the files that they read, too."""
        table, basis = self._tables[node.work.table], node.work.basis
        table.bases[basis], table.traces[basis] = keys, texts
        table.unrevised[basis] = table.contents(node.input_basis)

    def add_children(self, parents: Rows, lists: KeyLists) -> None:
        node, counts = parents.node, lists.counts
        numbers = np.arange(len(lists.keys)) - np.repeat(lists.offsets[:-1], counts)
        parentage = Parentage(node.work.table, np.repeat(parents.positions, counts), numbers)
        bases = {node.result.basis: lists.keys}
        self._tables[node.name] = parents.table.children(parentage, lists.keys, bases)
        self._is_left[node.name] = np.ones(len(lists.keys), bool)

    def kept(self) -> dict[str, Table]:
        """Return each table without its dropped rows."""
        kept = {}
        for name, table in self._tables.items():
            left = self.left(name)
            kept[name] = table = table if len(left) == len(table) else table.take(left)
            if parentage := table.parentage:
                rows = np.searchsorted(self.left(parentage.table), parentage.rows)
                kept[name] = replace(table, parentage=parentage._replace(rows=rows))
        return kept

    def _members(self, node: Node) -> KeyLists:
        """Return the keys under which the node holds each parent's children."""
        table, left = self._tables[node.result.table], self.left(node.result.table)
        assert table.parentage
        parents = len(self._tables[table.parentage.table])
        counts = np.bincount(table.parentage.rows[left], minlength=parents)
        keys, epochs = table.bases[node.result.basis][left], np.full(len(left), NO_EPOCH)
        keys = column_keys(keys, node.result.keyed_by, table.labels[left], epochs)
        return KeyLists(keys, offsets_of(counts))

    def _inherit(self, name: str, basis: str) -> None:
        table = self._tables[name]
        if basis not in table.bases and (parentage := table.parentage):
            self._inherit(parentage.table, basis)
            parent = self._tables[parentage.table]
            table.bases[basis] = picked(parent.bases[basis], parentage.rows)
            if basis in parent.unrevised:
                table.unrevised[basis] = picked(parent.unrevised[basis], parentage.rows)


def _combined(*parts: Keys) -> Keys:
    return combined(parts)
