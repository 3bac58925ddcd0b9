"""Read rows that are given to `transform`, as the source's own were read."""

import inspect
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from traceback import walk_stack
from typing import Any

import numpy as np
import pyarrow as pa

from tensorprep.errors import UsageError, some
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.features import read_features
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.formats import read_table
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, encode, is_null, is_text
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name
from tensorprep.tasks.codecs.tables.formats.values import table_of_values
from tensorprep.tasks.codecs.tables.lists import spread_vectors
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.core.files.walk import walk

_INSIDE = ("tensorprep.", "contextlib")
# pandas reads each of these as NaN.
_NOTHING = {
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN",
    "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null",
}  # fmt: skip


class _NewRows(Dialect):
    """How the source was written, with the names of its features, which may have dots."""

    names: list[str]

    def all_columns(self) -> list[str]:
        return [*dict.fromkeys(self.names)]


def read_new_rows(
    given: Any, schema: dict[str, Any], dialect: dict[str, Any], categories: dict[str, list[str]]
) -> Array:
    """Return the features of a file's rows, or of rows in memory, in the columns of a schema."""
    kinds = dict(schema["columns"])
    source = _NewRows(**dialect, names=[re.sub(r"\[\d+\]$", "", name) for name in kinds])
    if isinstance(given, str | os.PathLike):
        table = read_table(walk(Path(given)).files[0], source)
    elif isinstance(given, Mapping) and any(np.ndim(value) == 0 for value in given.values()):
        raise UsageError("transform() takes a batch. Put a single row in a list.")
    else:
        table = table_of_values("the samples", given, source)
    for place, reason in table.rejected:
        raise UsageError(f"Cannot transform {place}: {reason}.")
    are_values = not isinstance(given, str | os.PathLike)
    spread_vectors(table, whole=kinds)
    for name, cells in table.columns.items():
        if kinds.get(name) == "category":
            known = categories.get(name)
            is_parsed = are_values and not _is_as_written(given, name)
            table.columns[name] = _as_in_training(name, cells, known, are_values=is_parsed)
    rows = Combined([table])
    names = [rows.find("transform", name) for name in kinds]
    found = read_features(rows, names, kinds, NumberReader(rows, source))
    for name, unit in found.units.items():
        if unit != (known := schema.get("units", {}).get(name)):
            raise UsageError(
                f"The column '{name}' is in {unit}, but the source's is "
                f"{f'in {known}' if known else 'without a unit'}. Convert it."
            )
    return found.matrix.rows(np.arange(len(rows)))


def _is_as_written(given: Any, name: str) -> bool:
    """Return whether a column holds only strings, so that no NaN stands for a word like NA."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(given, list):
        pairs = ((title, [cell]) for row in given for title, cell in row.items())
    else:
        pairs = given.items() if hasattr(given, "items") else ()
    cells = [cell for title, column in pairs if column_name(title) == name for cell in column]
    return bool(cells) and all(isinstance(cell, str) for cell in cells)


def _as_in_training(name: str, cells: Cells, known: list[str] | None, *, are_values: bool) -> Cells:
    """Return categories as the fit spelled them: a frame has NaN and 7 for NA and 007."""
    if pa.types.is_nested(cells.type):
        return cells
    if known is None:
        if are_values and (cells.null_count or not is_text(cells)):
            _warn(
                f"The column '{name}' has values that a file may have spelled otherwise, such as "
                "NaN for NA, and no fit tells how. Give the file's path, or its cells as text."
            )
        return cells
    words, positions = encode(cells)
    spellings: dict[object, list[str]] = {}
    for word in sorted(known):
        spellings.setdefault(_value(word), []).append(word)
    given, unseen = [*words, ""] if is_null(cells).any() else words, []
    for at, word in enumerate(given):
        is_truth = word.lower() in ("true", "false") and word not in known
        was_parsed = is_truth or (are_values and not (word and is_text(cells)))
        same = spellings.get(_value(word), []) if was_parsed else {word}.intersection(known)
        if not same:
            unseen.append(repr(word))
            continue
        given[at] = word if word in same else min(same)
        if len(same) > 1:
            raise UsageError(
                f"The column '{name}' has a value that may stand for any of "
                f"{some(map(repr, same))}. Give the file's path, or its cells as text, with "
                "'' for an empty one."
            )
    if unseen:
        _warn(
            f"The column '{name}' has categories that the fit has not seen: {some(unseen)}. "
            "Its features are all zero there."
        )
    return pa.array([word or None for word in given], pa.string()).take(
        positions % max(len(given), 1)
    )


def _value(word: str) -> object:
    if word in _NOTHING:
        return None
    with suppress(ValueError):
        return float(word) if "." in word or "e" in word.lower() else int(word)
    return word.lower() if word.lower() in ("true", "false") else word


def _warn(message: str) -> None:
    """Warn at the line of whoever called into tensorprep."""
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe())
    ]
    depth = next(at for at, name in enumerate(modules) if not name.startswith(_INSIDE))
    warnings.warn(message, stacklevel=depth + 1)
