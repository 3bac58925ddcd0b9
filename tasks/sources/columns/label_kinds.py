"""Tell classes from amounts and from lists of tags."""

import re

import numpy as np
import pyarrow as pa

from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.features import has_leading_zeros
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.core.remarks import UnclearError

_FEW_CLASSES = 20
_CLASS_NAME = re.compile("label|class|categor|intent|(?<![a-z])id(?![a-z])")


def are_classes(name: str, cells: Cells, reader: NumberReader, notes: list[str]) -> bool:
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
    """All small amounts occur, and few of the large ones."""
    quarter = values[-1] / 4
    return bool((values < quarter).sum() > 0.9 * quarter > 1.5 * (values > 3 * quarter).sum())


def require_single_classes(name: str, classes: list[str]) -> None:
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
