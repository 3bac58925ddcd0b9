"""Choose the rows of a preview."""

import numpy as np

from tensorprep.storage.format.table import TRAIN, Table
from tensorprep.storage.keys import Positions
from tensorprep.tasks.sources.base.strata import draws, ranked, strata


def sample_rows(table: Table, limit: int) -> Positions:
    """A row of each class in turn, so that a larger sample holds the smaller ones."""
    order, alone = draws(table.keys, "preview"), np.arange(len(table))
    by_class, is_held_out = strata(table.labels, table.classes), table.splits != TRAIN
    # A training row comes first, for the steps that are fitted.
    order -= ranked(by_class, alone, is_held_out, order).within == 0
    turns = ranked(by_class, alone, order).within
    return np.sort(np.lexsort((order, is_held_out, turns))[:limit])
