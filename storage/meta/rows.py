"""What every row has, as columns like those of its metadata: an id, a label and a split."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.storage.format.ids import Ids
from tensorprep.storage.format.labels import NO_LABEL, Labels, are_all_absent, tags_of
from tensorprep.storage.format.table import SPLITS
from tensorprep.storage.keys import Array, offsets_of
from tensorprep.storage.meta.table import Cells

TEXT = pa.large_string()


def id_cells(ids: Ids) -> Cells:
    content = np.ascontiguousarray(ids.joined())
    buffers = [None, pa.py_buffer(np.array([0, len(content)])), pa.py_buffer(content)]
    return pc.split_pattern(pa.Array.from_buffers(TEXT, 1, buffers), "\0").flatten()[: len(ids)]


def split_cells(splits: Array) -> Cells:
    return word_cells(SPLITS, splits)


def label_cells(labels: Labels, classes: list[str]) -> Cells:
    """Return each row's class, list of classes, number or list of numbers. A mask gives null."""
    if classes and labels.ndim == 1:
        return word_cells(classes, np.asarray(labels))
    if classes and labels.ndim == 2:
        tags = tags_of(labels)
        is_class = tags.numbers != NO_LABEL
        edges = offsets_of(np.bincount(tags.rows[is_class], minlength=len(tags)))
        names = word_cells(classes, tags.numbers[is_class])
        return pa.LargeListArray.from_arrays(edges, names, mask=pa.array(tags.is_absent))
    if labels.ndim > 2 or (labels.dtype.kind == "i" and are_all_absent(labels)):
        return pa.nulls(len(labels), TEXT)
    values = pa.array(np.ravel(labels), from_pandas=True)
    if labels.ndim == 1:
        return values
    return pa.LargeListArray.from_arrays(np.arange(len(labels) + 1) * labels.shape[1], values)


def as_integers(words: Cells) -> Cells:
    """Return ids or class names as numbers if all are plainly such, for `<` and `>`."""
    if words.type != TEXT:
        return words
    with suppress(pa.ArrowInvalid):
        words[:100].cast(pa.int64())  # a cast goes on after its first failure
        numbers = words.cast(pa.int64())
        if pc.all(pc.equal(numbers.cast(words.type), words)).as_py():
            return numbers
    return words


def as_seconds(dates: Cells) -> Array:
    """Return the seconds since 1970, with NaN for an empty cell. Numbers stay as they are."""
    if pa.types.is_integer(dates.type) or pa.types.is_floating(dates.type):
        return np.asarray(dates.cast(pa.float64(), safe=False).fill_null(np.nan))
    micros = dates.cast(pa.int64()).cast(pa.float64(), safe=False)
    return np.asarray(np.asarray(micros.fill_null(np.nan)) / 1e6)


def word_cells(words: list[str] | tuple[str, ...], numbers: Array) -> Cells:
    """Return the word at each number, and null for a number that has none."""
    is_absent = (numbers < 0) | (numbers >= len(words))
    return pa.array(words, TEXT).take(pa.array(numbers, mask=is_absent))
