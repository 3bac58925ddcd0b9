"""A join: each row looks up one line of another table, and takes the cells that are filled."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.keys import offsets_of
from tensorprep.storage.meta.rows import TEXT, word_cells
from tensorprep.tasks.codecs.tables.formats.combined import Combined, records_of
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    RECORDS,
    Cells,
    as_text,
    is_binary,
    is_list,
    is_text,
)
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name
from tensorprep.tasks.codecs.tables.inference import is_number, plain, typed
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.core.remarks import Rejection, UnclearError, question
from tensorprep.tasks.sources.base.origin import JoinSpec
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.curation.keys import Ambiguity, Matches, as_key, match, shown
from tensorprep.tasks.sources.curation.side_tables import read_side_table

Lazy: TypeAlias = Mapping[str, Callable[[], Cells]]  # columns that are made when they are asked for

_OF_POSITIONS = ("id", "row", "index", "idx", "position")  # the keys that may mean a row's number


class Own(NamedTuple):
    """What rows have without a column for it: an id, and perhaps a label and a split."""

    columns: Lazy
    is_counted: bool  # their ids are their positions
    file: str | None = None  # then a column that names their files, if they have one


class _RowsUnclear(UsageError):
    """The rows' own cells, and not the joined ones, have two readings."""


class Joins:
    """Adds the columns of a source's joined tables to its rows."""

    def __init__(self, rows: Combined, source: TableSpec, reader: NumberReader, own: Own) -> None:
        self.added: list[str] = []
        self.touched: set[str] = set()  # those, and the columns in which cells were replaced
        self.settled: set[str] = set()  # the columns whose type a join's `columns:` has set
        self.ignored: set[str] = set()  # those that it ignores, but that a condition may read
        self.unclear: dict[str, str] = {}  # by column, why its cells have two readings
        self.rejected: list[Rejection] = []  # the lines that could not be read
        self._rows, self._source, self._reader, self._own = rows, source, reader, own.columns
        self._ids, self._has_used_ids = own, False
        self._as_written = source.as_written()
        for join in source.join:
            try:
                self._join(join, read_side_table(join, source))
            except UnclearError as error:
                raise UsageError(question(error.doubt, {}, f"the join of {join.title}")) from None
            except _RowsUnclear:
                raise
            except UsageError as error:
                raise UsageError(_for_a_join(error)) from None

    def require_same_ids(self, *, are_counted: bool) -> None:
        """Refuse a join by ids that the rows turn out not to have, once their fields are known."""
        if self._has_used_ids and are_counted != self._ids.is_counted:
            raise UsageError(
                "It is not clear what a join's key stands for. Set its `matches:` to one of the "
                f"rows' columns: {some(self._rows.names, 20)}."
            )

    def _join(self, join: JoinSpec, side: Combined) -> None:
        rows, key = self._rows, [side.find_plain("key", title) for title in join.key]
        kinds = {side.find("columns", title): kind for title, kind in join.columns.items()}
        keys = as_key([side.cells(name) for name in key])
        wanted, by = self._wanted(join)
        try:
            are_ids = by in ("id", column_name(self._source.id))
            found = match(wanted, keys, are_ids=are_ids)
        except Ambiguity as clash:
            raise UsageError(_ambiguity(clash, wanted, keys, side)) from None
        lines = pa.array(found.lines, mask=found.lines < 0)
        # Where the table does not show how it is written, the source's settings may say.
        both = Dialect(**self._source.dialect() | join.dialect())
        readers = NumberReader(side, join), NumberReader(side, both)
        added, replaced = [], []
        for name in (name for name in side.names if name not in key):
            title = name
            if name in ("id", column_name(self._source.id)):  # a row keeps its own
                title = f"{'joined' if join.query or not join.local_path else _stem(join)}_{name}"
            is_new = title not in rows.names and title not in self._own
            if kinds.get(name) == "ignore":
                if is_new and self._source.may_test(title):
                    self._lay(title, _Joined(side, name, None, readers, lines))
                    self.ignored.add(title)
                continue
            count = self._lay(title, _Joined(side, name, kinds.get(name), readers, lines))
            added += [title] * is_new
            replaced += [f"{title} in {counted(count, 'row')}"] * (not is_new)
            self.touched.add(title)
            self.settled.update([title] * (name in kinds))
        self.added += added
        self.rejected += [line for table in side.tables for line in table.rejected]
        rows.notes += side.notes
        rows.warnings += side.warnings
        hidden = self._source.ignored | self.ignored | {n for n in key if kinds.get(n) == "ignore"}
        is_hidden = not hidden.isdisjoint([*key, *map(column_name, join.matches)])
        self._tell(join, by, found, wanted, keys, _unshown if is_hidden else shown)
        rows.notes[-1] += f" It adds {some(added, 20)}." * bool(added)
        rows.notes[-1] += f" It replaces {some(replaced, 20)}." * bool(replaced)
        rows.notes[-1] += f" Its files in {some(side.embedded)} are not used." * bool(side.embedded)

    def _wanted(self, join: JoinSpec) -> tuple[Cells, str]:
        """Return the rows' keys, and what they are in a word or two."""
        rows, names = self._rows, [*map(column_name, join.matches or join.key)]
        is_named = join.matches or names[1:] or names[0] in {*rows.names, *self._own} - {"id"}
        if not (is_named or names[0] in rows.names):
            if self._ids.is_counted and not self._ids.file and names[0] not in _OF_POSITIONS:
                raise UsageError(
                    f"The rows have no column '{names[0]}' for the key of {join.title}. Set the "
                    f"join's `matches:` to one of {some(['id', *rows.names], 20)}; `id` is the "
                    "row's number, from 0."
                )
            names = [self._ids.file or "id"]
        self._has_used_ids |= "id" in names and "id" not in rows.names
        columns = [
            self._own[name]()
            if name in self._own and name not in rows.names
            else rows.cells(rows.find_plain("matches", name), everywhere=False)
            for name in names
        ]
        return as_key(columns), " and ".join(names)

    def _lay(self, name: str, joined: "_Joined") -> int:
        """Lay a joined column over the rows' column of that name. Return the cells replaced."""
        rows, raw = self._rows, joined.cells
        is_there = name in rows.names or name in self._own
        if is_there and not joined.filled:
            return 0
        groups = {}
        if joined.is_record or self._is_record(name):
            groups["records"] = _over(joined.records(), as_records(rows, name)).fill_null("")
        if name in self._as_written and is_text(raw()):
            groups["written"] = _over(joined.written(), _written(rows, name))
        else:
            for table in rows.tables:
                table.written.pop(name, None)
        new = raw() if name in self._as_written else self._typed(name, joined)
        groups["columns"] = self._merged(name, raw(), new) if is_there else new
        for table, start in zip(rows.tables, offsets_of(rows.lengths).tolist(), strict=False):
            table.content = None
            for group, cells in groups.items():
                getattr(table, group)[name] = cells[start : start + len(table)]
        rows.names += [name] * (name not in rows.names)
        return joined.filled if is_there else 0

    def _is_record(self, name: str) -> bool:
        is_json = any(name in table.records for table in self._rows.tables)
        return is_json or name in self._source.field_columns("record", "objects")

    def _typed(self, name: str, joined: "_Joined") -> Cells:
        """Read numbers and dates as their own file writes them, which may differ from the rows'."""
        source, kind = self._source, joined.kind or self._source.kind_of(name)
        kind = "date" if name == column_name(source.time) else None if kind == "ignore" else kind
        for reader in joined.readers:
            try:
                return joined.typed(kind, reader)
            except UsageError as error:
                problem = _for_a_join(error)
        if kind or name in map(column_name, [*source.all_columns(), "label"]):
            raise UsageError(problem)
        self.unclear[name] = problem
        return joined.cells()

    def _merged(self, name: str, raw: Cells, new: Cells) -> Cells:
        rows = self._rows
        old = rows.cells(name, everywhere=False) if name in rows.names else self._own[name]()
        if (classes := rows.tables[0].class_names.get(name)) and is_text(new):
            old = word_cells(rows.tables[0].class_names.pop(name), np.asarray(old.fill_null(-1)))
        if old.type.num_fields or raw.type.num_fields:
            if is_list(old) and is_list(raw):
                return _over(plain(raw), plain(old))
            if not self._is_record(name) and old.type != raw.type:
                raise UsageError(
                    f"The column '{name}' holds lists in one table but not in another."
                )
            return _over(raw, old) if old.type == raw.type else pa.nulls(len(rows), RECORDS)
        if not (is_text(new) or classes):
            try:
                known = typed(name, old, None, self._reader, keeps_words=True)
            except UsageError as error:
                raise _RowsUnclear(str(error)) from None
            if known.type == new.type:
                return _over(new, known)
            if is_number(known) and is_number(new):
                return _over(*(cells.cast(pa.float64(), safe=False) for cells in (new, known)))
        return _over(new, old) if classes and is_number(old) else _over(_text(raw), _text(old))

    def _tell(
        self,
        join: JoinSpec,
        by: str,
        found: Matches,
        wanted: Cells,
        keys: Cells,
        shown: Callable[[Cells, int], str],
    ) -> None:
        rows, is_used = self._rows, np.zeros(len(keys) + 1, bool)
        is_used[found.lines] = True
        matched, spare = int((found.lines >= 0).sum()), np.flatnonzero(~is_used[:-1])
        note = f"Joined {join.title} by {by}: {matched:,} of {counted(len(rows), 'row')} matched"
        if len(loose := np.flatnonzero(found.is_loose)):
            pair = f"{shown(keys, found.lines[loose[0]])} for {shown(wanted, loose[0])}"
            note += f", {len(loose):,} in another spelling, such as {pair}"
        if len(spare):
            note += (
                f"; {counted(len(spare), 'line')} matched no row, such as {shown(keys, spare[0])}"
            )
        rows.notes.append(f"{note}.")
        if len(keys) and not matched:
            rows.warnings.append(
                f"No line of {join.title} is for a row: its keys are like {shown(keys, 0)}, and "
                f"the rows' like {shown(wanted, 0)}. Check the join's `key` and `matches`."
            )


