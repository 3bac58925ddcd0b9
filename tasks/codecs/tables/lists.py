"""Cells that hold lists: several labels, or a vector."""

import re
from collections.abc import Container
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.storage.backend import scratch
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    RawTable,
    as_mask,
    chunks_of,
    is_list,
    is_null,
    is_text,
)

_BRACKETS = r"(?s)^\[.*\]$"
_SPACED_NUMBERS = r"^[-+.\de]+( +[-+.\de]+){7,}$"
_FEW_NAMES = 100
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")


def written_lists(cells: Cells, *, unquoted: bool = False) -> Cells:
    """Return lists for text such as ['a', 'b'] or [0.5 1.0], and other cells as they are.

    Words need quotes unless they may be `unquoted`, since [deleted] is a word.
    """
    is_filled = is_text(cells) and cells.null_count < len(cells)
    if not is_filled or not all(_all_match(part) for part in (cells[:100], cells)):
        return cells
    inner = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(cells, 1, -1))
    items = pc.split_pattern_regex(inner, r"[,\s]+")
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            numbers = items.cast(pa.list_(kind))
            return cells if not unquoted and _are_names(cells, numbers) else numbers
    if not unquoted and not as_mask(pc.match_substring_regex(inner, "^(['\"].*)?$")).any():
        return cells
    lists = [text and [*map("".join, _ITEM.findall(text))] for text in inner.to_pylist()]
    return pa.chunked_array(
        [[[] if items == "" else items for items in lists]], pa.list_(pa.string())
    )


def spread_vectors(table: RawTable, whole: Container[str]) -> None:
    """Give each value of a column of equally long vectors a column of its own, as `name[0]`."""
    columns: dict[str, Cells] = {}
    for name, cells in table.columns.items():
        matrix = None if name in whole else _matrix(written_lists(_in_brackets(cells)))
        if matrix is None:
            columns[name] = cells
        else:
            table.vectors[name] = cells
            columns |= {f"{name}[{at}]": pa.array(values) for at, values in enumerate(matrix.T)}
    table.columns = columns


def item_type(cells: Cells) -> Any:
    """Return the type of the innermost items of lists."""
    kind = cells.type
    while hasattr(kind, "value_field"):
        kind = kind.value_field.type
    return kind


def are_records(cells: Cells) -> bool:
    """Return whether the cells are nested, and some row is no array of numbers."""
    kind = item_type(cells)
    if not (is_list(cells) and (pa.types.is_primitive(kind) and not pa.types.is_temporal(kind))):
        return bool(cells.type.num_fields) or isinstance(kind, pa.JsonType)
    for items in chunks_of(cells.drop_null()):
        rows = np.arange(len(items))
        while is_list(items):
            lengths = np.asarray(pc.list_value_length(items).fill_null(0))
            if np.diff(lengths)[np.diff(rows) == 0].any():
                return True
            items = pc.list_flatten(items)
            rows = np.repeat(rows, lengths) if is_list(items) else rows
        if items.null_count and pa.types.is_integer(kind):
            return True
    return False


def _are_names(cells: Cells, numbers: Cells) -> bool:
    """Return whether the cells are a few pairs that repeat, such as the range [0, 10]."""
    lengths = pc.unique(pc.list_value_length(numbers.drop_null())).to_pylist()
    repeats = 2 * len(pc.unique(cells)) <= min(len(cells), _FEW_NAMES)
    return lengths in ([1], [2]) and repeats and pc.max(pc.list_flatten(numbers)).as_py() > 1


def _in_brackets(cells: Cells) -> Cells:
    """Put brackets around cells of many numbers that are parted by blanks, such as pixels."""
    is_filled = is_text(cells) and cells[:100].null_count < len(cells[:100])
    if not is_filled or not _all_match(cells[:100], _SPACED_NUMBERS):
        return cells
    return pc.replace_substring_regex(cells, "(?s)^(.*)$", r"[\1]")


def _matrix(cells: Cells) -> np.ndarray | None:
    if not is_list(cells):
        return None
    matrix, widths, start = None, set[tuple[int, ...]](), 0
    for chunk in chunks_of(cells):
        values, lengths = chunk.drop_null(), list[int]()
        while len(values) and is_list(values):
            if len(found := pc.unique(pc.list_value_length(values))) != 1:
                return None
            values, lengths = pc.list_flatten(values), [*lengths, found[0].as_py()]
        is_present, rows = ~is_null(chunk), slice(start, start := start + len(chunk))
        if not is_present.any():
            continue
        widths.add(tuple(lengths))
        is_numeric = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
        if len(widths) > 1 or not is_numeric:
            return None
        if matrix is None:
            matrix = scratch.empty((len(cells), len(values) // is_present.sum()), np.float64, "F")
            matrix[is_null(cells)] = np.nan
        numbers = np.asarray(values.cast(pa.float64(), safe=False).fill_null(np.nan))
        matrix[rows][is_present] = numbers.reshape(is_present.sum(), -1)
    return matrix


def _all_match(cells: Cells, pattern: str = _BRACKETS) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py())
