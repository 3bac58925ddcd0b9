"""Join rows into groups of copies, and start from what an earlier search has found."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tensorprep.storage.format.state import State
from tensorprep.storage.joins import find
from tensorprep.storage.keys import Positions, as_lines
from tensorprep.tasks.core.operation import Compared, keys_in

_PAIRS_HELD = 2**20


class Groups:
    """The groups that chains of near pairs make of some rows.

    A row is `settled` if the earlier search had it, and its group has lost no row since. Two such
    rows need no comparing: they are in one group already, or else were found to differ.
    """

    def __init__(self, rows: Compared) -> None:
        self._keys, self._pairs, self._held = rows.keys, list[Positions](), 0
        self._numbers = first = find(rows.keys, rows.keys)
        self.is_repeat = first != np.arange(len(first))  # of an earlier row with the same key
        self.is_settled = np.zeros(len(first), bool)
        if rows.earlier and len(known := keys_in(rows.earlier)):
            places, groups = find(known, rows.keys), rows.earlier["first"]
            is_whole = ~np.isin(groups, groups[places < 0])
            self.is_settled[places[is_whole]] = True
            self.join(places[is_whole], places[groups[is_whole]])

    def join(self, rows: Positions, others: Positions) -> None:
        """Put each of the rows into one group with its partner among the others."""
        if len(rows):
            self._pairs.append(np.stack([rows, others]))
            self._held += len(rows)
        if self._held > _PAIRS_HELD:
            self.numbers()

    def numbers(self) -> Positions:
        """Return a number for each row that only the rows of its group share."""
        if self._pairs:
            ends, size = self._numbers[np.hstack(self._pairs)], len(self._numbers)
            edges = coo_array((np.ones(ends.shape[1], bool), ends), (size, size))
            self._numbers = connected_components(edges, directed=False)[1][self._numbers]
            self._pairs, self._held = [], 0
        return self._numbers

    def state(self) -> State:
        """Return each row's key, and the position of the first row in its group."""
        _, first, numbers = np.unique(self.numbers(), return_index=True, return_inverse=True)
        return State({"first": first[numbers], "rows": as_lines(self._keys)}, {})
