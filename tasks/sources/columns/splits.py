"""A table's own splits: in a column, or in the names of its files."""

import re
from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import some
from tensorprep.storage.format.table import TEST, TRAIN
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, encode, is_text
from tensorprep.tasks.core.remarks import Doubt, UnclearError
from tensorprep.tasks.sources.base.names import other_words, split_in_name, splits_in_name
from tensorprep.tasks.sources.base.scan import source_splits, split_anew

_AFFIXES = {"public", "private", "set", "data"}
_HELD_OUT = re.compile("eval(uation)?|hold.?out|held.?out", re.IGNORECASE)
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_MOST_PARTS = 5
_FLAG_WORDS = {"is", "in", "for", "set", "flag", "image", "img"}


def split_column(rows: Combined, taken: Container[str]) -> str | None:
    """Return a column that is called split, or that says nothing but train, val and test."""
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
    """Return each row's split, and where they come from."""
    if column is None:
        named = [(table.name, split_in_name(table.name)) for table in rows.tables]
        return source_splits(named, rows.lengths), f"the names {some(name for name, _ in named)}"
    words, positions = encode(rows.cells(column))
    splits = np.array([*(_flagged(column, words) or map(_split_of, words)), -1])[positions]
    rows.reject(splits < 0, f"its '{column}' is not train, val or test")
    return splits.astype(np.uint8), f"the column '{column}'"


def unused_splits(rows: Combined, taken: Container[str]) -> list[str]:
    """Return the warnings for drawn splits, or stop if a column may give them instead."""
    for name, cells in rows.tables[0].columns.items():
        if name not in taken and name != "label" and (words := _like_splits(name, cells)):
            raise UnclearError(_split_doubt(name, words))
    return [split_anew(rows.tables[0].name)] if split_in_name(rows.tables[0].name) else []


def _split_doubt(name: str, words: list[str]) -> Doubt:
    evidence = f"The column '{name}' may give splits: it holds {some(words)}."
    readings: dict[str, dict[str, Any]] = {}
    if _flagged(name, words):
        readings["It gives the splits."] = {"split": name}
    elif len({*map(_split_of, words)} - {-1}) > 1:
        readings["It gives the splits, and rows with other words are rejected."] = {"split": name}
    else:
        evidence += " If it does, write train, val or test in it."
    return evidence, readings | {
        "It is no feature, and the splits are drawn.": {"columns": {name: "ignore"}},
        "It is a feature, and the splits are drawn.": {"columns": {name: "category"}},
    }


def _flagged(name: str, words: list[str]) -> list[int]:
    """Return the split of each word in a column such as is_train, and none for other columns."""
    split = split_in_name(name)
    if split is None or not _FLAG_WORDS.issuperset(other_words(name)):
        return []
    if not all(word.lower() in _TRUTHS for word in words):
        return []
    others = TEST if split == TRAIN else TRAIN
    return [split if _TRUTHS[word.lower()] else others for word in words]


def _some_splits(cells: Cells) -> bool:
    return is_text(cells) and any(_split_of(word or "") >= 0 for word in cells[:20].to_pylist())


def _like_splits(name: str, cells: Cells) -> list[str]:
    """Return the column's distinct words if they may be splits, and otherwise none."""
    is_named = name in ("split", "partition")
    if cells.type.num_fields or not (is_named or splits_in_name(name) or _some_splits(cells)):
        return []
    words = encode(cells)[0][:20]
    splits = {TEST if _HELD_OUT.fullmatch(word) else _split_of(word) for word in words} - {-1}
    is_few = is_named and len(words) <= _MOST_PARTS
    fits = is_few or _flagged(name, words) or (TRAIN in splits and len(splits) > 1)
    return words if fits and len(words) > 1 else []


def _split_of(word: str) -> int:
    split = split_in_name(word) if len(word) < 20 else None
    is_plain = all(other in _AFFIXES or other.isdigit() for other in other_words(word[:20]))
    return split if split is not None and is_plain else -1
