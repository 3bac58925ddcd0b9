"""Read rows that are given to `transform`, as the source's own were read."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.categories import as_in_training
from tensorprep.tasks.codecs.tables.features import read_features
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.formats import read_table
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name
from tensorprep.tasks.codecs.tables.formats.values import table_of_values
from tensorprep.tasks.codecs.tables.lists import spread_vectors
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.core.files.walk import walk


def read_new_rows(
    given: Any, schema: dict[str, Any], dialect: dict[str, Any], categories: dict[str, list[str]]
) -> Array:
    source, kinds = Dialect(**dialect), dict(schema["columns"])
    if isinstance(given, str | os.PathLike):
        table = read_table(walk(Path(given)).files[0], source)
    elif isinstance(given, Mapping) and any(np.ndim(value) == 0 for value in given.values()):
        raise UsageError("transform() takes a batch. Put a single row in a list.")
    else:
        table = table_of_values("the samples", given)
    for place, reason in table.rejected:
        raise UsageError(f"Cannot transform {place}: {reason}.")
    are_values = not isinstance(given, str | os.PathLike)
    spread_vectors(table, whole=kinds)
    for name, cells in table.columns.items():
        if kinds.get(name) == "category":
            known = categories.get(name)
            is_parsed = are_values and not _is_as_written(given, name)
            table.columns[name] = as_in_training(name, cells, known, are_values=is_parsed)
    rows = Combined([table])
    names = [rows.find("transform", name) for name in kinds]
    found = read_features(rows, names, kinds, NumberReader(rows, source))
    for name, unit in found.units.items():
        if unit != (known := schema.get("units", {}).get(name)):
            raise UsageError(
                f"The column '{name}' is in {unit}, but the source's is "
                f"{f'in {known}' if known else 'without a unit'}. Convert it."
            )
    return found.matrix


def _is_as_written(given: Any, name: str) -> bool:
    """Whether that column holds only strings, so that no NaN stands in for a word such as NA."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(given, list):
        pairs = ((title, [cell]) for row in given for title, cell in row.items())
    else:
        pairs = given.items() if hasattr(given, "items") else ()
    cells = [cell for title, column in pairs if column_name(title) == name for cell in column]
    return bool(cells) and all(isinstance(cell, str) for cell in cells)
