"""Decide which columns of a table make each of its fields, and of what kind that is."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from tensorprep.errors import UsageError
from tensorprep.tasks.codecs.chat.codec import ChatCodec
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    as_mask,
    is_binary,
    is_list,
    is_text,
)
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.codecs.tables.lists import are_records, item_type, written_lists
from tensorprep.tasks.sources.base.spec import FieldSpec
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.fields.spool import SpooledField
from tensorprep.tasks.sources.tables.named_files import TITLES, NamedFiles, kind_named_in


class ColumnField(NamedTuple):
    kind: str
    columns: list[str]  # none for features that take all the others


def column_field(name: str, spec: FieldSpec, rows: Combined, named: NamedFiles) -> ColumnField:
    """Return a field's columns, and its kind as it is set or as its cells show it."""
    titles, setting = spec.columns(name), f"fields: {name}"
    if spec.kind == ChatCodec.name:
        return ColumnField(spec.kind, [rows.find(setting, title) for title in titles])
    if spec.kind == "features" or len(titles) > 1:
        if spec.kind not in (None, "features"):
            raise UsageError(
                f"The field '{name}' has several columns, and so needs `as: features`."
            )
        found = [_spread(rows, setting, title) for title in titles] if spec.column else []
        return ColumnField("features", [column for columns in found for column in columns])
    if (column := column_name(titles[0])) in rows.embedded:
        if spec.kind in ("text", "array", "objects", "record"):
            raise UsageError(
                f"The column '{column}' holds files, and no {spec.kind}. Remove `as:`."
            )
        return ColumnField(spec.kind or rows.embedded[column] or "bytes", [column])
    rows.require_everywhere(column := rows.find(setting, titles[0]))
    return ColumnField(spec.kind or _kind(column, rows, named), [column])


def spooled(name: str, kind: str, cells: Cells, source: TableSpec) -> SpooledField:
    """Return a field of the arrays or the bytes in some cells."""
    field, cells = SpooledField(kind, source), written_lists(cells)
    if kind == "array" and (is_text(cells) or item_type(cells).num_fields):
        raise UsageError(f"The field '{name}' needs a list of numbers in each row, such as [1, 2].")
    for row, value in enumerate(cells.to_pylist()):
        if kind == "array" and value is not None:
            try:
                value = np.array(value, item_type(cells).to_pandas_dtype())
            except (ValueError, TypeError, NotImplementedError):
                raise UsageError(
                    f"The field '{name}' is no array in row {row + 1}. Give its lists one length "
                    "and no gaps, or read it `as: record`."
                ) from None
        field.add(row, value)
    return field


def _kind(column: str, rows: Combined, named: NamedFiles) -> str:
    if any(are_records(table.columns[column]) for table in rows.tables):
        return "record"
    if is_list(cells := rows.cells(column)) or is_binary(cells.type):
        return "array" if is_list(cells) else "bytes"
    if kind := kind_named_in(cells) or next((k for k in TITLES if named.are_in(cells, k)), None):
        return kind
    return "text" if _has_words(cells) else "features"


def _spread(rows: Combined, setting: str, title: str) -> list[str]:
    parts = [name for name in rows.names if name.startswith(f"{column_name(title)}[")]
    return parts or [rows.find(setting, title)]


def _has_words(cells: Cells) -> bool:
    """Return whether most cells are texts, and not numbers that a delimited file has as text."""
    if not is_text(cells):
        return False
    is_number = as_mask(pc.match_substring_regex(cells, r"^[-+]?[\d.,: /-]*\d([eE][-+]?\d+)?$"))
    return bool(2 * is_number.sum() < len(cells) - cells.null_count)
