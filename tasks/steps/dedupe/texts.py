"""Find the pairs of texts that share most of their word 5-grams.

Two texts are copies if their signatures agree in a whole band, and their exact Jaccard index is
high enough. Neither test looks at other rows, so an earlier search's groups still hold.
"""

from collections.abc import Iterator
from itertools import combinations, pairwise

import numpy as np
from scipy.sparse import csr_array

from tensorprep.storage.backend.scratch import Pile, spans
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array, Positions, offsets_of
from tensorprep.tasks.core.operation import Compared
from tensorprep.tasks.steps.dedupe.groups import Groups
from tensorprep.tasks.steps.dedupe.minhash import SLOTS, shingles_of

_MISSED = 0.004  # at most, of the pairs right at the threshold; far fewer of those above
_WIDEST_BAND = 8  # bytes, which make one number
_FEW = 8  # rows in a bucket, up to which all its pairs are tried
_SIEVE = 2**20
_TEXTS_AT_ONCE = 256
_BLOCK_ROWS, _BLOCK_VALUES, _COMMON = 1024, 2**24, 32
_ROUNDING = 1e-9


class TextSearch:
    """Groups near copies among texts, whose signatures have to be added in the order of `rows`."""

    def __init__(self, step: str, jaccard: float, rows: Compared) -> None:
        self._step, self._read, self._least = step, rows.read_above, jaccard - _ROUNDING
        self._groups, self._signatures = Groups(rows), Pile()
        self._unlike = np.empty(0, np.int64)  # pairs that were checked, each as one number

    def add(self, values: Array) -> None:
        self._signatures.add(values)

    def state(self) -> State:
        signatures, width = self._signatures.array(), _band_width(self._least)
        is_distinct = ~self._groups.is_repeat
        new = np.flatnonzero(is_distinct & ~self._groups.is_settled)
        for start in range(0, SLOTS - width + 1, width) if len(new) else ():
            buckets = _band(signatures, start, width)
            # Only a bucket with a new row can join any groups, and its last bits sift out most.
            has_new, last_bits = np.zeros(_SIEVE, bool), buckets.astype(np.uint32) & (_SIEVE - 1)
            has_new[last_bits[new]] = True
            rows = np.flatnonzero(has_new[last_bits] & is_distinct)
            self._search(rows, buckets[rows])
        return self._groups.state()

    def _search(self, rows: Positions, buckets: Array) -> None:
        """Compare the rows that share a bucket."""
        order = np.argsort(buckets)
        rows, buckets = rows[order], buckets[order]
        starts = np.flatnonzero(np.append(True, buckets[1:] != buckets[:-1]))
        sizes, numbers = np.diff(starts, append=len(rows)), self._groups.numbers()[rows]
        is_open = np.minimum.reduceat(numbers, starts) < np.maximum.reduceat(numbers, starts)
        is_open &= ~np.logical_and.reduceat(self._groups.is_settled[rows], starts)
        few, few_sizes = starts[is_open & (sizes <= _FEW)], sizes[is_open & (sizes <= _FEW)]
        pairs = [few[few_sizes > two] + [[one], [two]] for one, two in combinations(range(_FEW), 2)]
        self._check_pairs(np.sort(rows[np.hstack(pairs)], axis=0))
        for start, size in np.column_stack([starts, sizes])[is_open & (sizes > _FEW)].tolist():
            self._check_crowd(rows[start : start + size])

    def _check_pairs(self, pairs: Positions) -> None:
        numbers, is_settled = self._groups.numbers(), self._groups.is_settled
        codes = pairs[0] * len(numbers) + pairs[1]
        is_due = (numbers[pairs[0]] != numbers[pairs[1]]) & ~is_settled[pairs].all(0)
        codes = np.setdiff1d(codes[is_due], self._unlike)
        is_near = np.zeros(len(codes), bool)
        for some in spans(len(codes), _TEXTS_AT_ONCE):
            rows, places = np.unique(np.divmod(codes[some], len(numbers)), return_inverse=True)
            sets = [*self._sets(rows)]
            for at, (one, other) in enumerate(places.reshape(2, -1).T.tolist(), some.start):
                shared = len(np.intersect1d(sets[one], sets[other], assume_unique=True))
                is_near[at] = self._is_near(shared, len(sets[one]) + len(sets[other]))
        self._groups.join(*np.divmod(codes[is_near], len(numbers)))
        self._unlike = np.concatenate([self._unlike, codes[~is_near]])

    def _check_crowd(self, rows: Positions) -> None:
        """Compare many rows, such as those of one boilerplate, by products of their sets."""
        rows = rows[self._groups.is_settled[rows].argsort(kind="stable")]
        sets = [*self._sets(rows)]
        sizes = np.array([*map(len, sets)])
        _, columns, counts = np.unique(
            np.concatenate(sets), return_inverse=True, return_counts=True
        )
        matrix = csr_array((np.ones(len(columns), np.float32), columns, offsets_of(sizes)))
        # A text with too many 5-grams of its own has no copy here.
        may_match = matrix @ (counts > 1) >= self._least * sizes
        rows, sizes, matrix = rows[may_match], sizes[may_match], matrix[may_match]
        is_common = counts > max(len(rows) // _COMMON, 1)  # a dense product is faster for those
        common, rare = matrix[:, is_common], matrix[:, ~is_common & (counts > 1)]
        size = int(np.clip(_BLOCK_VALUES // max(common.shape[1], 1), 1, _BLOCK_ROWS))
        numbers = self._groups.numbers()[rows]
        for ours in spans(int((~self._groups.is_settled[rows]).sum()), size):
            dense = common[ours].toarray()
            for theirs in (
                slice(start, start + size) for start in range(ours.start, len(rows), size)
            ):
                if not (is_apart := numbers[ours, None] != numbers[theirs]).any():
                    continue
                shared = (
                    dense @ common[theirs].toarray().T + (rare[ours] @ rare[theirs].T).toarray()
                )
                is_near = is_apart & self._is_near(shared, sizes[ours, None] + sizes[theirs])
                left, right = np.nonzero(is_near)
                self._groups.join(rows[ours][left], rows[theirs][right])
            if len(rows) > size:
                numbers = self._groups.numbers()[rows]

    def _sets(self, rows: Positions) -> Iterator[Array]:
        """Yield the distinct 5-grams of each row's text."""
        for some in spans(len(rows), _TEXTS_AT_ONCE):
            hashes, offsets = shingles_of(self._step, self._read(rows[some]).values)
            yield from (np.unique(hashes[start:end]) for start, end in pairwise(offsets))

    def _is_near(self, shared: Array | int, sizes: Array | int) -> Array:
        """Return whether two sets are copies, given what they share and the sum of their sizes."""
        return np.asarray(shared >= self._least * (sizes - shared))


def _band(signatures: Array, start: int, width: int) -> Array:
    """Return some bytes of each signature as one number."""
    first = min(start, SLOTS - _WIDEST_BAND)
    numbers = signatures[:, first : first + _WIDEST_BAND].view("<u8")[:, 0]
    return np.asarray((numbers >> 8 * (start - first)) & (2 ** (8 * width) - 1))


def _band_width(jaccard: float) -> int:
    """Return the widest band at which few pairs with that index agree in no band."""
    widths = range(_WIDEST_BAND, 1, -1)
    return next(w for w in widths if (1 - jaccard**w) ** (SLOTS // w) <= _MISSED)
