"""Make a table of Python values: rows, columns or a data frame."""

import datetime
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensorprep.errors import UsageError
from tensorprep.storage.records import reach
from tensorprep.tasks.codecs.records import as_json
from tensorprep.tasks.codecs.tables.formats.arrow import table_of_arrow
from tensorprep.tasks.codecs.tables.formats.packed import stacked
from tensorprep.tasks.codecs.tables.formats.raw_table import RECORDS, Cells, RawTable, make_table
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name

_DEEPEST_LISTS = 32


def table_of_values(name: str, values: Any, source: Dialect) -> RawTable:
    """Return the table in a list of dicts, a dict of lists, a data frame or a Hub Dataset."""
    if hasattr(values, "with_format"):
        about = values.features.arrow_schema.metadata
        arrow = values.with_format("arrow")[:].replace_schema_metadata(about)
        return table_of_arrow(name, arrow, source)
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "items"):
        return table_of_arrow(name, pa.table(values), source)
    if isinstance(values, list):
        return TableMaker(name, source).of_rows(values, range(1, len(values) + 1))
    columns = [(title, list(cells)) for title, cells in values.items()]
    if len(lengths := {len(cells) for _, cells in columns}) > 1:
        raise UsageError(f"The columns of {name} differ in length. Give each a value for each row.")
    return TableMaker(name, source).of_columns(columns, range(1, max(lengths, default=0) + 1))


def table_of_blocks(
    name: str, source: Dialect, parts: Callable[["TableMaker"], Iterator[RawTable]]
) -> RawTable:
    """Join the tables of some blocks. If a late one has new keys or types, all are made again."""
    maker, seen = TableMaker(name, source), list[object]()

    def alike() -> Iterator[RawTable]:
        for part in parts(maker):
            if maker.seen not in seen:
                seen.append(dict(maker.seen))
            if len(seen) == 1:
                yield part

    while len(seen) != 1:
        seen.clear()
        table = stacked(alike())
    return table


class _Seen(NamedTuple):
    """What the values of a column have been so far."""

    arrow: Any = pa.null()
    classes: frozenset[type] = frozenset()
    objects: bool = False
    scalars: bool = False


class TableMaker:
    """Makes a table of each block of rows, in types that fit all the blocks that it has `seen`."""

    def __init__(self, name: str, source: Dialect) -> None:
        self._name, self._source, self._titles = name, source, dict[str, None]()
        self.seen: dict[int | str, _Seen] = {}  # by a column's position, or by a dotted name

    def of_rows(self, rows: list[Any], lines: Sequence[int]) -> RawTable:
        name_of = cache(column_name)
        rows = [{name_of(key): value for key, value in row.items()} for row in rows]
        self._titles |= dict.fromkeys(chain.from_iterable(rows))
        return self.of_columns([(t, [row.get(t) for row in rows]) for t in self._titles], lines)

    def of_columns(self, columns: list[tuple[Any, list[Any]]], lines: Sequence[int]) -> RawTable:
        source, titles = self._source, [title for title, _ in columns]
        cells = [self._cells(at, values) for at, (_, values) in enumerate(columns)]
        named = {column_name(title): values for title, values in reversed(columns)}
        for name, (outer, path) in (dotted := source.dotted_columns(named)).items():
            named[name] = [reach(record, path) for record in named[outer]]
            if name in self.seen or any(value is not None for value in named[name]):
                titles.append(name)
                cells.append(self._cells(name, named[name]))
        numbers, texts = np.array(lines, np.int64), source.text_columns()
        table = make_table(self._name, titles, cells, numbers, drop_blank=False, texts=texts)
        # Arrow's cells give back exactly only plain values that are all of one class.
        inexact = [
            column_name(titles[at]) if isinstance(at, int) else at
            for at, seen in self.seen.items()
            if seen.arrow.num_fields or seen.objects or len(seen.classes) > 1
        ]
        for name in source.json_columns(inexact):
            if name in table.columns and name in named:
                table.records[name] = self._as_json(name, named[name])
        table.entered = [outer for name, (outer, _) in dotted.items() if name in table.columns]
        for name in (n for n in inexact if n in table.columns and n not in table.records):
            is_kept = source.keeps_objects(name, is_entered=name in table.entered)
            if is_kept and table.columns[name].type == RECORDS:
                with suppress(UsageError):  # as metadata, which can do without it
                    table.records[name] = self._as_json(name, named[name])
        return table

    def _as_json(self, name: str, values: list[Any]) -> Cells:
        holder = f"The column '{name}' of {self._name}"
        texts = [as_json(value, holder) if _is_given(value) else "" for value in values]
        return pa.array(texts, pa.large_string())

    def _cells(self, column: int | str, values: list[Any]) -> Cells:
        seen = self.seen.get(column, _Seen())
        seen = seen._replace(
            classes=seen.classes.union(map(type, values)) - {type(None)},
            objects=seen.objects or _have_objects(values),
            scalars=seen.scalars
            or any(isinstance(v, str | int | float) and v == v for v in values),
        )
        cells = _as_cells(values, seen)
        self.seen[column] = seen._replace(arrow=cells.type)
        return cells


def _as_cells(values: list[Any], seen: _Seen) -> Cells:
    if seen.objects and not seen.scalars:  # Arrow would give all rows the same keys and types
        return pa.array([{} if _is_given(value) else None for value in values], RECORDS)
    with suppress(ValueError, TypeError, OverflowError, NotImplementedError):
        cells = None if seen.objects else pa.array(values, from_pandas=True)
        # Arrow would take true for 1.0 beside a fraction.
        if cells is not None and not (pa.types.is_floating(cells.type) and _has(bool, values)):
            both = [pa.schema([("", kind)]) for kind in (seen.arrow, cells.type)]
            return cells.cast(pa.unify_schemas(both, promote_options="permissive")[0].type)
    if any(issubclass(kind, list) for kind in seen.classes):
        lists = (v if isinstance(v, list) or v is None else [v] for v in values)
        return pa.array([v and [*map(text_of_value, v)] for v in lists], pa.list_(pa.string()))
    return pa.array([text_of_value(value) for value in values], pa.string())


def _has(kind: type, values: list[Any]) -> bool:
    return any(issubclass(found, kind) for found in {*map(type, values)})


def _have_objects(values: list[Any]) -> bool:
    """Return whether any value is or holds a dict, or is nested too deeply for Arrow."""
    for _ in range(_DEEPEST_LISTS):
        if (has_objects := _has(Mapping, values)) or not _has(list, values):
            return has_objects
        values = [*chain.from_iterable(value for value in values if isinstance(value, list))]
    return True


def _is_given(value: Any) -> bool:
    """Return whether a cell is filled. A data frame has NaN, NA or NaT in an empty one."""
    is_empty = type(value).__name__ in ("NoneType", "NAType", "NaTType")
    return not is_empty and not (isinstance(value, float) and value != value)


def text_of_value(value: Any) -> str:
    """Return a value as a delimited file would have it."""
    if not _is_given(value):
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool | Mapping):
        return json.dumps(value, default=str)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value).encode(errors="replace").decode()
