"""The Hub's layout for detection: a column whose records hold `bbox` and `categories`."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np

from tensorprep.errors import Reject, UsageError, counted
from tensorprep.tasks.codecs.images.headers import outline
from tensorprep.tasks.codecs.objects.annotation import Annotation, class_name, distinct
from tensorprep.tasks.codecs.objects.codec import ObjectsCodec
from tensorprep.tasks.codecs.tables.formats.combined import Combined, records_of
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.core.files.opening import read_file
from tensorprep.tasks.core.geometry.view import TURNS
from tensorprep.tasks.core.remarks import UnclearError
from tensorprep.tasks.core.samples import Read, pick
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.objects.boxes import ORDERS, Reading, Written, evidence_of, reading_of
from tensorprep.tasks.sources.tables.embedded import contents_of
from tensorprep.tasks.sources.tables.parts import left_in_parts

_CLASS_KEYS = ("categories", "category", "category_id", "label", "labels")
_MOST_CLASSES = 100_000
_MOST, _FEW = 0.8, 0.03  # shares of the boxes
_LEAD = 10  # an order is ruled out by so many times the misfits of another

Size = list[int] | None


def scan_objects(
    rows: Combined,
    column: str,
    ids: Sequence[str],
    sizes: Callable[[], list[Size]],
    source: TableSpec,
) -> Scan:
    """Return a row for each image's objects. `sizes` gives the width and height of each image."""
    written = [objects for table in rows.tables for objects in _written(table, column)]
    if not (sound := {row: w for row, w in enumerate(written) if not isinstance(w, Reject)}):
        raise UsageError(f"The column '{column}' has no objects: in {rows.place(0)}, {written[0]}.")
    size_of = [None] * len(rows) if source.boxes else sizes()
    evidence = Counter(evidence_of([(objects, size_of[row]) for row, objects in sound.items()]))
    order = source.boxes or _only_order(evidence, column)
    reading = reading_of(evidence, order, order, f"'{column}'")
    annotations = [_annotation(objects, reading) for objects in written]
    counts = Counter[str]()
    for row, annotation in enumerate(annotations):
        counts.update(annotation.counts)
        if annotation.problem:
            rows.problems.setdefault(row, f"in its {column}, {annotation.problem}")
    scan = Scan.of(ObjectsCodec.name, [annotation.sample for annotation in annotations])
    scan.ids, scan.classes = ids, _classes(rows, column, counts)
    scan.extents = np.array([annotation.extent for annotation in annotations], float)
    scan.skip("boxes of no area", sum(annotation.flat for annotation in annotations))
    shares = ", in shares of the photo's sides" * reading.in_shares
    rows.notes.append(
        f"Objects: {column} ({counted(counts.total(), 'object')}, as {ORDERS[order]}{shares})."
    )
    return left_in_parts(scan, partial(_objects_reader, column, reading), rows, source)


def photo_sizes(column: str | None, path: str) -> list[Size]:
    """Return the size of an image file, or of each image that a table embeds in a column."""
    contents = (
        (content for content, _ in contents_of(path, column)) if column else [read_file(path)]
    )
    return [*map(_size, contents)]


def _size(content: bytes) -> Size:
    with suppress(Reject):
        size, turn = outline(BytesIO(content), "an image")
        # The boxes of a photo on its side may be for either of its shapes.
        return [max(size)] * 2 if turn in TURNS and TURNS[turn][0] else [*size]
    return None


def _only_order(evidence: Counter[str], column: str) -> str:
    """Return the one order that the boxes' areas and photos leave. The Hub itself fixes none."""
    orders = [o for o in ORDERS if evidence[f"{o} areas"] >= _MOST * evidence["areas"]] or [*ORDERS]
    misfits = {order: evidence[f"{order} misfits"] for order in orders}
    too_many = max(_LEAD * min(misfits.values()), _FEW * evidence["boxes"], 1)
    fitting = [order for order in orders if misfits[order] <= too_many]
    if len(fitting) == 1 or not evidence["boxes"]:
        return fitting[0]
    readings = {f"Its numbers are {ORDERS[order]}.": {"boxes": order} for order in fitting}
    raise UnclearError((f"The photos do not tell how a bbox of '{column}' is written.", readings))


def _objects_reader(column: str, reading: Reading, table: RawTable) -> Read:
    samples = [_annotation(objects, reading).sample for objects in _written(table, column)]
    return partial(pick, samples)


def _annotation(objects: list[Written] | Reject, reading: Reading) -> Annotation:
    try:
        if isinstance(objects, Reject):
            raise objects
        return reading.annotation(objects, None)
    except Reject as reason:
        return Annotation(problem=str(reason))


def _written(table: RawTable, column: str) -> Iterator[list[Written] | Reject]:
    """Yield each row's objects, or the reason why it has none."""
    names = _class_names(table, column)
    for text in records_of(table, column):
        try:
            yield [_object(each, names) for each in _listed(json.loads(text))]
        except Reject as reason:
            yield reason
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            yield Reject("each object needs a `bbox` of four numbers, and a `category`")


def _listed(record: Any) -> Any:
    """Return a list of objects, given that or a dict with a list for each of their keys."""
    if isinstance(record, list):
        return record
    keys = ["bbox", *(key for key in (*_CLASS_KEYS, "area") if record.get(key))]
    rows = zip(*(record[key] for key in keys), strict=True)
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _object(given: dict[str, Any], names: dict[int, str]) -> Written:
    category = given[next((key for key in _CLASS_KEYS if key in given), "category")]
    if len(numbers := [*map(float, given["bbox"])]) != 4 or isinstance(category, list | dict):
        raise ValueError(given)
    category = int(category) if isinstance(category, float) and not category % 1 else category
    if names and category not in names:
        raise Reject(f"the file names no class {category}")
    name = names.get(category) or class_name(category)
    return Written(name, numbers, area=float(given.get("area") or "nan"))


def _class_names(table: RawTable, column: str) -> dict[int, str]:
    listed = (table.class_names.get(f"{column}.{key}") for key in _CLASS_KEYS)
    return distinct(dict(enumerate(map(class_name, next(filter(None, listed), [])))))


def _classes(rows: Combined, column: str, used: Counter[str]) -> list[str]:
    """Return the classes in the file's own order, so that a category's number stays its label."""
    listed = [name for table in rows.tables for name in _class_names(table, column).values()]
    if not listed and all(name.isdecimal() and int(name) < _MOST_CLASSES for name in used):
        listed = [*map(str, range(max(map(int, used), default=-1) + 1))]
    return [*dict.fromkeys([*listed, *sorted(used)])]
