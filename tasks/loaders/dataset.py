"""A torch Dataset of (input, target) over some rows of a version."""

import operator
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Values, as_lists
from tensorprep.storage.column import Column
from tensorprep.storage.format.labels import labels_at
from tensorprep.storage.format.table import Table
from tensorprep.storage.keys import Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.store import Store
from tensorprep.tasks.core.tokens import IGNORED, are_labels
from tensorprep.tasks.loaders.layout import Part, Place
from tensorprep.tasks.loaders.moving import joint_transform
from tensorprep.tasks.loaders.ragged.shaping import Collate, Shaper
from tensorprep.tasks.loaders.ragged.units import rows_of

Inputs: TypeAlias = Values | dict[str, Values]
JOINED_BYTES = 256 * 2**20
ID = "id"


class Selection(NamedTuple):
    rows: Positions
    key: str | None  # for a loader's state, unless they are simply a split of the version


class RowDataset(Dataset[tuple[Any, Tensor]]):
    """The Dataset of (input, target) that `data.dataset()` returns.

    It holds the rows' positions and none of their values, so it is cheap to send to a worker.
    """

    def __init__(
        self,
        columns: Column | dict[str, Column],
        selection: Selection,
        table: Table,
        store: Store,
        version: str,
        transform: Callable[[Any], Any] | None = None,
        with_ids: bool = False,
    ) -> None:
        self.version, self._store, self._is_dict = version, store, isinstance(columns, dict)
        self._named = columns if isinstance(columns, dict) else {columns.name: columns}
        self._columns = list(self._named.values())
        self._rows, self._selection = selection
        self._labels = labels_at(table.labels, self._rows)
        self._all_ids, self._with_ids = table.ids, with_ids
        self.shape_batches(None, is_stacked=False)
        self._own_epoch()
        self.transform = transform

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[tuple[Any, Tensor]]:
        """Read some rows as one batch, and return them as the samples that a collate_fn expects."""
        stored, targets = self._read(indices)
        inputs = self._each(
            lambda _, column, values: as_lists(self._completed(column, values)), stored
        )
        samples: Iterable[Any] = inputs
        if isinstance(inputs, dict):
            rows = zip(*inputs.values(), strict=True)
            samples = (dict(zip(inputs, row, strict=True)) for row in rows)
        if self._joint:
            return [*starmap(self._joint, zip(samples, targets, strict=True))]
        if self.transform:
            samples = map(self.transform, samples)
        return list(zip(samples, targets, strict=True))

    @property
    def transform(self) -> Callable[[Any], Any] | None:
        return self._transform

    @transform.setter
    def transform(self, transform: Callable[[Any], Any] | None) -> None:
        self._joint = joint_transform(transform, self._parts) if len(self) else None
        self._transform = transform

    def _parts(self) -> dict[Place, Part]:
        """Describe each tensor in a sample, by its place there."""
        parts: dict[Place, Part | None] = {
            (0, name if self._is_dict else None): Part.of(column, self._rows)
            for name, column in self._named.items()
        }
        return {place: part for place, part in (parts | self._target_parts()).items() if part}

    def _target_parts(self) -> dict[Place, Part | None]:
        """Describe the target, which may be a mask if it comes from an array source or a step."""
        targets = self._read([0])[1]
        return {(1, None): Part("the labels", tuple(targets.shape[1:]), targets.dtype)}

    @property
    def targets(self) -> Tensor:
        """The source's label for each row, as torchvision's datasets have it."""
        return torch.tensor(np.asarray(self._labels))

    @property
    def ids(self) -> list[str]:
        """The id of each row."""
        return self._ids(np.arange(len(self)))

    def _ids(self, indices: Positions) -> list[str]:
        return self._all_ids.at(self._rows[indices])

    def set_epoch(self, epoch: int) -> None:
        """Choose which epoch's augmented rows are read from now on."""
        if self._owner != os.getpid():  # or ranks that one process started would share it
            self._own_epoch()
        self._epoch.fill_(epoch)

    @property
    def listed(self) -> dict[str, Column]:
        """The columns whose rows come as a list, and not stacked."""
        return {name: column for name, column in self._named.items() if column._reads_as_list}

    @property
    def uneven(self) -> dict[str, Column]:
        """The columns to pad: the listed ones, or else ragged ones with rows of one shape."""
        return self.listed or self._ragged

    @property
    def _ragged(self) -> dict[str, Column]:
        return {name: column for name, column in self._named.items() if column._is_ragged}

    def shape_batches(self, pad: float | None, *, is_stacked: bool) -> None:
        self._shapers = {name: Shaper(is_stacked=True) for name in self._ragged}
        listed = {}
        for name, column in (self.listed if pad is None else self.uneven).items():
            axes = () if pad is None else np.flatnonzero(column._varies).tolist()
            filler = (
                IGNORED if pad is not None and are_labels(column.name, column._siblings) else pad
            )
            listed[name] = self._shapers[name] = Shaper(is_stacked, filler, tuple(axes) or (0,))
        listed |= {name: Shaper() for name, column in self._named.items() if column.dtype is object}
        self.collate: Callable[..., Any] = (
            Collate(listed, self._is_dict) if listed else default_collate
        )

    def shapes(self, column: Column) -> Positions:
        """Return the shape of each row of a ragged column."""
        first, *others = (
            column._stored_shapes[column._copies(self._rows, epoch)]
            for epoch in range(column.epochs or 1)
        )
        if any((other != first).any() for other in others):
            raise UsageError(
                f"The rows of '{column.name}' have other shapes in each epoch, so they cannot be "
                "bucketed or packed. Use `pad` alone, or transforms that keep the shape."
            )
        return first

    @property
    def _of_steps(self) -> list[Column]:
        """The columns that lie in artifacts, as metadata does not."""
        return [column for column in self._columns if column._has_artifacts]

    @property
    def _has_epochs(self) -> bool:
        return any(column.epochs for column in self._columns)

    def _own_epoch(self) -> None:
        self._epoch, self._owner = torch.zeros((), dtype=torch.int64), os.getpid()
        if self._has_epochs:
            self._epoch.share_memory_()  # so that persistent workers see each new epoch

    def _batch(self, draw: Any) -> list[Any]:
        inputs, targets = self._read(draw)
        return [self._finish(inputs), targets]

    def _read(self, draw: Any) -> tuple[Inputs, Tensor]:
        """Read a whole batch as it is stored. `_finish` completes its inputs."""
        indices, epoch = rows_of(draw), int(self._epoch)
        rows = self._rows[indices]
        batches = {name: column._take(rows, epoch) for name, column in self._named.items()}
        replaced = (batch.targets for batch in batches.values() if batch.targets is not None)
        targets = next(replaced, torch.from_numpy(np.asarray(self._labels[indices])))
        inputs = {name: cast(Values, batch.values) for name, batch in batches.items()}
        inputs |= {ID: self._ids(indices)} if self._with_ids else {}
        return inputs if self._is_dict else inputs[self._columns[0].name], targets

    def _finish(self, inputs: Inputs) -> Any:
        def finish(name: str, column: Column, values: Values) -> Any:
            values = self._completed(column, values)
            return self._shapers[name](values) if isinstance(values, Ragged) else values

        return self._each(finish, inputs)

    def _completed(self, column: Column, values: Any) -> Any:
        return column._finish(values)

    def _each(self, function: Callable[[str, Column, Values], Any], inputs: Inputs) -> Any:
        if isinstance(inputs, dict):
            return inputs | {n: function(n, column, inputs[n]) for n, column in self._named.items()}
        return function(self._columns[0].name, self._columns[0], inputs)


