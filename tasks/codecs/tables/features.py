"""Decide what each feature column holds, and turn them all into one float64 matrix."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, nearly_the_same, some
from tensorprep.storage.backend import scratch
from tensorprep.storage.keys import Array, content_key
from tensorprep.tasks.codecs.tables.dates import has_dates, has_day_numbers, read_dates
from tensorprep.tasks.codecs.tables.formats.amounts import Amounts
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    bytes_of,
    chunks_of,
    encode,
    is_binary,
    is_text,
)
from tensorprep.tasks.codecs.tables.identifiers import (
    counts_rows,
    identifies_rows,
    names_groups,
    was_shuffled,
)
from tensorprep.tasks.codecs.tables.matrix import Matrix
from tensorprep.tasks.codecs.tables.numbers import NumberReader, has_leading_zeros
from tensorprep.tasks.core.remarks import Doubt, UnclearError

MAX_CATEGORIES = 1000
_FEW, _SAMPLE = 50, 1000
_MANY_STRAYS = 10
_FEW_WORDS = 3  # so few may all mean that a number is missing
_ID_NOTE = (
    "The column '{}' looks like a row's number or id, and is not used. Set it to number, category "
    "or ignore in `columns:`, or name it in `id:`, or in `image:` if it names image files."
)
_COUNTER_NOTE = (
    "The column '{0}' counts the rows, and is not used. If it is an amount, such as a day, set "
    "`columns: {{{0}: number}}`."
)


@dataclass
class Features:
    held: Array  # has room for all columns but those of amounts
    kinds: dict[str, str] = field(default_factory=dict)  # of the matrix's columns
    words: dict[float, str] = field(default_factory=dict)  # what each hash stands for
    units: dict[str, str] = field(default_factory=dict)  # by column
    # The columns that draw a row's split: with its counter, and with each unit as it is written.
    drawing: list[Array | Amounts] = field(default_factory=list)
    draws_by_matrix: bool = True
    _columns: list[Array | Amounts] = field(default_factory=list)
    _width: int = 0  # of the part of `held` that is filled

    @property
    def matrix(self) -> Matrix:
        return Matrix(self._columns, self.held[:, : self._width])

    def add(self, name: str, kind: str, values: Array | Amounts) -> None:
        if not isinstance(values, Amounts):
            self.held[:, self._width] = values
            values, self._width = self.held[:, self._width], self._width + 1
        self.kinds[name] = kind
        self._columns.append(values)
        self.drawing.append(values)


def read_features(
    rows: Combined, names: list[str], given: dict[str, str], reader: NumberReader
) -> Features:
    """Return the features in some columns. `given` has the kinds that the settings fix."""
    amounts = {name: cells for name, cells in rows.amounts.items() if name not in given}
    width = sum(name not in amounts for name in names)
    found = Features(scratch.empty((len(rows), width), np.float64, order="F"))
    ids, counters = list[str](), dict[str, Array]()
    for name in names:
        if name in amounts:
            found.add(name, "number", amounts[name])
            continue
        cells = rows.cells(name)
        if pa.types.is_nested(cells.type):
            raise UsageError(
                f"The column '{name}' holds objects, or lists that are not equally long vectors. "
                f"Set the source's `fields: [{name}]` to read it whole, `text: {name}.KEY` for a "
                f"text in it, or `columns: {{{name}: ignore}}`."
            )
        if is_binary(cells.type):
            raise UsageError(
                f"The column '{name}' holds bytes. Set the source's `fields: {{{name}: {{as: "
                f"audio}}}}` with their kind, or `columns: {{{name}: ignore}}`."
            )
        kind, values, unit = _read(rows, name, cells, given.get(name), reader)
        if values is None:
            _add_category(found, rows, name, cells, is_given=name in given)
        elif unit:
            found.add(name, kind, values)
            found.units[name], found.draws_by_matrix = unit, False
            found.drawing[-1] = _codes(*encode(cells))
        elif name in given or kind != "number":
            found.add(name, kind, values)
        elif identifies_rows(name, values):
            rows.notes.append(_ID_NOTE.format(name))
        elif counts_rows(name, values, rows.files):
            found.drawing.append(counters.setdefault(name, values))
        else:
            found.add(name, kind, values)
            ids += [name] * names_groups(name, values)
            rows.counters |= {name: values} if was_shuffled(name, values) else {}
    _settle_counters(found, rows, counters)
    if not found.kinds:
        raise UsageError(
            f"{rows.tables[0].name} has no column of numbers or categories to use. "
            f"To embed a column of text, name it with --text: {some(names) or 'there is none'}. "
            "For a column that names images, set the source's `image:`. For a prompt and its "
            "answer, set `fields: {chat: {column: [PROMPT, ANSWER], as: chat}}`. To forecast a "
            "column from its own past, name it in the loaders' `target`, and not in `label`."
        )
    if ids:
        raise UnclearError(_id_doubt(ids))
    for kind, plural in (("number", "Numbers"), ("date", "Dates"), ("category", "Categories")):
        names = [name for name in found.kinds if found.kinds[name] == kind]
        names = [
            f"{name} (in {found.units[name]})" if name in found.units else name for name in names
        ]
        if counts := Counter(re.sub(r"\[\d+\]$", "", name) for name in names):
            shown = (f"{name} ({n:,} values)" if n > 1 else name for name, n in counts.items())
            rows.notes.append(f"{plural}: {some(shown, 40)}.")
    return found


def _add_category(
    found: Features, rows: Combined, name: str, cells: Cells, *, is_given: bool
) -> None:
    words, positions = encode(cells)
    if not is_given and _is_like_an_id(len(words), cells):
        rows.warnings.append(
            f"The column '{name}' has {len(words):,} different values, and is not used. "
            "Set it to category or ignore in `columns:`, or embed it with --text."
        )
    elif not is_given and len(words) == len(cells) and identifies_rows(name, positions):
        rows.notes.append(_ID_NOTE.format(name))
    else:
        if alike := nearly_the_same(words):
            rows.warnings.append(f"The column '{name}' has {alike} as separate categories.")
        found.words.update(zip(map(_code, words), words, strict=True))
        found.add(name, "category", _codes(words, positions))


def _settle_counters(found: Features, rows: Combined, counters: dict[str, Array]) -> None:
    """Make features of the columns that count the rows, but only if there are no others."""
    if found.kinds:
        found.draws_by_matrix &= not counters
        rows.notes += map(_COUNTER_NOTE.format, counters)
        return
    for name, values in counters.items():
        found.add(name, "number", values)
    rows.counters |= counters


def _id_doubt(names: list[str]) -> Doubt:
    return (
        f"Numbers that are named like ids would be used as amounts: {some(map(repr, names))}.",
        {
            f"Rows with the same '{names[0]}' must share a split.": {"group": names[0]},
            "They are categories.": {"columns": dict.fromkeys(names, "category")},
            "They are no features.": {"columns": dict.fromkeys(names, "ignore")},
            "They are amounts.": {"columns": dict.fromkeys(names, "number")},
        },
    )


def _read(
    rows: Combined, name: str, cells: Cells, kind: str | None, reader: NumberReader
) -> tuple[str, Array | None, str | None]:
    """Return the column's kind, its values unless it has categories, and their unit."""
    if kind == "category" or (kind is None and pa.types.is_boolean(cells.type)):
        return "category", None, None
    if pa.types.is_temporal(cells.type) and kind != "number":
        return "date", _dates(name, cells, reader), None
    if kind is None and _are_words(name, cells, reader):
        return "category", None, None
    numbers = reader.read(name, cells)
    strays = cells if numbers.strays.all() else cells.filter(numbers.strays)
    if kind != "number" and (kind or has_dates(strays) or has_day_numbers(name, numbers)):
        present = pc.if_else(numbers.strays | ~np.isnan(numbers.values), cells, None)
        if kind:
            return "date", _dates(name, present, reader), None
        if (seconds := read_dates(name, present, reader)) is not None:
            return "date", seconds, None
    if kind == "number" or numbers.found >= len(strays):
        if kind is None and (has_leading_zeros(cells) or _are_codes(cells, strays)):
            return "category", None, None
        reader.require_no_strays(name, cells, numbers, f"columns: {{{name}: category}}")
        return "number", numbers.values, numbers.unit
    if numbers.found:
        words, evidence = pc.unique(strays), f"The column '{name}' mixes numbers with more words"
        if len(words) <= _FEW_WORDS < len(np.unique(numbers.values[~np.isnan(numbers.values)])):
            readings = {
                "The words stand for a missing number.": {"missing": words.to_pylist()},
                "Each value is a category.": {"columns": {name: "category"}},
            }
            raise UnclearError((f"{evidence}: {some(words.to_pylist())}.", readings))
        rows.notes.append(f"{evidence}, and is read as categories.")
    return "category", None, None


