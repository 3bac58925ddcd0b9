"""Compare all pairs of vectors, and join the near ones into groups."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State

_BLOCK = 2048
_ROUNDING = 1e-5  # so that `similarity: 1` finds equal rows


class Search:
    """Groups near copies. Its state has, for each row, the first row of that row's group.

    The rows have to be added in order of preference.
    """

    def __init__(self, step: str, similarity: float) -> None:
        self._step, self._least = step, similarity - _ROUNDING
        self._vectors, self._shapes = list[Tensor](), set[torch.Size]()

    def add(self, values: Tensor) -> None:
        self._shapes.add(values.shape[1:])
        if len(self._shapes) > 1:
            raise UsageError(f"The step '{self._step}' needs rows of one shape. Embed them first.")
        vectors = values.reshape(len(values), -1).float()
        is_blank = ~vectors.any(1, keepdim=True)  # such rows have no direction, but are equal
        self._vectors.append(normalize(torch.cat([vectors, is_blank], dim=1)))

    def state(self) -> State:
        vectors = torch.cat(self._vectors)
        self._vectors.clear()
        groups = np.arange(len(vectors))
        for start in range(0, len(vectors), _BLOCK):
            for other in range(0, start + 1, _BLOCK):
                cosines = vectors[start : start + _BLOCK] @ vectors[other : other + _BLOCK].T
                rows, partners = (cosines >= self._least).nonzero().numpy().T
                pairs = np.stack([groups[start + rows], groups[other + partners]])
                if (pairs := pairs[:, pairs[0] != pairs[1]]).size:
                    edges = coo_array((np.ones(pairs.shape[1], bool), pairs), (len(groups),) * 2)
                    groups = connected_components(edges, directed=False)[1][groups]
        _, first, numbers = np.unique(groups, return_index=True, return_inverse=True)
        return State({"first": torch.from_numpy(first[numbers])}, {})
