"""Find the rows that a plan leaves out of a step because of what the store holds."""

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import Keys, Positions, as_keys
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.task import Rows


def rejected_rows(
    catalog: Catalog, rows: Rows, reasons: dict[bytes, str]
) -> tuple[Rows, list[str]]:
    """Return the rows that have a stored rejection, and the reason for each.

    The user's code is asked about them again, so for such a step a row counts only if its inputs
    are stored.
    """
    rows = rows[np.flatnonzero(contains(as_keys(reasons), rows.keys()))]
    for given in rows.node.stored_inputs if rows.node.step.own_code else ():
        if len(rows):
            rows = rows[~catalog.locate(*given.node.address, rows.keys(given.node)).is_missing]
    return rows, [reasons[key] for key in rows.keys().tolist()]


def may_hold_forbidden_values(node: Node, stored: list[Entry]) -> bool:
    """Whether a step has `stored` NaN or infinity, though its settings now forbid them."""
    if not (node.inputs and node.stores_rows) or node.needs.rows == "pool":
        return False
    for inside in node.task_nodes:
        is_unknown = not inside.inputs and "float" in str(inside.step.form.dtype)
        if inside.needs.allows_nan or is_unknown:
            return False
    return any(entry.has_non_finite for entry in stored)


def made_non_finite(catalog: Catalog, rows: Rows, keys: Keys, owners: Positions) -> Rows:
    """Return the rows with finite inputs but other stored values. `owners` has each key's row."""
    rows = rows[np.unique(owners[_non_finite(catalog, rows.node, keys)])]
    for above in (given.node for given in rows.node.stored_inputs):
        if len(rows):
            located = catalog.locate(*above.address, rows.keys(above))
            rows = rows[~(located.is_missing | catalog.non_finite(located, len(rows)))]
    return rows


def _non_finite(catalog: Catalog, node: Node, keys: Keys) -> NDArray[np.bool_]:
    return catalog.non_finite(catalog.locate(*node.address, keys), len(keys))
