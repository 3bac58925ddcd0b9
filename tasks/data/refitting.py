"""A normalise step in a fold, which has the statistics of the fold's own training rows."""

from typing import Any

import numpy as np
import torch

from tensorprep.storage.batch import Batch, only_row
from tensorprep.storage.column import Column
from tensorprep.storage.format.state import State
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.keys import KEY, Array, Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import CPU
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.steps.normalise.fitting import EMPTY, Moments

_BYTES_AT_ONCE = 2**23


def refitted(step: Step, stored: State, given: Column, training: Positions) -> State:
    """Fit a normalise step again, on the `training` rows of its input.

    A table keeps the version's features, so that all folds are equally wide. A category that
    those rows lack becomes all zeros, as one that the version's fit has not seen does.
    """
    tensors, is_table = dict(stored.tensors), step.given.columns is not None
    moments = Moments(is_timed=step.given.content in ("sound", "spectrogram"))
    is_seen = torch.zeros(len(tensors["hot_codes"]) if is_table else 0, dtype=torch.bool)
    size = max(_BYTES_AT_ONCE // given._rows.row_bytes, 1)
    for start in range(0, len(training), size):
        batch = given._finish(given._take(training[start : start + size], 0).values)
        for _, values in batch.by_shape() if isinstance(batch, Ragged) else [(None, batch)]:
            moments.add(values[:, tensors["numbers"]] if is_table else values)
            for at in tensors["hot_columns"].unique() if is_table else ():
                is_found = torch.isin(tensors["hot_codes"], values[:, at].nan_to_num(EMPTY))
                is_seen |= is_found & (tensors["hot_columns"] == at)
    if is_table:
        tensors["hot_codes"] = tensors["hot_codes"].where(is_seen, torch.nan)
    return State(tensors | moments.state().tensors, stored.metadata)


class RefittedColumn(Column):
    """A column that normalises its step's input with a fold's fit instead of the stored one."""

    def __init__(self, *column: Any, step: Step, fit: State, given: Column) -> None:
        super().__init__(*column)
        self._step, self._fit, self._given = step, fit, given
        self._scale = self._scale and fit.tensors

    def _take(self, rows: Positions, epoch: int, spans: Positions | None = None) -> Batch:
        if self._scale or not len(rows):  # `_finish` applies those statistics
            return super()._take(rows, epoch, spans)
        values = self._given._finish(self._given._take(rows, epoch, spans).values)
        keys, unknown = np.zeros(len(rows), KEY), np.full(len(rows), -1)
        about = RowInfo(list, keys, unknown, unknown)
        return self._step.open(CPU, self._fit).apply(Batch(values), about).in_torch()

    def _view(self, row: int, epoch: int) -> Array:
        if self._scale:
            return super()._view(row, epoch)
        return only_row(self._take(np.array([row]), epoch))

    def _files(self, rows: Positions, epoch: int) -> tuple[Positions, list[Entry]]:
        return self._given._files(rows, epoch)
