"""Dicts and data frames in memory, whose texts and numbers are read as a table's would be."""

from collections.abc import Iterator, Mapping, Sized
from datetime import date
from numbers import Number
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.storage.index.database import Index
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.codecs.tables.formats.values import table_of_values
from tensorprep.tasks.sources.arrays.pairing import is_pair
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.fields.spool import SpooledField
from tensorprep.tasks.sources.memory.spec import MemorySpec
from tensorprep.tasks.sources.tables.scanning import scan_tables


def scan_records(data: Any, source: MemorySpec) -> Scan:
    is_by_split = isinstance(data, Mapping) and all(
        split_in_name(str(name)) is not None for name in data
    )
    sets = dict(data) if is_by_split else {"the data": data}
    if all(hasattr(each, "columns") for each in sets.values()):
        return scan_frames(sets, source)
    keys = {
        key: name
        for name, spec in source.fields.items()
        if spec.kind != "features"
        for key in spec.columns(name)
    }
    held = {name: SpooledField(source.fields[name].kind, source) for name in keys.values()}
    named = {*source.named_columns(), "label"}
    named |= {key for name, spec in source.fields.items() for key in spec.columns(name)}
    frames, row = {}, 0
    for part in sorted(sets, key=lambda name: split_in_name(name) or 0):
        cells = []
        for record in _records(sets[part]):
            plain = {}
            for key, value in record.items():
                is_array = key in keys and source.fields[keys[key]].kind == "array"
                if key in keys and (is_array or not _is_cell(value)):
                    held[keys[key]].add(row, value)
                elif _is_cell(value) or key in named:
                    plain[key] = value.tolist() if hasattr(value, "tolist") else value
            cells.append(plain)
            row += 1
        names = dict.fromkeys(key for plain in cells for key in plain)
        frames[part] = {key: [plain.get(key) for plain in cells] for key in names}
        frames[part] = frames[part] or {"row": [*range(len(cells))]}
    return scan_frames(frames, source, {name: own for name, own in held.items() if own.rows})


def _records(data: Any) -> Iterator[Mapping[Any, Any]]:
    """Each is read once, since a Dataset may be slow or random."""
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


def scan_frames(
    frames: dict[str, Any], source: MemorySpec, held: dict[str, SpooledField] | None = None
) -> Scan:
    names = sorted(frames, key=lambda name: split_in_name(name) or 0)
    tables = [_table(name, frames[name], source.text_columns()) for name in names]
    return scan_tables(tables, [], source, PartCache(Index(None), source), held=held)


def _table(name: str, data: Any, texts: list[str]) -> RawTable:
    if not is_pair(data):
        return table_of_values(name, data, texts=texts)
    table = table_of_values(name, data[0], texts=texts)
    labels = table_of_values(name, {"label": data[1]})
    if len(labels) != len(table) or "label" in table.columns:
        raise UsageError(
            f"In {name}, a frame needs one target for each row, and no column 'label' of its own. "
            "Or give one frame, and name its column of labels with `label`."
        )
    table.columns |= labels.columns
    return table
