"""Mix parts by weight. An epoch's draws are a pure function of the seed and the epoch.

Each part is an endless stream of its rows, shuffled anew for each pass. An epoch takes the next
stretch of each stream, and spreads those evenly, so that any run of batches has the shares too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array, Positions, digest, groups_of, offsets_of, scramble
from tensorprep.tasks.loaders.ragged.bins import Bins
from tensorprep.tasks.loaders.ragged.units import (
    Buckets,
    Permutation,
    Pieces,
    Sequences,
    Unit,
    Units,
)
from tensorprep.tasks.loaders.spec import require_weights


class Weighted(NamedTuple):
    name: str
    share: float
    rows: Positions  # in the dataset


def weighted(mix: Mapping[str, float], parts: list[str], numbers: Positions) -> list[Weighted]:
    """Return the parts that have a weight. `numbers` has each row's position in `parts`."""
    require_weights(mix, parts)
    rows = dict(zip(parts, groups_of(numbers)[-len(parts) :], strict=True))
    names = sorted(name for name, weight in mix.items() if weight)
    total = sum(float(mix[name]) for name in names)
    return [Weighted(name, float(mix[name]) / total, rows[name]) for name in names]


@dataclass(frozen=True)
class Mix:
    """Chooses each epoch's rows."""

    parts: list[Weighted]
    seed: int
    shuffle: bool
    classes: Positions | None  # each row's, to draw a part's classes equally often
    turns: Positions | None  # each row's, if data that outgrows the cache is read in turns

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def settings(self) -> dict[str, Any]:
        """What a saved place in an epoch holds for."""
        settings: dict[str, Any] = {"shares": {p.name: round(p.share, 12) for p in self.parts}}
        settings |= {} if self.classes is None else {"balanced": True}
        return settings | ({} if self.turns is None else {"turns": digest("turns", self.turns)})

    def shares_of(self, total: int) -> list[tuple[Weighted, int]]:
        """Return each part with its whole share of so many rows or tokens."""
        counts = _apportioned(np.array([part.share for part in self.parts]), total)
        return [*zip(self.parts, counts.tolist(), strict=True)]

    def rows(self, epoch: int) -> Positions:
        """Return an epoch's rows, in order."""
        streams = [self._of_part(part, count, epoch) for part, count in self.shares_of(len(self))]
        return np.concatenate(streams)[self.interleaved([*map(np.ones_like, streams)], epoch)]

    def passes(self, rows: Positions, first: int, end: int, *names: object) -> Positions:
        """Return the rows once for each of some passes, each time in another order."""
        if not self.shuffle:
            return np.tile(rows, end - first)
        places = np.arange(first * len(rows), end * len(rows), dtype=np.uint64)
        keys = [scramble(places, "pass", self.seed, *names).reshape(-1, len(rows))]
        if self.turns is not None:
            turns = np.arange(first, end)[:, None] * (self.turns.max() + 1) + self.turns[rows]
            keys.append(scramble(turns.astype(np.uint64), "turn", self.seed, *names))
        return np.asarray(rows[np.lexsort(keys)].ravel())

    def interleaved(self, sizes: Sequence[Array], *names: object) -> Positions:
        """Return an order for the pieces of some streams, in which all streams keep pace."""
        times = []
        for number, own in enumerate(sizes):
            bits = scramble(np.arange(len(own), dtype=np.uint64), "mix", self.seed, number, *names)
            # At even steps, a framework that deals rows in turn would give each rank one part.
            within = (bits >> np.uint64(11)) / 2**53 if self.shuffle else 0.5
            times.append((own.cumsum() - own * within) / max(own.sum(), 1))
        return np.concatenate(times).argsort(kind="stable")

    def _of_part(self, part: Weighted, count: int, epoch: int) -> Positions:
        if self.classes is None:
            return self._stretch(part.rows, epoch * count, count, part.name)
        members = [part.rows[at] for at in groups_of(self.classes[part.rows])]
        # The classes take turns across epochs, so each gets its share even of a few draws.
        ends = np.array([epoch, epoch + 1])[:, None] * count
        starts, stops = (ends + np.arange(len(members))) // len(members)
        streams = [
            self._stretch(rows, start, stop - start, part.name, number)
            for number, (rows, start, stop) in enumerate(zip(members, starts, stops, strict=True))
        ]
        order = self.interleaved([*map(np.ones_like, streams)], epoch, part.name)
        return np.concatenate(streams)[order]

    def _stretch(self, rows: Positions, start: int, count: int, *names: object) -> Positions:
        first, end = start // len(rows), (start + count) // len(rows) + 1
        return self.passes(rows, first, end, *names)[start % len(rows) :][:count]


