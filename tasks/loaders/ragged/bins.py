"""Pack whole rows into sequences by best fit, in another arrangement for each epoch.

The rows are fitted once, which fixes the number of sequences. An epoch then lets rows of one length
change places, and lets sequences trade rows wherever both still fit.
"""

from bisect import bisect_left, insort
from collections.abc import Callable

import numpy as np

from tensorprep.storage.keys import Positions, groups_of, offsets_of
from tensorprep.tasks.loaders.ragged.units import Permutation, Pieces, Unit, Units

_OFFERED = 4  # the rows that each of two sequences offers for a trade
_TRADES = (np.arange(2 ** (2 * _OFFERED))[:, None] >> np.arange(2 * _OFFERED) & 1).astype(float)
# Among many rows, those of one length are variety enough.
_MOST_ROUNDS, _MOST_TRADES = 16, 2**15


class Bins(Units):
    """Sequences of whole rows. Only a row that is longer than a sequence is cut."""

    def __init__(self, lengths: Positions, row_turns: Positions | None, length: int) -> None:
        self.settings, self._length = {"pack": length, "whole": True}, length
        counts = -(-lengths // length)
        rows = np.repeat(np.arange(len(lengths)), counts)
        starts = (np.arange(len(rows)) - offsets_of(counts)[rows]) * length
        self._pieces = Pieces(rows, starts, np.minimum(lengths[rows] - starts, length))
        turns = np.zeros_like(rows) if row_turns is None else row_turns[rows]
        self._homes, self._count = np.zeros_like(rows), 0  # each piece's sequence
        for members in groups_of(turns):
            self._homes[members] = self._count + _best_fit(self._pieces.sizes[members], length)
            self._count = int(self._homes[members].max()) + 1
        self._turns = np.zeros(self._count, np.int64)
        self._turns[self._homes] = turns
        self.turns = None if row_turns is None else self._turns

    def __len__(self) -> int:
        return self._count

    def of_epoch(self, permutation: Permutation, epoch: int) -> Callable[[int], Unit]:
        (rows, starts, sizes), homes = self._pieces, self._arranged(permutation)
        order = permutation(len(homes), "places")
        order, edges = order[homes[order].argsort(kind="stable")], offsets_of(np.bincount(homes))

        def sequence(number: int) -> Unit:
            held = order[edges[number] : edges[number + 1]]
            return Unit(rows[held], np.column_stack([starts[held], starts[held] + sizes[held]]))

        return sequence

    def _arranged(self, permutation: Permutation) -> Positions:
        """Return each piece's sequence in one epoch."""
        kinds = self._turns[self._homes] * (self._length + 1) + self._pieces.sizes
        shuffled, homes = permutation(len(kinds), "equals"), np.empty_like(self._homes)
        places = shuffled[kinds[shuffled].argsort(kind="stable")]
        homes[places] = self._homes[kinds.argsort(kind="stable")]
        rounds = min(_MOST_TRADES // max(len(self) // 2, 1), _MOST_ROUNDS) * (len(self) > 1)
        for turn in range(rounds):
            self._trade(homes, permutation, f"trade {turn}")
        return homes

    def _trade(self, homes: Positions, permutation: Permutation, purpose: str) -> None:
        """Pair the sequences off, and move some rows between the two of each pair."""
        order, counts = permutation(len(homes), purpose), np.bincount(homes)
        order, slots = order[homes[order].argsort(kind="stable")], np.arange(_OFFERED)
        is_offered = slots < counts[:, None]
        offers = order[(offsets_of(counts)[:-1, None] + slots) * is_offered]
        sizes, used = (
            self._pieces.sizes[offers] * is_offered,
            np.bincount(homes, self._pieces.sizes),
        )
        partners = permutation(len(self), f"partners in {purpose}")
        partners = partners[self._turns[partners].argsort(kind="stable")]
        one, other = partners[: len(self) // 2 * 2].reshape(-1, 2).T
        trades = _TRADES[permutation(len(_TRADES), f"choice in {purpose}")]
        gains = np.hstack([-sizes[one], sizes[other]]) @ trades.T
        ours, theirs = used[one, None] + gains, used[other, None] - gains
        fits = (np.minimum(ours, theirs) > 0) & (np.maximum(ours, theirs) <= self._length)
        moves = np.hstack([is_offered[one], is_offered[other]])
        fits &= (moves @ trades.T > 0) & (self._turns[one] == self._turns[other])[:, None]
        moves &= (trades[fits.argmax(1)] > 0) & fits.any(1)[:, None]
        targets = np.repeat(np.column_stack([other, one]), _OFFERED, 1)
        homes[np.hstack([offers[one], offers[other]])[moves]] = targets[moves]


def _best_fit(sizes: Positions, length: int) -> Positions:
    """Return each piece's sequence. From the longest down, each takes the least room it fits in."""
    homes, count = np.empty_like(sizes), 0
    rooms, with_room = list[int](), dict[int, list[int]]()  # the distinct rooms, and who has each
    order = np.argsort(-sizes, kind="stable")
    for piece, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (at := bisect_left(rooms, size)) == len(rooms):
            room, home, count = length, count, count + 1
        else:
            home = with_room[room := rooms[at]].pop()
            if not with_room[room]:
                del with_room[room], rooms[at]
        homes[piece] = home
        if room - size not in with_room:
            insort(rooms, room - size)
        with_room.setdefault(room - size, []).append(home)
    return homes
