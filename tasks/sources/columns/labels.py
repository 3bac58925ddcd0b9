"""Read a table's labels: classes, numbers, or several of either for each row."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError
from tensorprep.storage.format.labels import Labels, Tags
from tensorprep.storage.format.table import NO_LABEL
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    as_text,
    encode,
    is_list,
    is_null,
)
from tensorprep.tasks.codecs.tables.identifiers import require_unsorted
from tensorprep.tasks.codecs.tables.lists import written_lists
from tensorprep.tasks.codecs.tables.numbers import NumberReader, has_leading_zeros
from tensorprep.tasks.core.remarks import UnclearError
from tensorprep.tasks.sources.columns.spec import TableSpec

_FEW_CLASSES = 20
_CLASS_NAME = re.compile("label|class|categor|intent|(?<![a-z])id(?![a-z])")


def read_labels(
    rows: Combined, names: list[str], source: TableSpec, reader: NumberReader
) -> tuple[Labels, list[str], Array]:
    """Return the labels, the classes, and a mask of the rows that have no label."""
    columns = {name: rows.cells(name, everywhere=False) for name in names}
    (name, cells), *others = columns.items()
    if (cells.type.value_type if is_list(cells) else cells.type).num_fields:
        raise UsageError(
            f"The label column '{name}' holds objects or nested lists. Name another, or a part "
            f"of it as in `label: {name}.KEY`, or set `label: none`."
        )
    cells = written_lists(cells, unquoted=bool(source.label_separator))
    labels: Labels
    classes: list[str] = []
    if others:
        labels = np.stack([_amounts(n, c, reader) for n, c in columns.items()], axis=1)
    elif is_list(cells) or source.label_separator:
        labels, classes = _several(name, cells, source)
    elif class_names := rows.tables[0].class_names.get(name):
        labels, classes = np.array(cells.fill_null(NO_LABEL), np.int64), class_names
        if labels.max() >= len(classes):
            raise UsageError(f"The column '{name}' has classes that its file does not name.")
    elif _is_class(name, cells, source, reader, rows.notes):
        labels, classes = _classes(cells)
        if not source.label_type and source.classes is None:
            _require_single_classes(name, classes)
    else:
        labels = _amounts(name, cells, reader)
    for counter, values in rows.counters.items() if classes and labels.ndim == 1 else ():
        require_unsorted(np.asarray(labels), counter, values)
    how = f"{len(classes):,} classes" if classes else "numbers"
    per_row = ", several for each row" if labels.ndim > 1 else ""
    rows.notes.append(f"Label: {', '.join(names)} ({how}{per_row}).")
    if isinstance(labels, Tags):
        return labels, classes, labels.is_absent
    is_absent = labels < 0 if labels.dtype.kind == "i" else np.isnan(labels)
    return labels, classes, np.asarray(is_absent.reshape(len(labels), -1).any(axis=1))


def _is_class(
    name: str, cells: Cells, source: TableSpec, reader: NumberReader, notes: list[str]
) -> bool:
    if source.label_type or source.classes is not None:
        return source.label_type != "number"
    return _are_classes(name, cells, reader, notes)


def _classes(cells: Cells) -> tuple[Array, list[str]]:
    words, positions = encode(cells)
    # 2 and 2.0 are one class, and 10 comes after 9.
    keys = [_sort_key(word) for word in words]
    ordered = sorted(set(keys))
    numbers = {key: number for number, key in enumerate(ordered)}
    labels = np.array([*(numbers[key] for key in keys), NO_LABEL], np.int64)[positions]
    return labels, [word for *_, word in ordered]


def _sort_key(word: str) -> tuple[bool, int, str]:
    whole, _, fraction = word.partition(".")
    digits = whole.removeprefix("-")
    if digits.isascii() and digits.isdigit() and len(digits) < 20 and not fraction.strip("0"):
        return False, int(whole), whole
    return True, 0, word


def _amounts(name: str, cells: Cells, reader: NumberReader) -> Array:
    if pa.types.is_nested(cells.type) or pa.types.is_temporal(cells.type):
        raise UsageError(f"The label column '{name}' must hold numbers, but holds {cells.type}.")
    numbers = reader.read(name, cells)
    reader.require_no_strays(name, cells, numbers, "label_type: class")
    return numbers.values.astype(np.float32)


def _is_multi_hot(cells: Cells) -> bool:
    if not pa.types.is_integer(cells.type.value_type):
        return False
    lengths, values = pc.unique(pc.list_value_length(cells.drop_null())), pc.unique(cells.flatten())
    return len(lengths) == 1 and lengths[0].as_py() > 1 and set(values.to_pylist()) <= {0, 1}


def _several(name: str, cells: Cells, source: TableSpec) -> tuple[Labels, list[str]]:
    if not is_list(cells):  # an empty cell is then a row without tags
        cells = pc.split_pattern(as_text(cells).fill_null(""), source.label_separator)
    cells = cells.combine_chunks()
    items, owners, is_absent = (
        cells.flatten(),
        np.asarray(pc.list_parent_indices(cells)),
        is_null(cells),
    )
    if source.label_type == "number" or (
        source.label_type is None and (pa.types.is_floating(items.type) or _is_multi_hot(cells))
    ):
        lengths = np.unique(np.bincount(owners, minlength=len(cells))[~is_absent])
        if len(lengths) != 1:
            raise UsageError(f"The lists in '{name}' differ in length. Try `label_type: class`.")
        labels = np.zeros((len(cells), lengths[0]), np.float32)
        try:
            labels[~is_absent] = np.asarray(items.cast(pa.float64())).reshape(-1, lengths[0])
        except pa.ArrowInvalid as error:
            raise UsageError(f"The label column '{name}' must hold numbers: {error}.") from None
        labels[is_absent] = np.nan
        return labels, []
    words = pc.utf8_trim_whitespace(as_text(items))
    numbers, classes = _classes(pc.if_else(pc.equal(words, ""), None, words))
    if not classes:
        return np.zeros((len(cells), 0), np.float32), []
    rows = np.append(owners[numbers >= 0], np.flatnonzero(is_absent))
    numbers = np.append(numbers[numbers >= 0], np.full(is_absent.sum(), NO_LABEL))
    return Tags.of(rows, numbers, (len(cells), len(classes)), np.arange(len(classes))), classes


def _are_classes(name: str, cells: Cells, reader: NumberReader, notes: list[str]) -> bool:
    """Return whether a label column holds classes, and not amounts."""
    if (
        pa.types.is_boolean(cells.type)
        or pa.types.is_temporal(cells.type)
        or has_leading_zeros(cells)
    ):
        return True
    try:
        numbers = reader.read(name, cells)
    except UnclearError as error:  # its units differ
        raise UnclearError(
            (error.doubt[0], {"They are classes.": {"label_type": "class"}})
        ) from None
    if numbers.found <= numbers.strays.sum():
        return True
    values = np.unique(numbers.values[~np.isnan(numbers.values)])
    if numbers.unit:  # such as "3 stars" or "0.5 mg"
        return len(values) <= min(_FEW_CLASSES, numbers.found / 2)
    if (values != np.rint(values)).any():
        return False
    # Class numbers are few, or else count up from about zero and repeat.
    is_dense = bool(0 <= values[0] <= 1 and values[-1] < 2 * len(values) <= numbers.found)
    if len(values) <= _FEW_CLASSES or not is_dense:
        return is_dense or bool(len(values) <= _FEW_CLASSES and values[-1] <= 100)
    is_named = _CLASS_NAME.search(name)
    is_class = bool(is_named) or not _thin_out(values)
    if not is_named or values[-1] - values[0] >= len(values):
        notes.append(
            f"The label '{name}' has whole numbers from {values[0]:.0f} to {values[-1]:.0f}, which "
            f"are taken for {'classes' if is_class else 'amounts'}. The source's "
            f"`label_type: {'number' if is_class else 'class'}` reads them the other way."
        )
    return is_class


def _thin_out(values: Array) -> bool:
    """Return whether all small values occur but few large ones, as with amounts."""
    quarter = values[-1] / 4
    return bool((values < quarter).sum() > 0.9 * quarter > 1.5 * (values > 3 * quarter).sum())


def _require_single_classes(name: str, classes: list[str]) -> None:
    """Stop if some of the classes look like lists of tags."""
    known = set(classes)
    for separator in "|;,/+ ":
        tags = {word: {tag.strip() for tag in word.split(separator)} for word in classes}
        several = [word for word in classes if len(tags[word]) > 1]
        are_few = 2 * len(set().union(*tags.values())) < len(classes)
        mixes = several if are_few or separator == "|" else [w for w in several if tags[w] <= known]
        # "ace of spades" and "two of hearts" are names.
        are_names = separator == " " and len(set(map(len, tags.values()))) == 1
        if mixes and not are_names:
            readings = {
                "They list several labels.": {"label_separator": separator},
                "Each cell is one class.": {"label_type": "class"},
            }
            raise UnclearError(
                (f"The label '{name}' has cells such as {mixes[0][:60]!r}.", readings)
            )