class MixedSequences(Sequences):
    """Packed sequences in which each part has its share of the tokens."""

    is_shuffled_already = True

    def __init__(self, mix: Mix, lengths: Positions, length: int) -> None:
        super().__init__(lengths, None, length)
        self._mix, self._tokens = mix, sum(int(lengths[part.rows].sum()) for part in mix.parts)
        self._count = -(-self._tokens // length)

    def _pieces(self, permutation: Permutation, epoch: int) -> Pieces:
        streams = []
        for part, count in self._mix.shares_of(self._tokens):
            size = max(int(self._lengths[part.rows].sum()), 1)
            first, start = divmod(epoch * count, size)
            rows = self._mix.passes(
                part.rows, first, first + (start + count) // size + 1, part.name
            )
            edges = offsets_of(self._lengths[rows])
            cut = edges.clip(start, start + count)  # a row at the end goes on in the next epoch
            streams.append(
                np.stack([rows, cut[:-1] - edges[:-1], np.diff(cut)])[:, np.diff(cut) > 0]
            )
        order = self._mix.interleaved([sizes for *_, sizes in streams], epoch)
        return Pieces(*np.hstack(streams)[:, order])


class MixedBins(Units):
    """Sequences of whole rows. Each is of one part, and each part has its share of the tokens."""

    is_shuffled_already = True

    def __init__(self, mix: Mix, lengths: Positions, length: int) -> None:
        self._mix, self._bins, weights = mix, list[Bins](), []
        for part in mix.parts:
            turns = None if mix.turns is None else mix.turns[part.rows]
            self._bins.append(bins := Bins(lengths[part.rows], turns, length))
            weights.append(part.share * len(bins) / max(lengths[part.rows].sum(), 1))
        self._counts = _at_least_one(np.array(weights), len(self))
        self.settings, self.turns = self._bins[0].settings, None

    def __len__(self) -> int:
        return sum(map(len, self._bins))

    def of_epoch(self, permutation: Permutation, epoch: int) -> Callable[[int], Unit]:
        draws = [epoch * count + np.arange(count) for count in self._counts.tolist()]
        order = self._mix.interleaved([*map(np.ones_like, draws)], epoch)
        parts = np.repeat(np.arange(len(draws)), [*map(len, draws)])[order]
        places, one_pass = np.concatenate(draws)[order], cache(self._one_pass)

        def sequence(number: int) -> Unit:
            part = int(parts[number])
            turn, place = divmod(int(places[number]), len(self._bins[part]))
            rows, spans = one_pass(part, turn)(place)
            return Unit(self._mix.parts[part].rows[rows], spans)

        return sequence

    def _one_pass(self, part: int, turn: int) -> Callable[[int], Unit]:
        """Return a part's sequences as one pass over it arranges and orders them."""
        mix, bins = self._mix, self._bins[part]

        def permutation(count: int, purpose: str) -> Positions:
            places = np.arange(count, dtype=np.uint64)
            names = purpose, mix.seed, mix.parts[part].name, turn
            return np.argsort(scramble(places, *names) if mix.shuffle else places)

        order, sequence = permutation(len(bins), "order"), bins.of_epoch(permutation, turn)
        if bins.turns is not None:
            order = order[bins.turns[order].argsort(kind="stable")]
        return lambda place: sequence(int(order[place]))


class MixedBuckets(Units):
    """Batches of like rows, in which each part has its share of the rows.

    Each draw is for a few neighbours in size, and takes them in turn from epoch to epoch. It is
    batched as the largest of them, so that every epoch has the same number of batches.
    """

    def __init__(
        self,
        mix: Mix,
        shapes: list[Positions],
        bucketed: Callable[[list[Positions], Positions | None], Buckets],
        *,
        one_shape: bool,
    ) -> None:
        turns = np.zeros(len(shapes[0]), np.int64) if mix.turns is None else mix.turns
        traits = np.column_stack([turns, sum(column.prod(1) for column in shapes), *shapes])
        ranks = np.unique(traits, axis=0, return_inverse=True)[1].ravel()
        rows, runs = list[Positions](), list[Array]()
        for part, count in mix.shares_of(len(mix)):
            shuffled = mix.passes(part.rows, 0, 1, part.name)
            rows.append(shuffled[ranks[shuffled].argsort(kind="stable")])
            sizes = np.unique_counts((ranks if one_shape else turns)[part.rows]).counts
            if count < len(sizes):
                raise UsageError(
                    f"The part '{part.name}' has {len(sizes):,} buckets, but only {count:,} rows "
                    "in an epoch of this mix. Raise its weight, or add `pad`, which batches rows "
                    "of like sizes."
                )
            runs.append(np.stack([sizes, _at_least_one(sizes, count)]))
        self._rows, (sizes, counts) = np.concatenate(rows), np.hstack(runs)
        # For each draw: the start, the size and the draws of its run, and its number among those.
        self._starts, self._sizes, self._counts = np.repeat(
            [offsets_of(sizes)[:-1], sizes, counts], counts, 1
        )
        self._numbers = np.arange(counts.sum()) - offsets_of(counts)[:-1].repeat(counts)
        first, last = self._places(0), self._places(self._sizes - 1)
        ordered = (column[self._rows] for column in shapes)
        largest = [np.maximum(np.maximum.reduceat(each, first), each[last]) for each in ordered]
        self._buckets = bucketed(largest, None if mix.turns is None else turns[self._rows[first]])
        self.settings, self.turns = self._buckets.settings, self._buckets.turns

    def __len__(self) -> int:
        return len(self._buckets)

    def of_epoch(self, permutation: Permutation, epoch: int) -> Callable[[int], Unit]:
        rows = self._rows[self._places(epoch * self._counts % self._sizes)]
        batch = self._buckets.of_epoch(permutation, epoch)
        return lambda number: Unit(rows[batch(number).rows])

    def _places(self, shifts: Positions | int) -> Positions:
        return np.asarray(self._starts + (self._numbers * self._sizes + shifts) // self._counts)


def _apportioned(weights: Array, total: int) -> Positions:
    """Return whole numbers that add up to `total`, each within 1 of its share."""
    exact = weights / weights.sum() * total
    counts = np.floor(exact).astype(np.int64)
    counts[(counts - exact).argsort(kind="stable")[: total - counts.sum()]] += 1
    return np.asarray(counts)


def _at_least_one(sizes: Array, total: int) -> Positions:
    """Share out some draws by size, but at least one each, so that none is left out for good."""
    if (counts := _apportioned(sizes, total)).all():
        return counts
    beyond = np.maximum(sizes * total / sizes.sum() - 1, 0) + np.finfo(float).tiny
    return 1 + _apportioned(beyond, total - len(sizes))
