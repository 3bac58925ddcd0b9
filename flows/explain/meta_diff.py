"""What changed in the metadata of the rows that two versions share."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.storage.format.ids import Ids
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.keys import Positions
from tensorprep.storage.meta.files import read_files, stored_files
from tensorprep.storage.meta.table import Cells
from tensorprep.storage.store import Store


def changed_metadata(
    store: Store, name: str, before: RunRecord, after: RunRecord, ids: Ids, partners: Positions
) -> dict[str, Any]:
    """Return "added", "removed" or the changed cells for each column that differs.

    `ids` are those of the new rows, and `partners` has the old position of each, or -1.
    """
    was, now = (run.summary.get("metadata", {}) for run in (before, after))
    changes: dict[str, Any] = {column: "removed" for column in was if column not in now}
    changes |= {column: "added" for column in now if column not in was}
    if not (shared := [column for column in now if column in was]):
        return changes
    rows = np.flatnonzero(partners >= 0)
    old, new = (read_files(stored_files(store, name, run), shared) for run in (before, after))
    for column in shared:
        pair = old[column].take(partners[rows]), new[column].take(rows)
        if len(differing := _differing(*pair)):
            values = (cells.take(differing).to_pylist() for cells in map(_in_json, pair))
            cells = zip(ids.at(rows[differing]), *values, strict=True)
            changes[column] = [{"id": row, "from": a, "to": b} for row, a, b in cells]
    return changes


def _differing(old: Cells, new: Cells) -> Positions:
    if pa.types.is_nested(old.type) or pa.types.is_nested(new.type):
        return np.flatnonzero(
            [a != b for a, b in zip(old.to_pylist(), new.to_pylist(), strict=True)]
        )
    if old.type != new.type:  # one new cell may change the type of all
        old, new = old.cast(pa.large_string()), new.cast(pa.large_string())
    is_same = pc.coalesce(pc.equal(old, new), pc.and_(old.is_null(), new.is_null()))
    return np.flatnonzero(~np.asarray(is_same, bool))


def _in_json(cells: Cells) -> Cells:
    """Return dates as texts, and other cells as they are."""
    if pa.types.is_timestamp(cells.type):
        return pc.replace_substring_regex(cells.cast(pa.string()), r"( 00:00:00)?\.0+$", "")
    is_of_dates = pa.types.is_nested(cells.type) and pa.types.is_timestamp(cells.type.value_type)
    return cells.cast(pa.large_list(pa.string())) if is_of_dates else cells
