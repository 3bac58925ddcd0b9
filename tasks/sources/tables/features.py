"""Decide what each feature column holds, and turn them all into one float64 matrix."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, same_but_for_case, some
from tensorprep.storage.keys import Array, content_key
from tensorprep.tasks.sources.tables.combined import Combined
from tensorprep.tasks.sources.tables.dates import read_dates
from tensorprep.tasks.sources.tables.numbers import NumberReader
from tensorprep.tasks.sources.tables.table import Cells, as_mask, encode, is_text

MAX_CATEGORIES = 1000
_FEW = 50


@dataclass
class Features:
    matrix: Array  # a category is a hash of its word, and so needs no other row; NaN is missing
    kinds: dict[str, str] = field(default_factory=dict)  # of the matrix's columns
    words: dict[float, str] = field(default_factory=dict)  # what each hash stands for


def read_features(
    rows: Combined, names: list[str], given: dict[str, str], reader: NumberReader
) -> Features:
    found = Features(np.empty((len(rows), len(names))))
    for name in names:
        cells = rows.cells(name)
        if pa.types.is_nested(cells.type):
            raise UsageError(
                f"The column '{name}' holds lists or objects. Give each value a column of its "
                f"own, or set `columns: {{{name}: ignore}}`."
            )
        kind, values = _read(rows, name, cells, given.get(name), reader)
        if kind == "category":
            words, positions = encode(cells)
            is_like_an_id = len(words) > min(MAX_CATEGORIES, max(_FEW, len(cells) / 2))
            if is_like_an_id and name not in given:
                rows.warnings.append(
                    f"The column '{name}' has {len(words):,} different values, and is not used. "
                    "Set it to category or ignore in `columns:`, or embed it with --text."
                )
                continue
            if alike := same_but_for_case(words):
                rows.warnings.append(f"The column '{name}' has {alike} as separate categories.")
            codes = [_code(word) for word in words]
            found.words.update(zip(codes, words, strict=True))
            values = np.array([*codes, np.nan])[positions]
        found.matrix[:, len(found.kinds)] = values
        found.kinds[name] = kind
    if not found.kinds:
        raise UsageError(
            f"{rows.tables[0].name} has no column of numbers or categories to use. "
            f"To embed a column of text, name it with --text: {some(names) or 'there is none'}."
        )
    found.matrix = found.matrix[:, : len(found.kinds)]
    for kind, plural in (("number", "Numbers"), ("date", "Dates"), ("category", "Categories")):
        if of_kind := [name for name in found.kinds if found.kinds[name] == kind]:
            rows.notes.append(f"{plural}: {some(of_kind, 40)}.")
    return found


def has_leading_zeros(cells: Cells) -> bool:
    """Such as 007 or a postcode, which are names and not amounts."""
    if not is_text(cells):
        return False
    padded = cells.filter(pc.starts_with(cells, "0"))
    return bool(as_mask(pc.match_substring_regex(padded, r"^0\d+$")).any())


def _read(
    rows: Combined, name: str, cells: Cells, kind: str | None, reader: NumberReader
) -> tuple[str, Array | None]:
    if kind == "category" or (kind is None and pa.types.is_boolean(cells.type)):
        return "category", None
    if kind == "date" or (kind is None and pa.types.is_temporal(cells.type)):
        if (seconds := read_dates(name, cells, reader.day_first)) is None:
            raise UsageError(
                f"The column '{name}' must hold dates such as 2024-01-31 or 2024-01-31 09:30. "
                f"Rewrite them, or set `columns: {{{name}: category}}`."
            )
        return "date", seconds
    numbers = reader.read(name, cells)
    strays = int(numbers.strays.sum())
    if kind == "number" or numbers.found >= strays:
        if kind is None and has_leading_zeros(cells):
            return "category", None
        reader.require_no_strays(name, cells, numbers, f"columns: {{{name}: category}}")
        return "number", numbers.values
    dated = None if numbers.found else pc.if_else(numbers.strays, cells, None)
    if dated and (seconds := read_dates(name, dated, reader.day_first)) is not None:
        return "date", seconds
    if numbers.found:
        rows.warnings.append(
            f"The column '{name}' mixes numbers with more words, and is read as categories. "
            "Confirm that in `columns:`, or list the words in `missing:`."
        )
    return "category", None


def _code(word: str) -> float:
    return float(int.from_bytes(content_key(word.encode())[:8], "little") >> 11)  # exact in float64
