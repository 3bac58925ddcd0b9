"""Columns as short vectors, and the nearest neighbours among those."""

from collections.abc import Callable

import numpy as np
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from tensorprep.storage.keys import Array, Positions

_SAMPLE_VALUES = 2**23
_EXACT_ROWS = 10_000
_CELL_ROWS, _CELLS_PER_ROW = 500, 3


def spread_out(rows: int, most: int) -> Positions:
    """Return a seeded, sorted sample of at most `most` positions among `rows`."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


def reduced(read: Callable[[Positions], Array], rows: int, width: int) -> Array:
    """Project rows onto at most `width` principal components, reading a chunk at a time."""

    def flat(positions: Positions) -> Array:
        values = read(positions).reshape(len(positions), -1).astype(np.float32)
        return np.nan_to_num(values, posinf=0, neginf=0)

    full = flat(np.arange(1)).shape[1]
    chunk = min(max(_SAMPLE_VALUES // full, 2 * width), 8192)
    chunks = (flat(part) for part in np.array_split(np.arange(rows), -(-rows // chunk)))
    if full <= width or rows < 3:
        return np.concatenate(list(chunks))
    sample = flat(spread_out(rows, chunk))
    with np.errstate(invalid="ignore"):  # rows that are all alike have no variance to share out
        pca = PCA(min(width, len(sample)), random_state=0).fit(sample)
    return np.concatenate([pca.transform(values) for values in chunks])


def neighbours(vectors: Array, count: int) -> tuple[Array, Positions]:
    """Return the distances and the positions of each row's neighbours, nearest first.

    Above 10,000 rows the search is approximate.
    """
    count = min(count, len(vectors) - 1)
    if len(vectors) <= _EXACT_ROWS:
        return _exact(vectors, np.arange(len(vectors)), np.arange(len(vectors)), count)
    cells = MiniBatchKMeans(len(vectors) // _CELL_ROWS, n_init=1, max_iter=3, random_state=0)
    centres = NearestNeighbors(n_neighbors=_CELLS_PER_ROW).fit(cells.fit(vectors).cluster_centers_)
    nearest = centres.kneighbors(vectors, return_distance=False)
    distances, found = np.empty((len(vectors), count)), np.empty((len(vectors), count), np.int64)
    for cell in np.unique(nearest[:, 0]):
        members, near = (
            np.flatnonzero(nearest[:, 0] == cell),
            np.flatnonzero((nearest == cell).any(1)),
        )
        among = near if len(near) > count else np.arange(len(vectors))
        distances[members], found[members] = _exact(vectors, members, among, count)
    return distances, found


def _exact(
    vectors: Array, rows: Positions, among: Positions, count: int
) -> tuple[Array, Positions]:
    search = NearestNeighbors(n_neighbors=count + 1, algorithm="brute").fit(vectors[among])
    distances, found = search.kneighbors(vectors[rows])
    # A row need not be its own first neighbour, if it has twins.
    others = np.argsort(among[found] == rows[:, None], axis=1, kind="stable")[:, :count]
    return np.take_along_axis(distances, others, 1), among[np.take_along_axis(found, others, 1)]