class _Joined:
    """One column of a joined table, with a cell for each of the source's rows."""

    def __init__(
        self,
        side: Combined,
        name: str,
        kind: str | None,
        readers: Sequence[NumberReader],
        lines: Cells,
    ) -> None:
        self.side, self.kind, self.readers = side, kind, readers
        self.is_record = any(name in table.records for table in side.tables)
        self._name, self._lines, self._cells = name, lines, side.cells(name, everywhere=False)
        if classes := side.tables[0].class_names.get(name):
            self._cells = word_cells(classes, np.asarray(self._cells.fill_null(-1)))

    @cached_property
    def filled(self) -> int:
        return int(pc.sum(self._cells.is_valid().take(self._lines)).as_py() or 0)

    def cells(self) -> Cells:
        return self._of_rows(self._cells)

    def typed(self, kind: str | None, reader: NumberReader) -> Cells:
        if self._cells.type.num_fields or is_binary(self._cells.type):
            return self.cells()
        return self._of_rows(typed(self._name, self._cells, kind, reader, keeps_words=True))

    def written(self) -> Cells:
        return self._of_rows(_written(self.side, self._name))

    def records(self) -> Cells:
        return self._of_rows(as_records(self.side, self._name))

    def _of_rows(self, cells: Cells) -> Cells:
        return (cells.cast(TEXT) if is_text(cells) else cells).take(self._lines)


