"""A table's own splits: in a column, or in the names of its files."""

import re
from collections.abc import Container, Iterator

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.sources.base.scan import source_splits, split_anew
from tensorprep.tasks.sources.paths.split_words import other_words, split_in_name
from tensorprep.tasks.sources.table_formats.combined import Combined
from tensorprep.tasks.sources.table_formats.raw_table import Cells, encode, is_text

_AFFIXES = {"public", "private", "set", "data"}
_HELD_OUT = re.compile("test|val|dev$|eval|hold", re.IGNORECASE)
_FLAG_WORDS = {"is", "in", "for", "set", "flag", "image", "img"}


def split_column(rows: Combined, taken: Container[str]) -> str | None:
    """One that is called split, or that says nothing but train, val and test."""
    by_files = len({split_in_name(table.name) for table in rows.tables}) > 1
    for name in sorted(rows.names, key=lambda name: name != "split"):
        if name in taken or not all(name in table.columns for table in rows.tables):
            continue
        cells = rows.tables[0].columns[name]
        if cells.type.num_fields or (name != "split" and (by_files or not _some_splits(cells))):
            continue
        splits = set(map(_split_of, encode(rows.cells(name))[0]))
        is_plain = TRAIN in splits and len(splits) > 1 and -1 not in splits
        if splits - {-1} if name == "split" else is_plain:
            rows.notes.append(f"The column '{name}' gives each row its split.")
            return name
    return None


def own_splits(rows: Combined, column: str | None) -> tuple[NDArray[np.uint8] | None, str]:
    """Each row's split, and where they come from."""
    if column is None:
        named = [(table.name, split_in_name(table.name)) for table in rows.tables]
        return source_splits(named, rows.lengths), f"the names {some(name for name, _ in named)}"
    words, positions = encode(rows.cells(column))
    splits = np.array([*map(_split_of, words), -1])[positions]
    rows.reject(splits < 0, f"its '{column}' is not train, val or test")
    return splits.astype(np.uint8), f"the column '{column}'"


def unused_splits(rows: Combined, taken: Container[str]) -> Iterator[str]:
    if split_in_name(rows.tables[0].name):
        yield split_anew(rows.tables[0].name)
    for name in rows.names:
        is_flag = split_in_name(name) is not None and _FLAG_WORDS.issuperset(other_words(name))
        is_named = is_flag or name in ("split", "partition")
        if name not in taken and (is_named or _may_be_splits(rows.tables[0].columns.get(name))):
            yield (
                f"The column '{name}' may give splits, but the rows are split anew. Write train, "
                "val or test in it and set the source's `split:` to it, or name it in `columns:`."
            )


def _some_splits(cells: Cells) -> bool:
    return is_text(cells) and any(_split_of(word or "") >= 0 for word in cells[:20].to_pylist())


def _may_be_splits(cells: Cells) -> bool:
    """Train, and something held out, among other words."""
    if cells is None or not _some_splits(cells):
        return False
    words = encode(cells)[0][:20]
    return TRAIN in map(_split_of, words) and any(map(_HELD_OUT.match, words))


def _split_of(word: str) -> int:
    split = split_in_name(word) if len(word) < 20 else None
    is_plain = all(other in _AFFIXES or other.isdigit() for other in other_words(word[:20]))
    return split if split is not None and is_plain else -1
