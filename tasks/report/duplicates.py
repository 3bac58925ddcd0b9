"""Groups of rows that are copies of each other, exactly or nearly."""

import re
from difflib import SequenceMatcher

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tensorprep.storage.joins import find
from tensorprep.storage.keys import Array, Keys, Positions
from tensorprep.tasks.report.samples import Samples
from tensorprep.tasks.report.vectors import neighbours, reduced

_SIDE = 16
_NEIGHBOURS = 8
# Distances between thumbnails of unit length.
_SURELY_A_COPY, _AT_MOST = 0.02, 0.25
_NEARER_THAN_OTHERS = 0.33
_LEAST_TEXT_MATCH = 0.95
_MAX_TEXT_DISTANCE = 0.5  # between embeddings of unit length
_MAX_TEXT_COMPARED = 1000


def duplicate_groups(
    keys: Keys, samples: Samples, near: tuple[Array, Positions] | None
) -> list[Positions]:
    """Return the positions in each group of copies. `near` has the neighbours of each embedding."""
    pairs = [np.stack([np.arange(len(keys)), find(keys, keys)])]
    if samples.are_pictures and len(keys) > 1:
        pairs.append(_picture_pairs(samples.small_pictures(_SIDE)))
    elif samples.are_texts and near:
        pairs.append(_text_pairs(samples, *near))
    edges = np.hstack(pairs)
    graph = coo_array((np.ones(edges.shape[1], bool), edges), (len(keys),) * 2)
    groups = connected_components(graph, directed=False)[1]
    members = np.flatnonzero(np.bincount(groups)[groups] > 1)
    members = members[np.argsort(groups[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(groups[members])) + 1) if len(members) else []


def _picture_pairs(small: Array) -> Positions:
    """Return the pairs of rows whose thumbnails show them to be copies.

    An embedding cannot tell a copy from a similar photo, but a thumbnail can. A copy has to be
    near, and much nearer than other rows are, since in a set of plain shapes all are near.
    """
    vectors = small.reshape(len(small), -1).astype(np.float32)
    vectors -= vectors.mean(1, keepdims=True)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors /= np.maximum(lengths, 1e-6)
    _, found = neighbours(reduced(vectors.__getitem__, len(vectors), 48), _NEIGHBOURS)
    distances = np.stack([np.linalg.norm(vectors - vectors[rank], axis=1) for rank in found.T], 1)
    usual = distances.max(1) if len(vectors) > _NEIGHBOURS else np.ones(len(vectors))
    limits = (_NEARER_THAN_OTHERS * np.minimum(usual[:, None], usual[found])).clip(
        _SURELY_A_COPY, _AT_MOST
    )
    has_content = lengths > np.sqrt(vectors.shape[1])  # blank pictures would all match
    rows, ranks = np.nonzero((distances <= limits) & has_content & has_content[found, 0])
    return np.stack([rows, found[rows, ranks]])


def _text_pairs(samples: Samples, distances: Array, found: Positions) -> Positions:
    """Return the pairs of neighbours that have the same words but for case, marks or a slip."""
    rows, ranks = np.nonzero(distances[:, :3] <= _MAX_TEXT_DISTANCE)
    pairs = np.unique(np.sort(np.stack([rows, found[rows, ranks]]), axis=0), axis=1)
    texts = (map(_words, samples.texts(side)) for side in pairs)
    return pairs[:, np.array([_are_alike(*both) for both in zip(*texts, strict=True)], bool)]


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text[:_MAX_TEXT_COMPARED].casefold()))


def _are_alike(one: str, other: str) -> bool:
    match = SequenceMatcher(None, one, other, autojunk=False)
    ratios = (match.real_quick_ratio, match.quick_ratio, match.ratio)  # the cheap bounds first
    return bool(one) and all(ratio() >= _LEAST_TEXT_MATCH for ratio in ratios)
