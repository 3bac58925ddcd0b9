"""Class numbers from a loader's target, such as the words that a service has answered."""

from collections.abc import Sequence

import numpy as np
import torch

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.column import Column
from tensorprep.storage.keys import Array, Positions
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.ragged.shaping import TARGET


def numbered(column: object, classes: Sequence[str], rows: Positions, ids: Sequence[str]) -> Column:
    """Return a column of texts as their positions in `classes`. Those in `rows` must have one."""
    import pyarrow as pa

    from tensorprep.storage.meta.column import MetaColumn

    if not isinstance(column, Column) or column.dtype is not str:
        raise UsageError("`classes` numbers a `target` of texts. Name such a column, or drop it.")
    if isinstance(classes, str) or len(positions := {n: at for at, n in enumerate(classes)}) < len(
        classes
    ):
        raise UsageError("`classes` takes a list of different names.")
    numbers = np.full(len(column), -1)
    numbers[rows] = [positions.get(text, -1) for text in column[rows]]
    if (is_unknown := numbers[rows] < 0).any():
        row = int(rows[is_unknown.argmax()])
        raise UsageError(
            f"'{column.name}' has {column[row][:80]!r} in the row {ids[row]}, which is none of the "
            f"`classes`. Add it, or leave such rows out. {suggest(column[row], classes)}"
        )
    return MetaColumn(column.name, pa.chunked_array([numbers]), column._table)


def classes_to_balance(dataset: RowDataset, has_classes: bool) -> Array:
    """Return each sample's class: its target if that names classes, or else its label."""
    target = dataset.named_columns.get(TARGET)
    if target is not None and len(target.shape) == 1 and _holds_classes(target.dtype):
        values = target[dataset._rows]
        found = np.array(values, object) if isinstance(values, list) else values.numpy()
        numbers: Array = np.unique(found, return_inverse=True)[1]
        if 2 * numbers.max() < len(numbers):  # or most rows have their own, as transcripts do
            return numbers
    if not has_classes or dataset._labels.ndim > 1:
        raise UsageError("`balanced` needs one class label for each row. Pass a sampler.")
    return np.asarray(dataset._labels)


def _holds_classes(dtype: object) -> bool:
    return dtype is str or (isinstance(dtype, torch.dtype) and not dtype.is_floating_point)
