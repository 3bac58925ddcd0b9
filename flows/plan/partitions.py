"""Divide the missing rows into pieces, and find which pieces each one has to wait for."""

import math
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from tensorprep.storage.format.artifact import MAX_BYTES
from tensorprep.storage.keys import Keys, Positions, find, firsts, groups_of
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.task import Rows

_MAX_PARTITIONS = 64  # keeps task runs in the hundreds, however large the data
_PER_SLOT = 8  # so that a cluster's workers end at about the same time


@dataclass(eq=False)
class Piece:
    """One step's share of a partition."""

    rows: Rows
    number: int = 1  # of its partition
    of: int = 1
    after: list["Piece"] = field(default_factory=list)  # they compute its inputs


def pieces(missing: list[Rows], slots: int) -> list[Piece]:
    """`missing` has each step's rows. Partition by partition, so that each is soon through."""
    missing, numbers = list(filter(len, missing)), dict[Node, Positions]()
    counts = {}
    for table in dict.fromkeys(rows.node.work.table for rows in missing):
        own = [rows for rows in missing if rows.node.work.table == table]
        number, counts[table] = _partitions(own, slots)
        numbers |= {rows.node: number[rows.positions] for rows in own}
    by_node = {rows.node: rows for rows in missing}
    made: dict[tuple[Node, int], Piece] = {}
    for rows in missing:
        node, own_numbers = rows.node, numbers[rows.node]
        makers = {
            above: np.append(numbers[above], -1)[_among(rows.keys(above), by_node[above].keys())]
            for above in feeding(node, by_node)
        }
        for chosen in groups_of(own_numbers):
            at = int(own_numbers[chosen[0]])
            sources = ((n, np.unique(makers[n][chosen]).tolist()) for n in makers)
            after = [
                made[above, other] for above, others in sources for other in others if other >= 0
            ]
            made[node, at] = Piece(rows[chosen], at + 1, counts[node.work.table], after)
    return sorted(made.values(), key=lambda piece: piece.number / piece.of)


def feeding(node: Node, among: Container[Node]) -> list[Node]:
    """The nearest of those on each way up from the node, as far as stored rows."""
    found = []
    for above in (given.node for given in node.inputs):
        if above in among:
            found.append(above)
        elif not above.stores_rows:
            found += feeding(above, among)
    return list(dict.fromkeys(found))


def _among(wanted: Keys, held: Keys) -> Positions:
    return np.arange(len(held)) if wanted.tobytes() == held.tobytes() else find(wanted, held)


def _partitions(missing: list[Rows], slots: int) -> tuple[Positions, int]:
    """That of each row of their table, and how many there are."""
    # Rows with equal content stay together, since one's input may be computed for the other.
    keys = missing[0].table.keys
    leader = np.arange(len(keys)) if firsts(keys).all() else find(keys, keys)
    busy = np.zeros(len(keys), bool)
    for rows in missing:
        busy[leader[rows.positions]] = True
    asked = (node.needs.task_rows for rows in missing for node in (rows.node, rows.node.root))
    fitting = max(MAX_BYTES // max(rows.node.row_bytes for rows in missing), 1)
    size = min(filter(None, asked), default=fitting)
    count = min(math.ceil(busy.sum() / size), max(_MAX_PARTITIONS, _PER_SLOT * slots))
    return ((np.cumsum(busy) - 1) * count // busy.sum())[leader], count
