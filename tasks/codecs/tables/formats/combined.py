"""The tables of one or more files, as one."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    RawTable,
    as_text,
    chunks_of,
    is_list,
    is_text,
)
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.remarks import UnclearError

_TRUTHS = ("true", "false")


class Combined:
    def __init__(self, tables: Sequence[RawTable]) -> None:
        self.tables = [table for table in tables if len(table)] or list(tables[:1])
        for doubt in (doubt for table in tables for doubt in table.doubts):
            raise UnclearError(doubt)  # nothing can be said of cells that may be misread
        self.lengths = [len(table) for table in self.tables]
        self.names = list(dict.fromkeys(name for t in self.tables for name in t.columns))
        self.problems: dict[int, str] = {}  # the reason for each rejected row
        self.counters: dict[str, Array] = {}  # the features that may just count the rows
        self.notes = [note for table in tables for note in table.notes]
        self.warnings = [warning for table in tables for warning in table.warnings]

    def __len__(self) -> int:
        return sum(self.lengths)

    def find(self, setting: str, title: str) -> str:
        """The name of the column that a setting names."""
        if (name := column_name(title)) not in self.names:
            raise UsageError(
                f"{self.tables[0].name} has no column '{title}' for `{setting}`. "
                + suggest(name, self.names)
            )
        return name

    def cells(self, name: str, *, everywhere: bool = True) -> Cells:
        """Unless the column must be `everywhere`, the files that lack it give empty cells."""
        parts = [table.columns.get(name) for table in self.tables]
        present = [part for part in parts if part is not None]
        if everywhere and len(present) < len(parts):
            lacking = next(table for table in self.tables if name not in table.columns)
            raise UsageError(
                f"{lacking.name} lacks the column '{name}', which other files have. "
                f"Add it, list the file in `ignore:`, or set `columns: {{{name}: ignore}}`."
            )
        kinds = {part.type for part in present}
        if len(kinds) > 1 and any(map(is_list, present)):
            raise UsageError(f"The column '{name}' differs in type between files. Make it one.")
        kind = kinds.pop() if len(kinds) == 1 else pa.string()
        chunks: list[Cells] = []
        for part, length in zip(parts, self.lengths, strict=True):
            part = pa.nulls(length, kind) if part is None else part
            part = part if part.type == kind else as_text(part).cast(kind)
            chunks += getattr(part, "chunks", [part])
        return _one_spelling_of_truth(pa.chunked_array(chunks, kind))

    def texts(self, name: str) -> Iterator[str]:
        """A column's cells as they are written, with "" for an empty one."""
        for table in self.tables:
            cells = as_text(table.written.get(name, table.columns[name]))
            yield from (text or "" for chunk in chunks_of(cells) for text in chunk.to_pylist())

    def place(self, row: int) -> str:
        """Where a row stands, for a message."""
        file = int(self.files[row])
        table = self.tables[file]
        return f"{table.name}, line {table.lines[row - sum(self.lengths[:file])]}"

    def reject(self, rows: Array, reason: str) -> None:
        for row in np.flatnonzero(rows).tolist():
            self.problems.setdefault(row, reason)

    @cached_property
    def files(self) -> Array:
        """Each row's position in `tables`."""
        return np.repeat(np.arange(len(self.tables)), self.lengths)


def _one_spelling_of_truth(cells: Cells) -> Cells:
    """A spreadsheet writes TRUE, Python True, and JSON true."""
    if not is_text(cells) or not any(str(w).lower() in _TRUTHS for w in cells[:100].to_pylist()):
        return cells
    spellings = [word for word in pc.unique(cells).to_pylist() if str(word).lower() in _TRUTHS]
    if len({word.lower() for word in spellings}) == len(spellings):
        return cells
    return pc.if_else(pc.is_in(cells, pa.array(spellings)), pc.utf8_lower(cells), cells)
