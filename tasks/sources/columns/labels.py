"""Read a table's labels: classes, numbers, or several of either for each row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError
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
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.sources.columns.label_kinds import are_classes, require_single_classes
from tensorprep.tasks.sources.columns.spec import TableSpec


def read_labels(
    rows: Combined, names: list[str], source: TableSpec, reader: NumberReader
) -> tuple[Array, list[str], Array]:
    """The labels, the classes, and which rows have no label."""
    columns = {name: rows.cells(name, everywhere=False) for name in names}
    (name, cells), *others = columns.items()
    if pa.types.is_struct(cells.type) or (is_list(cells) and cells.type.value_type.num_fields):
        raise UsageError(
            f"The label column '{name}' holds objects or nested lists. Name another, or set "
            "`label: none`."
        )
    cells = written_lists(cells, unquoted=bool(source.label_separator))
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
            require_single_classes(name, classes)
    else:
        labels = _amounts(name, cells, reader)
    for counter, values in rows.counters.items() if classes and labels.ndim == 1 else ():
        require_unsorted(labels, counter, values)
    how = f"{len(classes):,} classes" if classes else "numbers"
    per_row = ", several for each row" if labels.ndim > 1 else ""
    rows.notes.append(f"Label: {', '.join(names)} ({how}{per_row}).")
    is_absent = labels < 0 if labels.dtype.kind == "i" else np.isnan(labels)
    return labels, classes, np.asarray(is_absent.reshape(len(labels), -1).any(axis=1))


def _is_class(
    name: str, cells: Cells, source: TableSpec, reader: NumberReader, notes: list[str]
) -> bool:
    if source.label_type or source.classes is not None:
        return source.label_type != "number"
    return are_classes(name, cells, reader, notes)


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


def _several(name: str, cells: Cells, source: TableSpec) -> tuple[Array, list[str]]:
    if not is_list(cells):  # an empty cell is then a row without tags
        cells = pc.split_pattern(as_text(cells).fill_null(""), source.label_separator)
    cells = cells.combine_chunks()
    items, owners, is_absent = (
        cells.flatten(),
        np.asarray(pc.list_parent_indices(cells)),
        is_null(cells),
    )
    classes: list[str] = []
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
    else:
        words = pc.utf8_trim_whitespace(as_text(items))
        numbers, classes = _classes(pc.if_else(pc.equal(words, ""), None, words))
        labels = np.zeros((len(cells), len(classes)), np.float32)
        labels[owners[numbers >= 0], numbers[numbers >= 0]] = 1
    labels[is_absent] = np.nan
    return labels, classes
