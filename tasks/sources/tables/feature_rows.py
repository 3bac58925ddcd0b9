"""Key a table's rows by their features."""

import numpy as np

from tensorprep.storage.backend.scratch import block_bytes, spans
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import KEY, Keys, digest
from tensorprep.tasks.codecs.tables.matrix import Matrix
from tensorprep.tasks.core.samples import sample_keys
from tensorprep.tasks.sources.base.blocks import BlockMemo, Made
from tensorprep.tasks.sources.base.row_keys import keys_of_rows

_CHUNKS_IN_A_BLOCK = 4


def keys_of_features(matrix: Matrix, index: Index, name: str) -> Keys:
    """Return the key of each row. Amounts are parsed only in blocks whose keys are not known."""
    if not (file := matrix.file):
        size = max(block_bytes() // _CHUNKS_IN_A_BLOCK // matrix.row_bytes, 1)
        chunks = (matrix.rows(np.arange(at.start, at.stop)) for at in spans(len(matrix), size))
        return keys_of_rows(chunks, index, name).keys
    memo = BlockMemo(index, name, KEY)
    for block, start, end in zip(file.digests, file.edges, file.edges[1:], strict=False):
        others = (column[start:end] for column in matrix.columns if isinstance(column, np.ndarray))
        key, rows = digest([block, matrix.amounts], *others), np.arange(start, end)
        memo.add(key, None if key in memo else Made(sample_keys(matrix.rows(rows))))
    return memo.finish()
