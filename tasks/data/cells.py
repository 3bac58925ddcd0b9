"""A row's values in a few words each."""

import json
import math
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from tensorprep.errors import some
from tensorprep.storage.format.table import NO_LABEL, ROOT, SPLITS
from tensorprep.storage.tensors import dtype_name
from tensorprep.tasks.data.opened import Opened

_MOST_CHARACTERS, _MOST_VALUES, _MOST_CELLS = 240, 6, 30
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def tables_of(data: Opened) -> dict[str, Opened]:
    """Return the data's own table and those of its children, by name."""
    names = (name for name in data._version.children if data._is_above(data._table, name))
    return {data._table: data} | {name: data._view(Opened, name) for name in names}


def first_rows(data: Opened, count: int) -> dict[str, list[dict[str, str]]]:
    """Return the first `count` rows of each table as short texts, by the table's name."""
    return {
        data.name if name == ROOT else name: Cells(table, table.columns).rows(
            range(len(table))[:count]
        )
        for name, table in tables_of(data).items()
    }


class Cells:
    """Formats the values of some columns as short texts."""

    def __init__(self, data: Opened, columns: list[str]) -> None:
        self._data, self._forms = data, {name: data._form(name) for name in columns}
        self._steps = {name: data._step(name.partition(".")[0]) for name in columns}
        self._raw_cells = {name: raw_cells(data, name) for name in columns}
        self._words = dict(pair for raw in self._raw_cells.values() if raw for pair in raw["words"])
        self._features = {name: feature_names(data, name) for name in columns}

    def rows(self, positions: Iterable[int]) -> list[dict[str, str]]:
        table, positions = self._data._rows, [*positions]
        return [
            {"id": table.ids[row], "label": self._label(row), "split": SPLITS[table.splits[row]]}
            | meta
            | {name: self._shown(name, row) for name in self._forms}
            for row, meta in zip(positions, metadata_of(self._data, positions), strict=True)
        ]

    def _label(self, row: int) -> str:
        label, classes = self._data._rows.labels[row], self._data.classes
        if (label == NO_LABEL).all() and label.dtype.kind != "f":
            return ""
        if not classes:
            return _tensor(torch.tensor(label))
        return some(classes[n] for n in (np.flatnonzero(label > 0) if label.ndim else [label]))

    def _shown(self, column: str, row: int) -> str:
        data, (step, _, output) = self._data, column.partition(".")
        words = self._steps[column].in_words(output, lambda other: data[f"{step}.{other}"][row])
        return words or self._cell(column, data[column][row])

    def _cell(self, name: str, value: Any) -> str:
        if self._forms[name].content == "record" or not isinstance(value, Tensor | str | bytes):
            return clipped(json.dumps(value, ensure_ascii=False))
        if not isinstance(value, Tensor):
            return clipped(value) if isinstance(value, str) else decimal(len(value))
        if self._forms[name].content == "classes":
            return some((self._data.classes[number] for number in value.tolist()), _MOST_VALUES)
        if raw := self._raw_cells[name]:
            cells = zip(raw["columns"], value.tolist(), strict=True)
            return some((f"{n}: {self._raw(kind, cell)}" for (n, kind), cell in cells), _MOST_CELLS)
        if features := self._features[name]:
            pairs = zip(features, value.tolist(), strict=True)
            return some(
                (f"{feature}: {score:.3g}" for feature, score in pairs if score), _MOST_CELLS
            )
        return _tensor(value)

    def _raw(self, kind: str, cell: float) -> str:
        if math.isnan(cell):
            return "(empty)"
        if kind == "date":
            return f"{_EPOCH + timedelta(seconds=cell):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")
        return self._words.get(cell, "(a category)") if kind == "category" else f"{cell:.15g}"


def metadata_of(data: Opened, positions: Iterable[int]) -> list[dict[str, str]]:
    """Return the metadata of some rows as short texts, which are empty for an empty cell."""
    rows = np.fromiter(positions, np.int64)
    if not data._meta_types:
        return [{} for _ in rows]
    table = data.meta.select([*data._meta_types])
    found = (table[row : row + 1].to_pylist()[0] for row in rows)  # `take` would copy all chunks
    return [{name: clipped(in_words(value)) for name, value in row.items()} for row in found]


def in_words(value: Any) -> str:
    """Return a cell of metadata as a table would have it."""
    from tensorprep.tasks.codecs.tables.formats.values import text_of_value

    return ", ".join(map(in_words, value)) if isinstance(value, list) else text_of_value(value)


def raw_cells(data: Opened, column: str) -> dict[str, Any] | None:
    """For a column of a table's raw cells, return their names, types and categories' words."""
    if columns := data._form(column).columns:
        return {"columns": columns, "words": data._provenance.get("words", [])}
    return _exported(data, column).get("cells")


def feature_names(data: Opened, column: str) -> list[str] | None:
    """Return the name of each value in a row, if the column comes from a table."""
    if columns := data._form(column).columns:
        return [name for name, _ in columns]
    return (_exported(data, column) or data._statistics(column.partition(".")[0])).get("features")


def _exported(data: Opened, column: str) -> dict[str, Any]:
    is_loaded = not data._run.steps[column.partition(".")[0]].references
    return (is_loaded and data._provenance.get("exported")) or {}


def clipped(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"


def _tensor(value: Tensor) -> str:
    form = f"{dtype_name(value)}{list(value.shape)}"
    if value.ndim < 2:
        numbers = value.flatten()[:_MOST_VALUES].tolist()
        first = ", ".join(str(n) if isinstance(n, int) else f"{n:.4g}" for n in numbers)
        return first if value.numel() <= _MOST_VALUES else f"{form}: {first}, …"
    if value.is_complex() or not value.numel():
        return form
    return f"{form}, from {value.double().min():.4g} to {value.double().max():.4g}"