def _are_words(name: str, cells: Cells, reader: NumberReader) -> bool:
    """Return whether a long column has no digit, and its start shows it to be one of words."""
    if len(cells) <= _SAMPLE or not is_text(cells):
        return False
    contents = (bytes_of(chunk)[1] for chunk in chunks_of(cells))
    if any(((content >= ord("0")) & (content <= ord("9"))).any() for content in contents):
        return False
    strays = cells[:_SAMPLE].filter(reader.read(name, cells[:_SAMPLE]).strays)
    return len(strays) >= _FEW and not has_dates(strays)


def _dates(name: str, cells: Cells, reader: NumberReader) -> Array:
    if (seconds := read_dates(name, cells, reader)) is None:
        raise UsageError(
            f"The column '{name}' must hold dates such as 2024-01-31 or 2024-01-31 09:30. "
            f"Rewrite them, or set `columns: {{{name}: category}}`."
        )
    return seconds


def _is_like_an_id(words: int, cells: Cells) -> bool:
    return words > min(MAX_CATEGORIES, max(_FEW, len(cells) / 2))


def _are_codes(cells: Cells, strays: Cells) -> bool:
    """Return whether the cells are codes such as tickets, most of which are digits alone."""
    has_many_words = len(pc.unique(strays)) >= _MANY_STRAYS
    return has_many_words and _is_like_an_id(len(pc.unique(cells)), cells)


def _codes(words: list[str], positions: Array) -> Array:
    return np.array([*map(_code, words), np.nan])[positions]


def _code(word: str) -> float:
    return float(int.from_bytes(content_key(word.encode())[:8], "little") >> 11)  # exact in float64
