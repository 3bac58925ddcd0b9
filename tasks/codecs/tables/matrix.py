"""The float64 values of a table's features, of which some may still lie in their file."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorprep.storage.keys import Array, Positions
from tensorprep.tasks.codecs.tables.formats.amounts import Amounts, Unparsed


@dataclass(frozen=True)
class Matrix:
    """Equally long columns. A category is a hash of its word, and NaN is missing."""

    columns: list[Array | Amounts]
    held: Array | None = None  # those that are arrays, if they lie side by side

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def row_bytes(self) -> int:
        return len(self.columns) * np.float64().itemsize

    @cached_property
    def file(self) -> Unparsed | None:
        """The file that has the amounts, if there are any."""
        return next((column.file for column in self.columns if isinstance(column, Amounts)), None)

    @cached_property
    def amounts(self) -> list[tuple[int, int]]:
        """The place of each column of amounts: here, and among those of its file."""
        return [(at, c.place) for at, c in enumerate(self.columns) if isinstance(c, Amounts)]

    def rows(self, rows: Positions) -> Array:
        """Return the values of some rows."""
        arrays = {at: c for at, c in enumerate(self.columns) if not isinstance(c, Amounts)}
        if self.held is None:
            parts = [column[rows, None] for column in arrays.values()]
        else:
            parts = [self.held[rows]]
        if not self.file:
            return np.ascontiguousarray(np.hstack(parts))
        places = {at: place for place, at in enumerate(arrays)}
        places |= {at: len(arrays) + place for at, place in self.amounts}
        order = [places[at] for at in range(len(self.columns))]
        return np.hstack([*parts, self.file.values(rows)]).take(order, axis=1)
