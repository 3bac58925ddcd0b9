"""Which rows a dataset or a loader has."""

import unicodedata
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.backend.scratch import counting, where
from tensorprep.storage.format.table import SPLITS
from tensorprep.storage.keys import Array, Positions, runs_at
from tensorprep.tasks.data.opened import Opened

Split: TypeAlias = str | Iterable[Any] | None  # splits, or rows by id, by position or by a mask


def chosen_rows(data: Opened, table: str, split: Split) -> Positions:
    """Return the positions in `table` that a split, some ids, positions or a mask select.

    Ids, positions and masks refer to the rows of `data`, and select their children in `table`.
    """
    rows = data._version.table(table)
    if not len(rows):
        raise UsageError(f"{data._title} has no rows to load. Loosen the condition.")
    if split is None:
        return counting(len(rows))
    if names := _splits_in(split):
        for name in (name for name in names if name not in (present := rows.split_counts())):
            others = "" if name in SPLITS else " Give several splits, or any ids, as a list."
            raise UsageError(
                f"{data.name} has no rows in '{name}'. {suggest(name, present)}{others}"
            )
        return where(np.isin(rows.splits, [*map(SPLITS.index, names)], kind="sort"))
    if not data._is_above(data._table, table):
        raise UsageError("That column lies in another table. Choose the rows in data.table(...).")
    chosen = _positions(data, split)
    if table != data._table:
        parents = data._version.ancestors(table, data._table)
        chosen = runs_at(np.searchsorted(parents, np.arange(len(data) + 1)), chosen)
    if not len(chosen):
        raise UsageError("No row is chosen. Name a split, or give some ids or positions.")
    return chosen


def is_for_training(split: Split, shuffle: bool | None) -> bool:
    if names := _splits_in(split):
        return "train" in names
    return split is not None and bool(shuffle)


def _splits_in(split: Split) -> list[str]:
    if isinstance(split, str):
        return [split]
    is_listed = isinstance(split, list | tuple | set)
    names = [*(split or ())] if is_listed else []
    return names if all(isinstance(name, str) and name in SPLITS for name in names) else []


def _positions(data: Opened, given: Any) -> Positions:
    if isinstance(given, Iterable) and not hasattr(given, "shape"):
        given = sorted(given) if isinstance(given, set | frozenset) else list(given)
    rows: Array = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    if rows.ndim == 1 and (rows.dtype.kind in "UO" or not rows.size):
        return np.array([_position(data, str(name)) for name in rows.tolist()], np.int64)
    if rows.dtype in (bool, np.uint8) and rows.shape == (len(data),) and rows.max() <= 1:
        return np.flatnonzero(rows)
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise UsageError(
            f"Choose rows by a list of splits, ids or positions, or a mask of {len(data):,} bools."
        )
    if rows.min() < -len(data) or rows.max() >= len(data):
        raise UsageError(f"{data.name} has only {len(data):,} rows. Choose positions below that.")
    return np.asarray(rows.astype(np.int64) % len(data))


def _position(data: Opened, name: str) -> int:
    if (position := data._rows.ids.position(unicodedata.normalize("NFC", name))) < 0:
        raise UsageError(f"{data.name} has no row {name!r}. `ids` lists those that it has.")
    return position
