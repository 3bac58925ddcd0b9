"""Columns of plain decimal numbers, whose cells stay in their file until they are asked for."""

from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from tensorprep.storage.keys import Array, Positions


class Unparsed(Protocol):
    """The columns of amounts in one file, which is known block by block."""

    edges: Positions  # the first row of each block, and the number of rows
    digests: list[str]  # of all that decides each block's amounts

    def values(self, rows: Positions) -> Array:
        """Return the rows' amounts as a float64 matrix, with NaN for a missing one."""

    def texts(self, name: str, rows: slice) -> Any:
        """Return some of a column's cells, as a reader of the whole file would give them."""


@dataclass(frozen=True, eq=False)
class Amounts:
    """Stands for a column of texts that is sure to be read as numbers, and to be no id or counter.

    It is no Arrow array, so that code which does not know it fails, and does not misread it.
    """

    file: Unparsed
    name: str
    place: int  # among the file's amounts
    null_count: int
    type = pa.float64()

    def __len__(self) -> int:
        return int(self.file.edges[-1])

    def __getitem__(self, rows: slice) -> Any:
        return self.file.texts(self.name, slice(*rows.indices(len(self))[:2]))


def spelled_out(cells: Any) -> Any:
    """Return a column as an Arrow array. For amounts that takes a parse of their whole file."""
    return cells[:] if isinstance(cells, Amounts) else cells
