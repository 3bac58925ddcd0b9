"""The tables of one or more files, as one."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.records import as_json
from tensorprep.tasks.codecs.tables.formats.amounts import Amounts, spelled_out
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    RawTable,
    as_text,
    chunks_of,
    is_text,
)
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.remarks import UnclearError

_TRUTHS = ("true", "false")
_PARTS_OFFERED = 4


class Combined:
    """The rows of all tables in turn, with what has been found out about them."""

    def __init__(self, tables: Sequence[RawTable], files: Sequence[File] = ()) -> None:
        self.tables = [table for table in tables if len(table)] or list(tables[:1])
        by_id = {file.id: file for file in files}
        self.parts = [by_id[table.name] for table in self.tables if files]  # none in memory
        for doubt in (doubt for table in tables for doubt in table.doubts):
            raise UnclearError(doubt)  # nothing can be said of cells that may be misread
        self.lengths = [len(table) for table in self.tables]
        self.names = list(dict.fromkeys(name for t in self.tables for name in t.columns))
        self.embedded = {  # the kind of each column of files, by the first file that there is
            name: next(filter(None, (table.embedded.get(name) for table in self.tables)), None)
            for name in self.tables[0].embedded
        }
        self.entered = {name for table in self.tables for name in table.entered}
        self.problems: dict[int, str] = {}  # the reason for each rejected row
        self.counters: dict[str, Array] = {}  # the features that may just count the rows
        self.notes = [note for table in tables for note in table.notes]
        self.warnings = [warning for table in tables for warning in table.warnings]

    def __len__(self) -> int:
        return sum(self.lengths)

    def find(self, setting: str, title: str) -> str:
        """Return the name of the column that a setting names."""
        if (name := column_name(title)) not in self.names:
            raise UsageError(
                f"{self.tables[0].name} has no column '{title}' for `{setting}`. "
                + suggest(name, [*self.names, *self._dotted_names(name.partition(".")[0])])
            )
        return name

    def find_plain(self, setting: str, title: str) -> str:
        """Return what `find` does, for a setting that needs one word or number in each row."""
        if not self.is_nested(name := self.find(setting, title)):
            return name
        readings: dict[str, dict[str, Any]] = {}
        for part in self._dotted_names(name)[:_PARTS_OFFERED]:
            field = setting.removeprefix("fields: ")
            named = {setting: part} if field == setting else {"fields": {field: part}}
            readings[f"Read only its '{part.partition('.')[2]}'."] = named
        if setting == "text":
            readings[f"Read each whole record, and remove `{setting}:`."] = {"fields": {name: None}}
        elif readings and setting.startswith("fields: "):
            whole = {setting.removeprefix("fields: "): {"column": name, "as": "record"}}
            readings["Read all of it, for a step of your own to take apart."] = {"fields": whole}
        evidence = f"The column '{name}' holds lists or objects, but `{setting}` takes one value."
        if not readings:
            raise UsageError(f"{evidence} Name a part of it, with dots as in `{name}.0`.")
        raise UnclearError((evidence, readings))

    def is_nested(self, name: str) -> bool:
        return any(name in t.columns and t.columns[name].type.num_fields for t in self.tables)

    def _dotted_names(self, name: str) -> list[str]:
        """Return the dotted names of the words and numbers in a column's first record."""

        def leaves(value: Any, path: str) -> Iterator[str]:
            if isinstance(value, dict | list):
                for key in value if isinstance(value, dict) else range(len(value)):
                    yield from leaves(value[key], f"{path}.{key}")
            elif value is not None and path != name:
                yield path

        with suppress(UsageError, StopIteration, RecursionError):
            table = next(table for table in self.tables if name in table.columns)
            return [*leaves(json.loads(next(filter(None, records_of(table, name)))), name)]
        return []

    @property
    def amounts(self) -> dict[str, Amounts]:
        """The columns whose numbers can be had without their cells. Only a lone table has any."""
        return {
            n: cells for n, cells in self.tables[0].columns.items() if isinstance(cells, Amounts)
        }

    def cells(self, name: str, *, everywhere: bool = True) -> Cells:
        """Return a column. Unless it must be `everywhere`, files that lack it give empty cells."""
        parts = [spelled_out(table.columns.get(name)) for table in self.tables]
        present = [part for part in parts if part is not None]
        if everywhere:
            self.require_everywhere(name)
        kinds = {part.type for part in present}
        if len(kinds) > 1 and self.is_nested(name):
            raise UsageError(f"The column '{name}' differs in type between files. Make it one.")
        kind = kinds.pop() if len(kinds) == 1 else pa.string()
        chunks: list[Cells] = []
        for part, length in zip(parts, self.lengths, strict=True):
            part = pa.nulls(length, kind) if part is None else part
            part = part if part.type == kind else as_text(part).cast(kind)
            chunks += getattr(part, "chunks", [part])
        return _one_spelling_of_truth(pa.chunked_array(chunks, kind))

    def require_everywhere(self, name: str) -> None:
        for table in (table for table in self.tables if name not in table.columns):
            raise UsageError(
                f"{table.name} lacks the column '{name}', which other files have. "
                f"Add it, list the file in `ignore:`, or set `columns: {{{name}: ignore}}`."
            )

    def by_table(self, values: Array) -> list[Array]:
        """Cut an array with a value for each row into one for each table."""
        return np.split(values, np.cumsum(self.lengths)[:-1])

    def place(self, row: int) -> str:
        """Return a row's file and line, for a message."""
        file = int(self.files[row])
        table = self.tables[file]
        return f"{table.name}, line {table.lines[row - sum(self.lengths[:file])]}"

    def reject(self, rows: Array, reason: str) -> None:
        for row in np.flatnonzero(rows).tolist():
            self.problems.setdefault(row, reason)

    @cached_property
    def files(self) -> Array:
        """The position in `tables` of each row's table."""
        return np.repeat(np.arange(len(self.tables)), self.lengths)


def texts_of(table: RawTable, name: str) -> Iterator[str]:
    """Yield a column's cells as they are written, and "" for an empty one."""
    cells = as_text(table.written.get(name, table.columns[name]))
    return (text or "" for chunk in chunks_of(cells) for text in chunk.to_pylist())


def records_of(table: RawTable, name: str) -> Iterator[str]:
    """Yield a column's cells as JSON, and "" for an empty one."""
    if name in table.records:
        yield from (text for chunk in chunks_of(table.records[name]) for text in chunk.to_pylist())
        return
    cells: Cells = table.written.get(name, table.columns[name])
    are_json = table.delimiter or isinstance(cells.type, pa.JsonType)
    for chunk in chunks_of(cells):
        for value in chunk.to_pylist(maps_as_pydicts="lossy"):
            try:
                value = json.loads(value) if are_json and value else value
            except (ValueError, RecursionError):
                raise UsageError(
                    f"The column '{name}' of {table.name} has {value[:40]!r}, which is no JSON. "
                    "Correct that, or read the field `as: text`."
                ) from None
            yield "" if value is None else as_json(value, f"The column '{name}' of {table.name}")


def _one_spelling_of_truth(cells: Cells) -> Cells:
    """Return the cells with true for TRUE and True, if they have several of those spellings."""
    if not is_text(cells) or not any(str(w).lower() in _TRUTHS for w in cells[:100].to_pylist()):
        return cells
    spellings = [word for word in pc.unique(cells).to_pylist() if str(word).lower() in _TRUTHS]
    if len({word.lower() for word in spellings}) == len(spellings):
        return cells
    return pc.if_else(pc.is_in(cells, pa.array(spellings)), pc.utf8_lower(cells), cells)