class WholeBatches(Dataset[tuple[Any, Tensor]]):
    """Reads a dataset in whole batches, which spares splitting them into samples and stacking."""

    def __init__(self, dataset: RowDataset, *, finish: bool) -> None:
        self._dataset, self._finish = dataset, finish

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, draw: Any) -> list[Any]:
        return self._dataset._batch(draw) if self._finish else [*self._dataset._read(draw)]


class JoinedBatches(WholeBatches):
    """Copies a small column into one tensor and reads it there, for a loader without workers."""

    _reads = 0
    _joined: tuple[Tensor, Tensor] | None = None

    def __getitems__(self, draw: Any) -> list[Any]:
        inputs, targets = self._read(draw)
        return [self._dataset._finish(inputs) if self._finish else inputs, targets]

    def _read(self, indices: Positions) -> tuple[Inputs, Tensor]:
        if self._joined:
            rows, (inputs, targets) = torch.from_numpy(np.array(indices)), self._joined
            return inputs.index_select(0, rows), targets.index_select(0, rows)
        batch = self._dataset._read(indices)
        self._reads += 1
        if self._reads == 2 and self._is_small(*batch):  # a peek should not pay for it
            self._joined = cast(tuple[Tensor, Tensor], self._dataset._read(np.arange(len(self))))
        return batch

    def _is_small(self, inputs: Inputs, targets: Any) -> bool:
        dataset = self._dataset
        if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor)) or dataset._has_epochs:
            return False
        row_bytes = max(inputs[0].nbytes, targets[0].nbytes)
        return row_bytes * len(self) <= JOINED_BYTES and not dataset._store.catalog.is_remote
