"""Data that a program already holds: tensors, arrays, texts and torch Datasets."""

import io
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from tensorprep.errors import UsageError
from tensorprep.storage.index import Index
from tensorprep.storage.keys import Array, Positions, as_keys, content_key
from tensorprep.tasks.sources.arrays import Part, as_array, part_labels, scan_arrays
from tensorprep.tasks.sources.layout import split_in_name
from tensorprep.tasks.sources.pairing import is_pair, named_arrays, pair_up
from tensorprep.tasks.sources.scan import Scan, position_ids, source_splits
from tensorprep.tasks.sources.spec import SourceSpec
from tensorprep.tasks.sources.texts import scan_texts
from tensorprep.tasks.steps.decode import to_rgb


def scan_memory(data: Any, source: SourceSpec) -> Scan:
    if source.text or hasattr(data, "columns"):  # a data frame, or a list of dicts
        from tensorprep.tasks.sources.tables.formats import table_of_values
        from tensorprep.tasks.sources.tables.scanning import scan_tables

        return scan_tables([table_of_values("the data", data)], [], source, Index(None))
    is_by_split = isinstance(data, Mapping) and all(
        split_in_name(str(key)) is not None for key in data
    )
    sets = dict(data) if is_by_split else {"data": data}
    if all(isinstance(s, Mapping) or hasattr(s, "ndim") or is_pair(s) for s in sets.values()):
        parts = pair_up(dict(named_arrays(data)), "the data", source.inputs, source.targets)
        return scan_arrays(parts, source)
    spool, parts = _Spool(), []
    for name, dataset in sorted(sets.items(), key=lambda item: split_in_name(item[0]) or 0):
        start, targets = len(spool), []
        for sample, target in _samples(dataset, source):
            spool.add(sample)
            targets.append(target)
        labels = None if any(target is None for target in targets) else _stacked(targets)
        parts.append(Part(name, split_in_name(name), np.arange(start, len(spool)), labels))
    scan = spool.scan(parts, source, getattr(next(iter(sets.values())), "classes", None))
    if any(map(_is_random, sets.values())):
        scan.warnings.append(
            "The dataset gives other values each time it is read, so no run can reuse another's "
            "work. Take its random transforms out, and use an `augment` step."
        )
    return scan


def _samples(dataset: Any, source: SourceSpec) -> Iterator[tuple[Any, Any]]:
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
        and len(dataset) > 0
        and len({first() for _ in range(8)}) > 1
    )


class _Spool:
    """Each sample is read once, into a file: a Dataset may be slow, random or beyond memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (a mapping outlives it)
        self._texts: list[str] = []
        self._shapes: list[tuple[int, ...]] = []
        self._first: tuple[str, np.dtype[Any]] | None = None

    def __len__(self) -> int:
        return len(self._texts) + len(self._shapes)

    def add(self, sample: Any) -> None:
        if isinstance(sample, str):
            self._require_like_first("text", np.dtype(str))
            self._texts.append(sample)
            return
        if is_picture := isinstance(sample, Image.Image):
            sample = sample if sample.mode == "L" else to_rgb(sample)
        array = as_array(sample)
        if array.dtype.kind not in "biuf":
            raise UsageError(
                f"Sample {len(self)} is a {type(sample).__name__}, not numbers or text."
            )
        self._require_like_first(
            "a picture" if is_picture else f"{array.dtype}{list(array.shape)}", array.dtype
        )
        self._shapes.append(array.shape)
        self._file.write(array.tobytes())

    def scan(self, parts: list[Part], source: SourceSpec, classes: Any) -> Scan:
        """`parts` have the positions of their samples as inputs."""
        classes = [str(name) for name in classes] if isinstance(classes, list | tuple) else None
        if self._first is None:
            raise UsageError("The data has no rows.")
        self._file.flush()
        if len(set(self._shapes)) == 1:
            rows = np.asarray(
                np.memmap(self._file, self._first[1], "r", 0, (len(self), *self._shapes[0]))
            )
            starts = np.cumsum([0, *(len(part.inputs) for part in parts)])
            for part, start in zip(parts, starts, strict=False):
                part.inputs = rows[start : start + len(part.inputs)]
            return scan_arrays(parts, source, classes)
        lengths = [len(part.inputs) for part in parts]
        ids = position_ids([(part.name, part.split) for part in parts], lengths)
        scan = scan_texts(ids, self._texts) if self._texts else self._scan_pictures(ids)
        scan.labels, scan.classes = part_labels(parts, source, classes)
        scan.splits = source_splits([(part.name, part.split) for part in parts], lengths)
        scan.ids_are_positions = True
        return scan

    def _scan_pictures(self, ids: list[str]) -> Scan:
        pixels = np.memmap(self._file, np.uint8, "r")
        starts = np.cumsum([0, *map(np.prod, self._shapes)])

        def as_file(row: int) -> bytes:
            picture = Image.fromarray(
                pixels[starts[row] : starts[row + 1]].reshape(self._shapes[row])
            )
            picture.save(file := io.BytesIO(), "PPM")
            return file.getvalue()

        def read(rows: Positions) -> list[bytes]:
            return [as_file(row) for row in rows]

        return Scan(
            "images", ids, as_keys(content_key(as_file(row)) for row in range(len(self))), read
        )

    def _require_like_first(self, form: str, dtype: np.dtype[Any]) -> None:
        self._first = self._first or (form, dtype)
        if form != self._first[0]:
            raise UsageError(
                f"Sample {len(self)} is {form}, but the first is {self._first[0]}. "
                "Give all samples one dtype and shape, or give PIL images."
            )
