"""Dicts and data frames in memory, whose texts and numbers are read as a table's would be."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from datetime import date
from itertools import chain
from numbers import Number
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.storage.index.database import Index
from tensorprep.storage.records import first_steps, reach
from tensorprep.tasks.codecs.arrays import as_array
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.codecs.tables.formats.values import table_of_values
from tensorprep.tasks.core.files.listing import Files
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.sources.arrays.pairing import is_pair
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import split_in_name
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.fields.spool import SpooledField
from tensorprep.tasks.sources.memory.spec import MemorySpec
from tensorprep.tasks.sources.tables.scanning import scan_tables


def scan_records(data: Any, source: MemorySpec) -> Scan:
    """Return the rows of data with `fields:`. Values that no cell can hold are kept apart."""
    is_by_split = isinstance(data, Mapping) and all(
        split_in_name(str(name)) is not None for name in data
    )
    sets = dict(data) if is_by_split else {"the data": data}
    if all(hasattr(each, "columns") for each in sets.values()):
        return scan_frames(sets, source)
    fields = {
        key: name
        for name, spec in source.fields.items()
        if spec.kind not in ("features", "record", "chat", "objects")
        for key in spec.columns(name)
    }
    held = {name: SpooledField(source.fields[name].kind, source) for name in fields.values()}
    named = {"label", *source.all_columns()}
    named |= {key for title in source.all_columns() for key, _ in first_steps(title)}
    # Lists and dicts become metadata, unless they would be taken for features.
    keeps_json = all(spec.column or spec.kind != "features" for spec in source.fields.values())
    parts: dict[str, list[dict[Any, Any]]] = {}
    rows: list[dict[Any, Any]] = []
    nested: set[str] = set()  # the fields whose lists and dicts have stayed in their cells
    for part in sorted(sets, key=lambda name: split_in_name(name) or 0):
        start = len(rows)
        for record in _records(sets[part]):
            cells = {}
            for key, value in _with_dotted(record, fields).items():
                name = fields.get(key, "")
                if name and _is_held(value, source.fields[name].kind, is_nested=name in nested):
                    held[name].add(len(rows), value)
                elif _is_cell(value) or key in named or (keeps_json and _is_json(value)):
                    cells[key] = value.tolist() if hasattr(value, "tolist") else value
                    nested |= {name} if isinstance(value, list | Mapping) and value else set()
            rows.append(cells)
        parts[part] = rows[start:]
    for key, name in fields.items():
        for row, cells in enumerate(rows) if held[name].rows else ():
            if isinstance(cells.get(key), list | Mapping):  # such as an empty list among arrays
                held[name].add(row, cells.pop(key))
    frames = {
        part: {key: [row.get(key) for row in cells] for key in dict.fromkeys(chain(*cells))}
        or {"row": [*range(len(cells))]}
        for part, cells in parts.items()
    }
    return scan_frames(frames, source, {name: field for name, field in held.items() if field.rows})


def _with_dotted(record: Mapping[Any, Any], titles: Iterable[str]) -> Mapping[Any, Any]:
    """Return a record with an entry for each dotted name that reaches a value in it."""
    dotted = ((title, reach(record, title)) for title in titles if "." in title)
    return {**record, **{title: value for title, value in dotted if value is not None}}


def _is_held(value: Any, kind: str | None, *, is_nested: bool) -> bool:
    """Return whether a field's value is kept apart from the table, as an array or a file is."""
    if kind or not isinstance(value, list | Mapping):
        return kind == "array" or not (
            _is_cell(value) or (kind == "text" and isinstance(value, list | Mapping))
        )
    with suppress(ValueError, TypeError):
        return not is_nested and len(value) > 0 and as_array(value).dtype.kind in "biuf"
    return False


def _records(data: Any) -> Iterator[Mapping[Any, Any]]:
    """Yield each row as a dict. It is read once, since a Dataset may be slow or random."""
    if isinstance(data, Mapping):
        lengths = {key: len(column) for key, column in data.items() if isinstance(column, Sized)}
        if len(lengths) < len(data) or len(set(lengths.values())) != 1:
            raise UsageError(f"Each key of the data needs a value for each row, but has {lengths}.")
        yield from (dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True))
        return
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    for record in map(data.__getitem__, range(len(data))) if is_indexed else [data]:
        if not isinstance(record, Mapping):
            raise UsageError(
                f"With `fields`, each row in memory must be a dict, not a {type(record).__name__}."
            )
        yield record


def _is_cell(value: Any) -> bool:
    return isinstance(value, str | Number | date | None) or getattr(value, "ndim", None) == 0


def _is_json(value: Any) -> bool:
    with suppress(TypeError, ValueError, RecursionError):
        return bool(json.dumps(value))
    return False


def scan_frames(
    frames: dict[str, Any], source: MemorySpec, held: dict[str, SpooledField] | None = None
) -> Scan:
    """Return the rows of some tables in memory, which may be named after their splits."""
    names = sorted(frames, key=lambda name: split_in_name(name) or 0)
    tables = [_table(name, frames[name], source) for name in names]
    return scan_tables(
        tables, [], source, PartCache(Index(None), source), Listing(Files.of([])), held
    )


def _table(name: str, data: Any, source: MemorySpec) -> RawTable:
    if not is_pair(data):
        return table_of_values(name, data, source)
    table = table_of_values(name, data[0], source)
    labels = table_of_values(name, {"label": data[1]}, source)
    if len(labels) != len(table) or "label" in table.columns:
        raise UsageError(
            f"In {name}, a frame needs one target for each row, and no column 'label' of its own. "
            "Or give one frame, and name its column of labels with `label`."
        )
    table.columns |= labels.columns
    return table
