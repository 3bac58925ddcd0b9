"""Which columns of a table make each of its fields, and of what kind that is."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, explained
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, as_mask, is_list, is_text
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.codecs.tables.lists import written_lists
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import is_file, read_file, reading
from tensorprep.tasks.sources.base.spec import FieldSpec
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.fields.spool import SpooledField
from tensorprep.tasks.sources.tables.embedded import EmbeddedFiles
from tensorprep.tasks.sources.tables.named_files import TITLES, NamedFiles, kind_named_in


class ColumnField(NamedTuple):
    kind: str
    columns: list[str]  # none for features that take all the others


def whole_columns(source: TableSpec) -> set[str]:
    """Those whose vectors are no features, and so stay in one column."""
    own = ((name, spec) for name, spec in source.fields.items() if spec.kind != "features")
    return {column_name(title) for name, spec in own for title in spec.columns(name)}


def column_field(
    name: str, spec: FieldSpec, rows: Combined, named: NamedFiles, files: list[File]
) -> ColumnField:
    titles, setting = spec.columns(name), f"fields: {name}"
    if spec.kind == "features" or len(titles) > 1:
        if spec.kind not in (None, "features"):
            raise UsageError(
                f"The field '{name}' has several columns, and so needs `as: features`."
            )
        found = [_spread(rows, setting, title) for title in titles] if spec.column else []
        return ColumnField("features", [column for own in found for column in own])
    if (column := column_name(titles[0])) in map(column_name, rows.tables[0].embedded):
        if spec.kind in ("text", "array", "objects"):
            raise UsageError(
                f"The column '{column}' holds files, and no {spec.kind}. Remove `as:`."
            )
        return ColumnField(spec.kind or EmbeddedFiles(files, column).kind() or "bytes", [column])
    if spec.kind == "objects":
        raise UsageError("Objects are read from files. Give each field wildcards, or set `type:`.")
    cells = rows.cells(column := rows.find(setting, titles[0]))
    if spec.kind:
        return ColumnField(spec.kind, [column])
    if is_list(cells) or _is_binary(cells):
        return ColumnField("array" if is_list(cells) else "bytes", [column])
    if kind := kind_named_in(cells) or next((k for k in TITLES if named.are_in(cells, k)), None):
        return ColumnField(kind, [column])
    return ColumnField("text" if _has_words(cells) else "features", [column])


def spooled(
    name: str, kind: str, cells: Cells, folders: Iterable[Path], source: TableSpec
) -> SpooledField:
    """A column of lists, of bytes, or of the paths of files, which start at each row's folder."""
    field = SpooledField(kind, source)
    if kind == "array":
        cells = written_lists(cells)
    if kind == "array" and is_text(cells):
        raise UsageError(f"The field '{name}' needs a list of numbers in each row, such as [1, 2].")
    leaf = cells.type
    while hasattr(leaf, "value_field"):
        leaf = leaf.value_type
    for row, (value, folder) in enumerate(zip(cells.to_pylist(), folders, strict=True)):
        if kind == "array" and value is not None:
            with reading(f"the field '{name}' in row {row + 1}"):
                value = np.array(value, leaf.to_pandas_dtype())
        elif isinstance(value, str):
            path = folder / value.replace("\\", "/")
            with explained(f"read {path}"):
                value = read_file(path) if is_file(str(path)) else None
        field.add(row, value)
    return field


def _spread(rows: Combined, setting: str, title: str) -> list[str]:
    parts = [name for name in rows.names if name.startswith(f"{column_name(title)}[")]
    return parts or [rows.find(setting, title)]


def _is_binary(cells: Cells) -> bool:
    return bool(pa.types.is_binary(cells.type) or pa.types.is_large_binary(cells.type))


def _has_words(cells: Cells) -> bool:
    """A delimited file's numbers are text too."""
    if not is_text(cells):
        return False
    is_number = as_mask(pc.match_substring_regex(cells, r"^[-+]?[\d.,: /-]*\d([eE][-+]?\d+)?$"))
    return bool(2 * is_number.sum() < len(cells) - cells.null_count)
