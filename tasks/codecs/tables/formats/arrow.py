"""Read the tables of Arrow and Parquet, with their nested columns and the files that they embed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tensorprep.storage.backend.scratch import block_bytes
from tensorprep.storage.records import first_steps, index_in, matching
from tensorprep.tasks.codecs.tables.formats.packed import stacked
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    RawTable,
    as_mask,
    is_binary,
    is_list,
    make_table,
)
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name, outer_column
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import open_file, reading


def table_of_arrow(name: str, arrow: Any, source: Dialect) -> RawTable:
    table = _table(name, _columns(arrow, source), 0, arrow.num_rows, source)
    return _described(table, arrow.schema, source)


@contextmanager
def open_parquet(path: str) -> Iterator[Any]:
    with (
        reading(path),
        open_file(path) as content,
        pq.ParquetFile(content, buffer_size=2**20, pre_buffer=False) as parquet,
    ):
        yield parquet


def read_parquet(file: File, source: Dialect) -> RawTable:
    """Return all but the embedded files, which may be far larger than the rest."""
    with open_parquet(file.path) as parquet:
        schema, named = parquet.schema_arrow, {*map(column_name, source.all_columns())}
        files = {
            name: _item(cells, 0).type if is_list(cells) and name in named else cells.type
            for name, cells in _columns(schema.empty_table(), source)
        }
        files = {name: kind for name, kind in files.items() if is_binary(kind) or _has(kind)}
        # The Hub keeps a path in place of each file that it has not embedded.
        paths = {n for n, kind in files.items() if _has(kind, "path") and _are_absent(parquet, n)}
        embedded = [name for name in files if name not in paths]
        dotted = source.dotted_columns([*map(column_name, schema.names)])
        unused = {*embedded, *(dotted[name][0] for name in embedded if name in dotted)} - paths
        needed = {outer for name, (outer, _) in dotted.items() if name not in embedded}
        titles = [title for title in schema.names if column_name(title) not in unused - needed]

        def part(batch: Any, start: int, count: int) -> RawTable:
            columns = [
                (name, pc.struct_field(only_item(cells)[0], "path") if name in paths else cells)
                for name, cells in _columns(batch, source)
                if name not in unused
            ]
            return _table(file.id, columns, start, count, source)

        table = stacked(part(*batch) for batch in _batches(parquet, titles))
    table.embedded = dict.fromkeys(embedded)
    return _described(table, schema, source)


def embedded_files(parquet: Any, name: str, group: int) -> tuple[Cells, Any]:
    """Return the content of each file in a row group, and a mask of the rows that have several."""
    titles = {column_name(title): title for title in reversed(parquet.schema_arrow.names)}
    outer, path = outer_column(name, titles) or (name, "")
    cells = parquet.read_row_group(group, [titles[outer]])[titles[outer]]
    cells, has_several = only_item(_inside(cells, path))
    return pc.struct_field(cells, "bytes") if _has(cells.type) else cells, has_several


def only_item(cells: Cells) -> tuple[Cells, Any]:
    """Return each list's first item, and a mask of the lists with more. Other cells stay."""
    if not is_list(cells):
        return cells, np.zeros(len(cells), bool)
    return _item(cells, 0), as_mask(pc.greater(pc.list_value_length(cells), 1))


def _table(
    name: str, columns: list[tuple[str, Cells]], start: int, count: int, source: Dialect
) -> RawTable:
    titles, cells = [title for title, _ in columns], (cells for _, cells in columns)
    lines, texts = np.arange(start, start + count) + 1, source.text_columns()
    return make_table(name, titles, cells, lines, drop_blank=False, texts=texts)


def _described(table: RawTable, schema: Any, source: Dialect) -> RawTable:
    dotted = source.dotted_columns([*map(column_name, schema.names)])
    table.entered = [outer for name, (outer, _) in dotted.items() if name in table.columns]
    table.class_names = _hub_class_names(schema)
    return table


def _columns(arrow: Any, source: Dialect) -> list[tuple[str, Cells]]:
    """Return the columns by name, and after them those that the settings reach with dots."""
    columns = [*zip(map(column_name, arrow.column_names), arrow.columns, strict=True)]
    named = dict(reversed(columns))
    dotted = source.dotted_columns(named).items()
    reached = ((name, _inside(named[outer], path)) for name, (outer, path) in dotted)
    return columns + [(name, cells) for name, cells in reached if cells is not None]


def _inside(cells: Cells, path: str) -> Cells | None:
    """Return what a dotted name means in each cell, or None if their type has no such part."""
    if not path:
        return cells
    if pa.types.is_map(cells.type) and pa.types.is_string(cells.type.key_type):
        key, _, rest = path.partition(".") if cells.type.item_type.num_fields else (path, "", "")
        return _inside(pc.map_lookup(cells, key, "first"), rest)
    if pa.types.is_struct(cells.type):
        for key, rest in first_steps(path):
            if (found := matching(key, cells.type.names)) is not None:
                return _inside(pc.struct_field(cells, [cells.type.names.index(found)]), rest)
    at, rest = index_in(path)
    return _inside(_item(cells, at), rest) if is_list(cells) and at is not None else None


def _item(lists: Cells, at: int) -> Cells:
    """Return the item at one position of each list, or null where a list is too short."""
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)
    places = np.cumsum(lengths) + at - (lengths if at >= 0 else 0)
    return pc.list_flatten(lists).take(pa.array(places, mask=(at >= lengths) | (at < -lengths)))


def _has(kind: Any, field: str = "bytes") -> bool:
    return bool(pa.types.is_struct(kind) and kind.get_field_index(field) >= 0)


def _are_absent(parquet: Any, name: str) -> bool:
    groups = (embedded_files(parquet, name, group)[0] for group in range(parquet.num_row_groups))
    return all(cells.null_count == len(cells) for cells in groups)


def _batches(parquet: Any, titles: list[str]) -> Iterator[tuple[Any, int, int]]:
    """Yield each batch with the number of rows before it, and in it."""
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    # Repeated values are stored in a few bits.
    size = sum(max(g.total_byte_size, 8 * g.num_rows * g.num_columns) for g in groups)
    rows, done = parquet.metadata.num_rows, 0
    if size <= block_bytes() or not (titles and rows):
        yield parquet.read(titles), 0, rows
        return
    for batch in parquet.iter_batches(rows * block_bytes() // size + 1, columns=titles):
        yield batch, done, len(batch)
        done += len(batch)


def _hub_class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of the classes that the Hub's metadata gives, by dotted name."""

    def named(features: Any, path: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
        if isinstance(features, list):
            features = {"_type": "List", "feature": features[0]}
        if isinstance(features.get("names"), list):
            yield column_name(".".join(path)), [*map(str, features["names"])]
        elif "_type" not in features:
            yield from (pair for key in features for pair in named(features[key], (*path, key)))
        elif "feature" in features:
            yield from named(features["feature"], path)

    with suppress(ValueError, LookupError, TypeError, AttributeError):
        return dict(named(json.loads(schema.metadata[b"huggingface"])["info"]["features"], ()))
    return {}
