"""The columns of some rows after their joins: for conditions, for times and as metadata."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from tensorprep.errors import UsageError, counted
from tensorprep.storage.keys import Array
from tensorprep.storage.meta.rows import as_seconds
from tensorprep.storage.meta.table import LENT, PROBLEM, Meta
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    RECORDS,
    Cells,
    as_mask,
    is_binary,
    is_list,
    is_text,
)
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.codecs.tables.inference import is_number, plain, typed
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.core.remarks import Remarks, UnclearError
from tensorprep.tasks.sources.base.spec import Asked
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.curation.joins import Joins, Lazy, Own, as_records

_OF_EVERY_ROW = ("id", "label", "split")


class Columns:
    """Joins a source's tables to its rows, and then gives each column in its own type."""

    def __init__(
        self, rows: Combined, source: TableSpec, own: Own, settled: Mapping[str, str] = {}
    ) -> None:
        """The `settled` columns have their types already, and each has its problem or ""."""
        unjoined = [replace(table, columns=dict(table.columns)) for table in rows.tables]
        self.reader = NumberReader(Combined(unjoined) if source.join else rows, source)
        self.joins = Joins(rows, source, self.reader, own)
        self.lent: list[str] = []  # in a part's metadata only on request, and never stored
        self._rows, self._source, self._typed = rows, source, dict[str, Cells]()
        self._kinds = source.kinds
        if source.time and self._kinds.get(column_name(source.time)) != "number":
            self._kinds[column_name(source.time)] = "date"
        self._settled = (settled.keys() - self.joins.touched | self.joins.settled) - {*self._kinds}
        self._unclear = {n: why for n, why in settled.items() if why and n in self._settled}
        self._unclear |= self.joins.unclear

    def typed(self, name: str) -> Cells:
        """Return a column in its type, or raise a UsageError if its cells have two readings."""
        if name in self._unclear:
            raise UsageError(self._unclear[name])
        if name not in self._typed:
            cells, kind = self._cells(name), self._kinds.get(name)
            if is_list(cells) or name in self._settled:
                self._typed[name] = plain(cells)
            else:
                self._typed[name] = typed(
                    name, cells, kind if kind != "ignore" else None, self.reader
                )
        return self._typed[name]

    def met(self, own: Lazy, remarks: Remarks) -> Array:
        """Return a mask of the rows that meet all conditions, and say what each has dropped."""
        rows, is_met = self._rows, np.ones(len(self._rows), bool)
        for condition in self._source.where:
            from tensorprep.tasks.sources.curation.conditions import meets

            columns: Lazy = {**own, **{name: partial(self.typed, name) for name in self.names}}
            verdicts, before = meets(condition, columns, len(rows)), int(is_met.sum())
            unknown = int((is_met & as_mask(verdicts.is_null())).sum())
            is_met &= as_mask(verdicts)
            why = f", {unknown:,} of them for an empty cell" * bool(unknown)
            if not (left := int(is_met.sum())):
                raise UsageError(
                    f"No row meets `where: {condition}`. It drops {counted(before, 'row')}{why}. "
                    "Loosen it, or check its values."
                )
            rows.notes.append(
                f"`{condition}` dropped {before - left:,} of {counted(before, 'row')}{why}."
            )
            remarks.filtered += before - left
        return is_met

    def times(self) -> Array:
        """Return each row's seconds since 1970, or its plain number, and reject those without."""
        name = self._rows.find_plain("time", str(self._source.time))
        try:
            cells = self.typed(name)
        except UnclearError:
            raise
        except UsageError:  # such as steps, or the seconds since a start
            if not is_number(cells := typed(name, self._cells(name), None, self.reader)):
                raise
            self._typed[name] = cells
        self._rows.reject(np.isnan(seconds := as_seconds(cells)), f"it has no {name}")
        return seconds

    @property
    def names(self) -> list[str]:
        """The columns, with each column of vectors in one piece."""
        vectors = {name for table in self._rows.tables for name in table.vectors}
        if not vectors:
            return self._rows.names
        whole = ((name.rpartition("[")[0], name) for name in self._rows.names)
        return [*dict.fromkeys(outer if outer in vectors else name for outer, name in whole)]

    def metadata(self, names: Iterable[str]) -> Meta | None:
        """Return some columns as metadata, apart from those that are set to `ignore`.

        A part adds the columns that are asked of it.
        """
        hidden, asked = self._source.ignored | self.joins.ignored, self._source.asked or Asked()
        kept, fields, columns = [name for name in names if name not in hidden], [], []
        self.lent = [name for name in self.names if name not in kept and self._is_asked(name)]
        for name in (*kept, *self.lent):
            try:
                is_written = name in asked.written and is_text(cells := self._cells(name))
                cells, problem = plain(cells) if is_written else self.typed(name), ""
            except UsageError as error:
                if self._kinds.get(name) in ("number", "date") and self._source.is_curated:
                    raise
                problem = error.doubt[0] if isinstance(error, UnclearError) else str(error)
                try:
                    cells = plain(self._cells(name))
                except UsageError:
                    self._rows.notes.append(f"The column '{name}' cannot be kept as metadata.")
                    continue
            title = f"source_{name}" if name in _OF_EVERY_ROW else name
            marks = ({PROBLEM: problem} if problem else {}) | ({} if name in kept else {LENT: ""})
            fields.append(pa.field(title, cells.type, metadata=marks or None))
            columns.append(cells)
        return Meta.of([pa.table(columns, schema=pa.schema(fields))]) if columns else None

    def _is_asked(self, name: str) -> bool:
        if not (asked := self._source.asked) or name in _OF_EVERY_ROW:
            return False
        is_tested = any(name in column_name(condition) for condition in asked.conditions)
        return is_tested or name in (*asked.written, *asked.with_roles, *asked.kinds)

    def _cells(self, name: str) -> Cells:
        """Return a column as plain values or lists of those, or else as texts of JSON."""
        tables = self._rows.tables
        if any(name in table.vectors for table in tables):
            whole = [replace(t, columns=t.columns | t.vectors, doubts=[]) for t in tables]
            return Combined(whole).cells(name, everywhere=False)
        present = [table for table in tables if name in table.columns]
        kinds = [table.columns[name].type for table in present]
        is_lost = any(t.columns[name].type == RECORDS and name not in t.records for t in present)
        if is_lost or any(is_binary(getattr(kind, "value_type", kind)) for kind in kinds):
            raise UsageError(f"The column '{name}' holds neither texts nor numbers nor JSON.")
        are_lists = len({*kinds}) == 1 and is_list(present[0].columns[name])
        if not self._rows.is_nested(name) or (are_lists and not kinds[0].value_type.num_fields):
            return self._rows.cells(name, everywhere=False)
        self._settled |= {name}
        return as_records(self._rows, name)
