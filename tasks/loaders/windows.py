"""A dataset of windows over time series, which are cut from the stored rows as they are read."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.column import Column
from tensorprep.storage.format.labels import Labels
from tensorprep.storage.keys import Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import as_dtype, dtype_name, to_array, to_tensor
from tensorprep.tasks.loaders.dataset import ID, JOINED_BYTES, Inputs, RowDataset
from tensorprep.tasks.loaders.drawn.samples import Samples
from tensorprep.tasks.loaders.drawn.series import covered
from tensorprep.tasks.loaders.layout import Part, Place
from tensorprep.tasks.loaders.ragged.units import rows_of


def horizon_offset(window: int, horizon: int) -> int:
    """Return how far a window's target lies from its start. With no horizon, it is its last row."""
    return window if horizon else window - 1


class Windows(Samples):
    """Makes a sample of each window.

    Its id is that of its horizon's first row or, without a horizon, that of its own last row.
    """

    def __init__(self, order: Positions, starts: Positions, settings: dict[str, Any]) -> None:
        """`order` has the table's rows by group and time, and `starts` are places in that."""
        self.window, self.horizon = settings["window"], settings["horizon"]
        super().__init__(order[starts + horizon_offset(self.window, self.horizon)])
        self.settings = settings
        # Only the rows that some window has, so that a small split is small in memory.
        is_used = covered(starts, self.window + self.horizon, len(order))
        self.order, self.starts = order[is_used], is_used.cumsum()[starts] - 1

    def shape_of(self, column: Column) -> tuple[int, ...]:
        return (self.window, *column.shape[1:])


class Target(NamedTuple):
    """What a horizon holds: a column, or some of its features, or else the labels."""

    column: Column | None
    features: int | list[int] | None = None


class WindowDataset(RowDataset):
    """A dataset of (past, horizon) pairs, each with time as its first axis."""

    _samples: Windows

    def __init__(self, target: Target, labels: Labels, *arguments: Any) -> None:
        self._target, self._all_labels = target, labels
        self._cutters: dict[str | None, _Cutter] = {}  # by column; None has the targets'
        super().__init__(*arguments)
        for column in filter(None, (*self._columns, target.column)):
            if not isinstance(column.dtype, torch.dtype) or column._reads_as_list:
                raise UsageError(
                    f"A window stacks rows of one shape, and '{column.name}' has others. Name a "
                    "column of features or of embeddings."
                )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cutters": {}}

    @property
    def _has_epochs(self) -> bool:
        return super()._has_epochs or bool(getattr(self._target.column, "epochs", 0))

    def _parts(self) -> dict[Place, Part]:
        return {}  # nothing lies on a window as a mask does on an image

    def _read(self, draw: Any) -> tuple[Inputs, Tensor]:
        if not self._cutters:
            self._cutters = self._open_cutters()
        windows, indices = self._samples, rows_of(draw)
        starts = windows.starts[indices]
        inputs: dict[str, Any] = {name: self._cutters[name](starts) for name in self._named}
        targets = self._cutters[None](starts + horizon_offset(windows.window, windows.horizon))
        if self._with_ids:
            inputs[ID] = self._ids(indices)
        return (
            inputs if self._is_dict else inputs[self._columns[0].name],
            targets if windows.horizon else targets[:, 0],
        )

    def _finish(self, inputs: Inputs) -> Any:
        return inputs

    def _open_cutters(self) -> dict[str | None, "_Cutter"]:
        windows, can_keep = self._samples, not self._has_epochs
        cutters: dict[str | None, _Cutter] = {
            name: _Cutter(self._reader(Target(column)), windows.order, windows.window, can_keep)
            for name, column in self._named.items()
        }
        targets = self._reader(self._target)
        return cutters | {None: _Cutter(targets, windows.order, windows.horizon or 1, can_keep)}

    def _reader(self, what: Target) -> Callable[[Positions], Tensor]:
        # It holds no reference to the dataset, whose mappings should end when it does.
        (column, features), labels, epoch = what, self._all_labels, self._epoch

        def read(rows: Positions) -> Tensor:
            if column is None:
                return torch.from_numpy(np.asarray(labels[rows]))
            values = column._finish(column._take(rows, int(epoch)).values)
            stacked: Tensor = values.stacked() if isinstance(values, Ragged) else values
            return stacked if features is None else stacked[:, features]

        return read

    def _own_epoch(self) -> None:
        super()._own_epoch()
        self._cutters = {}  # they read the old one


class _Cutter:
    """Cuts stretches of one length out of a column's rows, which are given in order of time.

    A small column is kept in memory, where each stretch is one block to copy.
    """

    def __init__(
        self, read: Callable[[Positions], Tensor], order: Positions, length: int, can_keep: bool
    ) -> None:
        self._read, self._order, self._length = read, order, length
        first = read(order[:1])
        self._dtype, self._shape = dtype_name(first), (-1, length, *first.shape[1:])
        self._fits = can_keep and 0 < first.nbytes * len(order) <= JOINED_BYTES
        self._cuts, self._kept = 0, np.empty(0)

    def __call__(self, starts: Positions) -> Tensor:
        self._cuts += 1
        if self._cuts == 2 and self._fits:  # a peek should not pay for it
            self._keep()
        if not len(self._kept):
            rows = self._order[starts[:, None] + np.arange(self._length)]
            return self._read(rows.ravel()).reshape(self._shape)
        values = self._kept[starts].view(self._held).reshape(self._shape)
        if self._dtype == "bfloat16":
            return to_tensor(as_dtype(values, self._dtype))
        return torch.from_numpy(values)

    def _keep(self) -> None:
        """Read all rows, and view them as overlapping stretches, one at each row."""
        rows = to_array(self._read(self._order).contiguous())
        width, self._held = math.prod(rows.shape[1:]) * rows.itemsize, rows.dtype
        count = len(rows) - self._length + 1
        self._kept = np.ndarray(count, f"V{width * self._length}", rows, strides=(width,))
