"""Find all pairs of vectors with a high cosine.

Each vector is summed up by its main directions and the length of the rest. Two such summaries have
at least the cosine of their vectors, so only the few pairs that pass there are compared in full.
"""

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.backend.scratch import Pile, joined, spans
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.tensors import Dense, to_numbers
from tensorprep.tasks.core.operation import Compared
from tensorprep.tasks.steps.dedupe.groups import Groups

_BLOCK_ROWS, _BLOCK_VALUES = 2048, 2**25
_DIRECTIONS = 47
_ROUNDING = 1e-5  # so that `similarity: 1` finds equal rows
_DOUBT = 1e-4  # float32 may be off by less than that, and differently in another block


class VectorSearch:
    """Groups near copies among vectors, which have to be added in the order of `rows`."""

    def __init__(self, step: str, similarity: float, rows: Compared) -> None:
        self._step, self._least, self._groups = step, similarity - _ROUNDING, Groups(rows)
        self._pile, self._shapes = Pile(), set[tuple[int, ...]]()

    def add(self, values: Dense) -> None:
        self._shapes.add(tuple(values.shape[1:]))
        if len(self._shapes) > 1:
            raise UsageError(f"The step '{self._step}' needs rows of one shape. Embed them first.")
        vectors = to_numbers(values).reshape(len(values), -1).astype(np.float64)
        is_blank = ~vectors.any(1, keepdims=True)  # such rows have no direction, but are equal
        vectors = np.hstack([vectors, is_blank])
        with np.errstate(invalid="ignore"):  # a row with NaN is near no other
            unit = np.nan_to_num(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
        self._pile.add(unit.astype(np.float32))

    def state(self) -> State:
        groups, vectors = self._groups, self._pile.array()
        size = min(max(_BLOCK_VALUES // vectors.shape[1], 1), _BLOCK_ROWS)
        is_new = ~groups.is_settled & ~groups.is_repeat
        # With the new rows first, each of their blocks meets itself and all blocks after it.
        order = np.concatenate([np.flatnonzero(is_new), np.flatnonzero(groups.is_settled)])
        summaries = _summaries(vectors, order, size) if is_new.any() else vectors
        for ours in spans(int(is_new.sum()), size):
            numbers = groups.numbers()
            for start in range(ours.start, len(order), size):
                theirs = slice(start, start + size)
                bounds = summaries[ours] @ summaries[theirs].T
                if (may_be_near := bounds.max(1) >= self._least - _DOUBT).any():
                    may_match = bounds[may_be_near].max(0) >= self._least - _DOUBT
                    self._compare(
                        vectors, order[ours][may_be_near], order[theirs][may_match], numbers
                    )
        return groups.state()

    def _compare(self, vectors: Array, rows: Positions, others: Positions, numbers: Array) -> None:
        ours, theirs = vectors[rows], vectors[others]
        cosines = ours @ theirs.T
        is_near = cosines >= self._least - _DOUBT
        left, right = np.nonzero(is_near & (numbers[rows, None] != numbers[others]))
        is_sure = cosines[left, right] >= self._least + _DOUBT
        for some in spans(len(doubtful := np.flatnonzero(~is_sure)), len(ours)):
            pairs = ours[left[doubtful[some]]].astype(np.float64) * theirs[right[doubtful[some]]]
            is_sure[doubtful[some]] = pairs.sum(1) >= self._least
        self._groups.join(rows[left[is_sure]], others[right[is_sure]])


def _summaries(vectors: Array, order: Positions, size: int) -> Array:
    """Return each vector's parts along the main directions, and then the length of the rest."""
    sample = vectors[:: -(-len(vectors) // size)]
    guess = sample[:_DIRECTIONS].T  # one round of power iteration; any basis gives a true bound
    basis = np.linalg.qr((sample.T @ (sample @ guess)).astype(np.float64))[0]

    def summary(rows: slice) -> Array:
        main = (block := vectors[order[rows]].astype(np.float64)) @ basis
        rest = np.square(block).sum(1) - np.square(main).sum(1)
        return np.column_stack([main, np.sqrt(rest.clip(0))]).astype(np.float32)

    return joined(map(summary, spans(len(order), size)))
