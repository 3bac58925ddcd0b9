"""A dataset of tokens that also gives packed sequences of them."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Positions, offsets_of
from tensorprep.storage.ragged import Ragged
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.ragged.shaping import Packed
from tensorprep.tasks.loaders.ragged.units import Unit, rows_of

IGNORED = -100  # a target that torch's and transformers' losses pass over


class PackedDataset(RowDataset):
    """A dataset of tokens that can also lay its rows end to end, in sequences of one length."""

    def pack(self, length: int, end_token: int | None) -> Positions:
        """Set the sequences' length, and return each row's length with its end token."""
        (column, *others), self._length, self._filler = self._columns, length, end_token or 0
        shapes = self.shapes(column) if column._is_ragged and not others else np.empty((0, 0))
        if shapes.shape[1] != 1 or "int" not in str(column.dtype) or self.transform:
            raise UsageError(
                "`pack` takes one column of tokens, such as a tokenise step's, and no `transform`."
            )
        self._stored = lengths = shapes[:, 0]
        if end_token is not None:
            last = column._rows.about("last")[column._copies(self._rows, 0)]
            lengths = lengths + (last != end_token)
        self.total_length = -(-int(lengths.sum()) // length)  # Accelerate counts samples by it
        self.collate = default_collate
        return np.asarray(lengths)

    def __getitems__(self, indices: Sequence[Any]) -> list[tuple[Any, Tensor]]:
        if not isinstance(indices[0], Unit):
            return super().__getitems__(indices)
        packed, targets = self._batch(indices)
        return [(Packed(*parts), labels) for *parts, labels in zip(*packed, targets, strict=True)]

    def _batch(self, draw: Any) -> list[Any]:
        rows, spans = rows_of(draw), np.concatenate([unit.spans for unit in draw])
        read = np.minimum(spans, self._stored[rows, None])
        tokens = self._columns[0]._take(self._rows[rows], int(self._epoch), read).values
        # Each sequence's segments, and after them its padding as one more.
        counts = np.array([len(unit.rows) for unit in draw])
        ends, sizes = np.cumsum(counts), np.diff(spans)[:, 0]
        padding = self._length - np.add.reduceat(sizes, ends - counts)
        numbers = np.arange(len(rows)) - np.repeat(ends - counts, counts) + 1
        sizes = np.insert(sizes, ends, padding)
        segments = np.repeat(np.insert(numbers, ends, 0), sizes)
        positions = np.arange(len(segments)) - np.repeat(offsets_of(sizes)[:-1], sizes)
        is_stored = positions < np.repeat(np.insert(np.diff(read)[:, 0], ends, 0), sizes)
        values = np.full(len(segments), self._filler)
        values[is_stored] = cast(Ragged, tokens).values.numpy()
        positions[segments == 0] = 0
        targets = np.where(positions == 0, IGNORED, values)
        *parts, labels = (
            torch.from_numpy(flat).view(len(draw), -1)
            for flat in (values, segments, positions, targets)
        )
        return [Packed(*parts), labels]