def _unshown(_keys: Cells, _at: int) -> str:
    """Stand in for a key that is set to `ignore`, since what a run says is stored."""
    return "'...'"


def _written(rows: Combined, name: str) -> Cells:
    """Return a column's texts with their padding, and null where nothing else is left."""
    parts: list[Cells] = []
    for table in rows.tables:
        bare = _text(table.columns.get(name, pa.nulls(len(table))))
        cells = pc.if_else(bare.is_valid(), _text(table.written.get(name, bare)), None)
        parts += getattr(cells, "chunks", [cells])
    return pa.chunked_array(parts, TEXT)


def as_records(rows: Combined, name: str) -> Cells:
    """Return a column as texts of JSON."""
    texts = (records_of(t, name) if name in t.columns else [""] * len(t) for t in rows.tables)
    return pa.array([text or None for of_table in texts for text in of_table], TEXT)


def _text(cells: Cells) -> Cells:
    return as_text(cells).cast(TEXT)


def _over(new: Cells, old: Cells) -> Cells:
    return pc.if_else(new.is_valid(), new, old)


def _stem(join: JoinSpec) -> str:
    return column_name(Path(join.title).name.partition(".")[0])


def _for_a_join(error: UsageError) -> str:
    """Return a reader's message, which speaks of the source's settings, for a joined table."""
    text = error.doubt[0] if isinstance(error, UnclearError) else str(error)
    return text.replace("the source's `", "the join's `")


def _ambiguity(clash: Ambiguity, wanted: Cells, keys: Cells, side: Combined) -> str:
    rows, lines = [shown(wanted, row) for row in clash.rows], clash.lines
    places = [f"{side.place(line)} ({shown(keys, line)})" for line in lines]
    if len(lines) > 1:
        return (
            f"The key {rows[0]} matches two lines: {places[0]} and {places[1]}. A join takes one "
            "line for each key. Remove one, or put a correction into a table that is joined later."
        )
    return f"{places[0]} fits both {rows[0]} and {rows[1]}. Write the whole id or path there."
