"""Data that a program already holds: tensors, arrays, texts and torch Datasets."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from tensorprep.errors import UsageError, some
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.arrays import as_array, as_rows
from tensorprep.tasks.core.remarks import Remarks
from tensorprep.tasks.sources.arrays.pairing import is_pair, named_arrays, pair_up, role_of
from tensorprep.tasks.sources.arrays.rows import Part, scan_arrays
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import split_in_name
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import NO_LABELS
from tensorprep.tasks.sources.fields.spool import Spool
from tensorprep.tasks.sources.memory.spec import MemorySpec


def scan_memory(data: Any, source: MemorySpec, cache: PartCache) -> Scan:
    """Return the rows of anything that `tp.run` takes from memory."""
    if source.fields:
        from tensorprep.tasks.sources.memory.records import scan_records

        return scan_records(data, source)
    if not isinstance(data, Mapping) or not data or not all(map(_is_hugging_face, data.values())):
        return _scan(data, source, cache.index)
    splits = {name: rows for name, rows in data.items() if split_in_name(name) is not None}
    if not splits:
        raise UsageError(f"None of {some(data)} is named train, val or test. Give one of them.")
    scan = _scan(splits, source)
    if others := [name for name in data if name not in splits]:
        scan.warnings.append(f"Not used, since it is not train, val or test: {some(others)}.")
    return scan


def _is_hugging_face(data: Any) -> bool:
    return hasattr(data, "features") and hasattr(data, "column_names")


def _scan(data: Any, source: MemorySpec, index: Index | None = None) -> Scan:
    is_by_split = isinstance(data, Mapping) and all(
        split_in_name(str(key)) is not None for key in data
    )
    sets = dict(data) if is_by_split else {"data": data}
    sets = {name: _with_lists_of_texts(dataset) for name, dataset in sets.items()}
    if any(_is_table(dataset, source, alone=not is_by_split) for dataset in sets.values()):
        from tensorprep.tasks.sources.memory.records import scan_frames

        return scan_frames(sets if is_by_split else {"the data": data}, source)
    if all(isinstance(s, Mapping) or hasattr(s, "ndim") or is_pair(s) for s in sets.values()):
        arrays, remarks = dict(named_arrays(data)), Remarks()
        parts = pair_up(arrays, "the data", source.inputs, source.targets, remarks)
        (scan := scan_arrays(parts, source, index=index)).absorb(remarks)
        return scan
    if any(map(_is_random, sets.values())):
        raise UsageError(
            "The dataset gives other values each time it is read, so each run would store one "
            "random draw, and deal the rows into other splits. Take its random transforms out, and "
            "use an `augment` step; or give `list(dataset)` to store one draw."
        )
    first = next(iter(sets.values()))
    source, classes = _with_keys(first, source)
    spool, parts = Spool(source), []
    for name, dataset in sorted(sets.items(), key=lambda item: split_in_name(item[0]) or 0):
        start, targets = len(spool), []
        for sample, target in _samples(dataset, source):
            spool.add(sample)
            targets.append(target)
        labels = None if any(target is None for target in targets) else _stacked(targets)
        parts.append(Part(name, split_in_name(name), np.arange(start, len(spool)), labels))
    scan = spool.scan(parts, source, classes or getattr(first, "classes", None))
    if scan.labels is not None:
        scan.labels_from = f"each sample's {source.targets or 'second part'}"
    return scan


def _is_table(data: Any, source: MemorySpec, *, alone: bool) -> bool:
    """Return whether data is a table. A frame of numbers in a pair or a split is an array."""
    if _is_hugging_face(data) and not source.text:
        has_images = any(type(kind).__name__ == "Image" for kind in data.features.values())
        return not (source.inputs or has_images)
    if source.text or source.image:
        return True
    if isinstance(data, list):
        is_record = bool(data) and isinstance(data[0], Mapping) and not source.inputs
        return is_record and not any(
            isinstance(value, Image.Image) or getattr(value, "ndim", 0)
            for value in data[0].values()
        )
    frame = data[0] if is_pair(data) else data
    if not hasattr(frame, "columns"):
        return False
    if frame is data and (alone or source.named_columns() or "label" in list(frame.columns)):
        return True
    return as_rows(frame).dtype.kind not in "biuf"


def _with_lists_of_texts(data: Any) -> Any:
    """Return the data with a list in place of a Series or an array of texts."""
    if is_pair(data) and isinstance(texts := _with_lists_of_texts(data[0]), list):
        return texts, list(data[1])
    is_texts = getattr(data, "ndim", 0) == 1 and isinstance(next(iter(data), None), str)
    return list(data) if is_texts else data


def _with_keys(dataset: Any, source: MemorySpec) -> tuple[MemorySpec, list[str] | None]:
    """Return the settings with the keys of dicts' inputs and targets, and any classes' names."""
    is_sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)
    if source.inputs or not is_sized or not isinstance(item := dataset[0], Mapping):
        return source, None
    pictures = [key for key in item if isinstance(item[key], Image.Image)]
    inputs = pictures or [key for key in item if role_of(str(key)) == "inputs"]
    inputs = [source.image] if source.image else inputs
    features = getattr(dataset, "features", {})
    targets = [key for key in item if role_of(str(key)) == "targets"]
    targets = targets or [key for key in features if hasattr(features[key], "names")]
    if named := source.targets or source.label:
        targets = [] if named == NO_LABELS else [named]
    if len(inputs) != 1 or len(targets) > 1:
        return source, None
    keys = {"inputs": inputs[0], "targets": next(iter(targets), None)}
    feature = features.get(keys["targets"])
    return source.model_copy(update=keys), getattr(feature, "names", None)


def _samples(dataset: Any, source: MemorySpec) -> Iterator[tuple[Any, Any]]:
    if isinstance(dataset, tuple) and len(dataset) == 2 and isinstance(dataset[0], list):
        if len(dataset[0]) != len(dataset[1]):
            raise UsageError(f"There are {len(dataset[0])} inputs but {len(dataset[1])} targets.")
        yield from zip(*dataset, strict=True)
        return
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise UsageError(
            f"A {type(dataset).__name__} cannot be a source. Give a path, a tensor, an array, a "
            "list, a pair of those, or a Dataset that has a length."
        )
    for item in map(dataset.__getitem__, range(len(dataset))):
        if isinstance(item, Mapping):
            if source.inputs not in item or (source.targets and source.targets not in item):
                raise UsageError(
                    f"Samples have the keys {list(item)}. Name `inputs` and `targets`."
                )
            yield item[source.inputs], item.get(source.targets)
        elif isinstance(item, tuple):
            yield item[0], item[1] if len(item) > 1 else None
        else:
            yield item, None


def _stacked(targets: list[Any]) -> Array:
    try:
        return np.stack([as_array(target) for target in targets]) if targets else np.empty(0, int)
    except ValueError as error:
        raise UsageError("The targets have several shapes. Give them one.") from error


def _is_random(dataset: Any) -> bool:
    def first() -> bytes:
        item = dataset[0]
        sample = item[0] if isinstance(item, tuple) else item
        return as_array(sample).tobytes() if hasattr(sample, "size") else b""

    return (
        not isinstance(dataset, list | tuple)
        and hasattr(dataset, "__len__")
        and hasattr(dataset, "__getitem__")
        and len(dataset) > 0
        and len({first() for _ in range(8)}) > 1
    )
