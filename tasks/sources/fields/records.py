"""Dicts in memory as rows with fields.

Their texts and numbers make a table, which so gives labels, ids and splits as a file's would.
"""

from collections.abc import Iterator, Mapping, Sized
from datetime import date
from numbers import Number
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.spool import SpooledField
from tensorprep.tasks.sources.tables.frames import scan_frames


def scan_records(data: Any, source: SourceSpec) -> Scan:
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
