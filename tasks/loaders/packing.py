"""A dataset of tokens that also gives packed sequences of them."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from tensorprep.errors import UsageError, counted
from tensorprep.storage.keys import Positions, offsets_of
from tensorprep.storage.ragged import Ragged
from tensorprep.tasks.core.tokens import IGNORED, are_labelled, are_labels
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.ragged.shaping import Packed
from tensorprep.tasks.loaders.ragged.units import Unit, rows_of


class PackedDataset(RowDataset):
    """A dataset of tokens, perhaps with labels, that can also lay its rows into sequences."""

    total_length: int  # the number of sequences, by which Accelerate counts samples

    @property
    def has_labels(self) -> bool:
        """Whether its rows are tokens with their own labels, as those of `chat` are."""
        return len(self._named) == 2 and any(are_labels(n, self._named) for n in self._named)

    def pack(self, length: int, end_token: int | None) -> Positions:
        """Set the sequences' length, and return each row's length with any added end token."""
        self._length, self._filler = length, end_token or 0
        names = sorted(self._named, key=lambda name: are_labels(name, self._named))
        column, *others = self._packed = [self._named[name] for name in names]
        is_plain = column._is_ragged and (self.has_labels or not others)
        shapes = self.shapes(column) if is_plain else np.empty((0, 0))
        if shapes.shape[1] != 1 or "int" not in str(column.dtype) or self.transform:
            raise UsageError(
                "`pack` takes one column of tokens, such as a tokenise step's, or a chat step's "
                f"single conversations, and no `transform`. It got '{column.name}'; name another "
                "`column`."
            )
        if not self.has_labels and are_labelled(column.name, column._siblings):
            raise UsageError(
                f"Packed without its labels, all of '{column.name}' would be learnt. Name the "
                f"whole step, '{column.name.partition('.')[0]}'."
            )
        self._stored = lengths = shapes[:, 0]
        if self.has_labels and (too_long := int((lengths > length).sum())):
            raise UsageError(
                f"`pack` keeps conversations whole, but {counted(too_long, 'row')} "
                f"of '{column.name}' would not fit {length:,} tokens. Raise `pack` to "
                f"{lengths.max()}, or give the step `max_tokens: {length}`."
            )
        if end_token is not None and not self.has_labels:
            last = column._rows.about("last")[column._copies(self._rows, 0)]
            lengths = lengths + (last != end_token)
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
        stored = [c._take(self._rows[rows], int(self._epoch), read).values for c in self._packed]
        # Each sequence's segments, and after them its padding as one more.
        counts = np.array([len(unit.rows) for unit in draw])
        ends, sizes = np.cumsum(counts), np.diff(spans)[:, 0]
        padding = self._length - np.add.reduceat(sizes, ends - counts)
        numbers = np.arange(len(rows)) - np.repeat(ends - counts, counts) + 1
        sizes = np.insert(sizes, ends, padding)
        segments = np.repeat(np.insert(numbers, ends, 0), sizes)
        positions = np.arange(len(segments)) - np.repeat(offsets_of(sizes)[:-1], sizes)
        is_stored = positions < np.repeat(np.insert(np.diff(read)[:, 0], ends, 0), sizes)
        values, targets = np.full((2, len(segments)), self._filler)
        values[is_stored], targets[is_stored] = (
            cast(Ragged, stored[n]).values.numpy() for n in (0, -1)
        )
        positions[segments == 0] = 0
        targets[positions == 0] = IGNORED
        *parts, labels = (
            torch.from_numpy(flat).view(len(draw), -1)
            for flat in (values, segments, positions, targets)
        )
        return [Packed(*parts), labels]
