"""Divide the missing rows into pieces, and find which pieces each one has to wait for."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import numpy as np

from tensorprep.storage.backend.scratch import by_page, picked, where
from tensorprep.storage.format.artifact import MAX_BYTES
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.locating import Entry, Located
from tensorprep.storage.joins import are_equal, find, repeats
from tensorprep.storage.keys import KEY_BYTES, Array, Keys, Positions, groups_of
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.task import Rows

MAX_PARTITIONS = 64  # keeps task runs in the hundreds, however large the data
_PER_SLOT = 8  # so that a cluster's workers end at about the same time


@dataclass(eq=False)
class Piece:
    """One step's share of a partition."""

    rows: Rows
    number: int = 1  # of its partition
    of: int = 1
    after: list["Piece"] = field(default_factory=list)  # they compute its inputs
    inputs: dict[str, list[Entry]] = field(default_factory=dict)  # those stored so far, by step key


def pieces(missing: list[Rows], slots: int, catalog: Catalog | None = None) -> list[Piece]:
    """Divide each step's `missing` rows into pieces, and order those partition by partition.

    That order takes a partition through all steps early. With the `catalog`, each piece is told
    where its stored inputs lie.
    """
    missing, numbers = list(filter(len, missing)), dict[Node, Array]()
    counts = {}
    for table in dict.fromkeys(rows.node.work.table for rows in missing):
        of_table = [rows for rows in missing if rows.node.work.table == table]
        number, counts[table] = _partitions(of_table, slots)
        numbers |= {rows.node: by_page(number, rows.positions) for rows in of_table}
    by_node = {rows.node: rows for rows in missing}
    made: dict[tuple[Node, int], Piece] = {}
    for rows in missing:
        node, partition_of = rows.node, numbers[rows.node]
        makers = {n: _makers(rows.keys(n), by_node[n], numbers[n]) for n in feeding(node, by_node)}
        stored = _stored_inputs(rows, catalog) if catalog else {}
        for at, chosen in _groups(partition_of):
            sources = ((n, np.unique(makers[n][chosen]).tolist()) for n in makers)
            after = [
                made[above, other] for above, others in sources for other in others if other >= 0
            ]
            inputs = {
                key: [found.entries[file] for file in np.unique(found.files[chosen]) if file >= 0]
                for key, found in stored.items()
            }
            made[node, at] = Piece(rows[chosen], at + 1, counts[node.work.table], after, inputs)
    return sorted(made.values(), key=lambda piece: piece.number / piece.of)


def feeding(node: Node, among: Container[Node]) -> list[Node]:
    """Return the nearest nodes of `among` on each way up from the node, stopping at stored rows."""

    @cache  # the ways may be far more than the nodes
    def nearest(below: Node) -> list[Node]:
        found = []
        for above in (given.node for given in below.inputs):
            if above in among:
                found.append(above)
            elif not above.stores_rows:
                found += nearest(above)
        return list(dict.fromkeys(found))

    return nearest(node)


def count_of(rows: int, size: int, slots: int) -> int:
    """Return the number of partitions for so many rows, with about `size` rows in each."""
    return min(math.ceil(rows / size), max(MAX_PARTITIONS, _PER_SLOT * slots))


def _stored_inputs(rows: Rows, catalog: Catalog) -> dict[str, Located]:
    above = (
        [] if rows.node.needs.rows == "pool" else [each.node for each in rows.node.stored_inputs]
    )
    return {node.key: catalog.locate(*node.address, rows.keys(node)) for node in above}


def _makers(wanted: Keys, made: Rows, numbers: Array) -> Array:
    """Return the partition that computes each wanted row, or -1."""
    if are_equal(wanted, keys := made.keys()):
        return numbers
    return by_page(lambda at: np.where(at < 0, -1, numbers[at]), find(wanted, keys))


def _groups(numbers: Array) -> Iterator[tuple[int, Array | slice]]:
    """Yield each partition's number with its rows, as a slice if they lie together."""
    if (numbers[1:] < numbers[:-1]).any():
        return ((int(numbers[rows[0]]), rows) for rows in groups_of(numbers))
    edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    return ((int(numbers[start]), slice(start, end)) for start, end in pairwise(edges))


def _partitions(missing: list[Rows], slots: int) -> tuple[Callable[[Positions], Array], int]:
    """Return a function from the table's rows to their partitions, and the number of those."""
    table = missing[0].table
    is_busy = np.zeros(len(table), bool)
    for rows in missing:
        is_busy[rows.positions] = True
    busy = where(is_busy)
    # Rows with equal content stay together, since one's input may be computed for the other.
    followers, leaders = (busy[at] for at in repeats(picked(table.keys, busy)))
    is_busy[followers] = False
    busy = where(is_busy) if len(followers) else busy
    asked = (node.needs.task_rows for rows in missing for node in (rows.node, rows.node.root))
    fitting = MAX_BYTES // (max(rows.node.row_bytes for rows in missing) + KEY_BYTES) or 1
    count = count_of(len(busy), min(filter(None, asked), default=fitting), slots)
    starts = busy[-(-np.arange(1, count) * len(busy) // count)]

    def numbers(rows: Positions) -> Array:
        rows, follows = rows.copy(), ~is_busy[rows]
        rows[follows] = leaders[np.searchsorted(followers, rows[follows])]
        return np.searchsorted(starts, rows, "right").astype(np.int32)

    return numbers, count
