"""A torch Dataset of (input, target) over some rows of a version."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Values, as_lists
from tensorprep.storage.column import Column
from tensorprep.storage.format.labels import labels_at
from tensorprep.storage.format.table import TRAIN, Table
from tensorprep.storage.keys import Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.store import Store
from tensorprep.tasks.core.runtime.numerics import own_generators
from tensorprep.tasks.loaders.drawn.samples import Dice, Drawn, Samples, SeededDraw
from tensorprep.tasks.loaders.layout import Part, Place
from tensorprep.tasks.loaders.live.transforming import on_samples
from tensorprep.tasks.loaders.ragged.shaping import Collate, Shaper, Shaping
from tensorprep.tasks.loaders.ragged.units import rows_of

Inputs: TypeAlias = Values | dict[str, Values]
JOINED_BYTES = 256 * 2**20
ID = "id"


class Selection(NamedTuple):
    samples: Samples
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
        transform: Callable[..., Any] | None = None,
        with_ids: bool = False,
    ) -> None:
        self.version, self._store, self._is_dict = version, store, isinstance(columns, dict)
        self._named = columns if isinstance(columns, dict) else {columns.name: columns}
        self._columns = list(self._named.values())
        self._samples, self._selection = selection
        self._rows = self._samples.rows
        # Val and test rows get the same patches and children in every epoch.
        self._is_held_out = self._samples.is_random and TRAIN not in table.splits[self._rows]
        self._labels = labels_at(table.labels, self._rows)
        self._all_ids, self._with_ids = table.ids, with_ids
        self.seed = 0  # of the loader that reads it
        self._transform: Callable[..., Any] | None = None
        self._own_epoch()
        self.transform = transform
        self.shape_batches(Shaping())

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        is_drawn = isinstance(index, SeededDraw)  # by a loader without batches
        return self.__getitems__(cast(Any, index) if is_drawn else [operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[tuple[Any, Tensor]]:
        """Read some rows as one batch, and return them as the samples that a collate_fn expects."""
        stored, targets = self._samples_of(indices)
        inputs = self._each(
            lambda _, column, values: as_lists(self._completed(column, values)), stored
        )
        samples: Iterable[Any] = inputs
        if isinstance(inputs, dict):
            rows = zip(*inputs.values(), strict=True)
            samples = (dict(zip(inputs, row, strict=True)) for row in rows)
        pairs = list(zip(samples, targets, strict=True))
        if not self._apply:
            return pairs
        if not isinstance(indices, SeededDraw):
            return [self._apply(*pair) for pair in pairs]
        bits = Dice(partial(self._names, indices), indices).bits("transform")
        return self._apply.seeded(pairs, (bits >> np.uint64(32)).tolist())

    def _samples_of(self, draw: Any) -> tuple[Inputs, Any]:
        """Read as `_read` does, but with targets that can be taken one by one."""
        return self._read(draw)

    @property
    def transform(self) -> Callable[..., Any] | None:
        return self._transform

    @transform.setter
    def transform(self, transform: Callable[..., Any] | None) -> None:
        self._apply = on_samples(transform, self._parts) if transform and len(self) else None
        self._transform = transform

    def seeded(self, draws: Iterable[Any], epoch: int) -> Iterator[Any]:
        """Yield an epoch's draws, each with what decides its random numbers, if it needs any."""
        if not (self._samples.is_random or self.transform):
            yield from draws
            return
        counts = np.zeros(len(self), np.int32)
        for draw in draws:
            seeded = SeededDraw(draw if isinstance(draw, list) else rows_of(draw).tolist())
            seeded.seed, seeded.epoch, seeded.turns = self.seed, epoch, []
            for index in rows_of(seeded).tolist():
                seeded.turns.append(int(counts[index]))
                counts[index] += 1
            yield seeded

    def _names(self, draw: Any) -> list[str]:
        indices = rows_of(draw)
        return self._samples.names(self._ids(indices), indices)

    def _draw(self, draw: Any) -> Drawn:
        dice = Dice(partial(self._names, draw), draw, self._is_held_out)
        return self._samples.draw(rows_of(draw), int(self._epoch), dice)

    def ids_drawn(self, draw: Any) -> list[str]:
        """Return the ids of the rows that a sampler's draw reads."""
        return self._all_ids.at(self._draw(draw).rows)

    def _parts(self) -> dict[Place, Part]:
        """Describe each tensor in a sample, by its place there."""
        parts: dict[Place, Part | None] = {
            (0, name if self._is_dict else None): self._part(column)
            for name, column in self._named.items()
        }
        return {place: part for place, part in (parts | self._target_parts()).items() if part}

    def _part(self, column: Column) -> Part | None:
        if shape := self._samples.shape_of(column):
            return Part(column.name, shape, cast(torch.dtype, column.dtype))
        return Part.of(column, self._rows)

    def _target_parts(self) -> dict[Place, Part | None]:
        """Describe the target, which may be a mask if it comes from an array source or a step."""
        with own_generators():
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
    def named_columns(self) -> dict[str, Column]:
        """The inputs by their names, and any column of targets as TARGET."""
        return self._named

    @property
    def listed(self) -> dict[str, Column]:
        """The inputs whose rows come as a list, and not stacked."""
        return {name: column for name, column in self._ragged.items() if column._reads_as_list}

    @property
    def uneven(self) -> dict[str, Column]:
        """The inputs to pad: the listed ones, or else ragged ones with rows of one shape."""
        return self.listed or self._ragged

    @property
    def _ragged(self) -> dict[str, Column]:
        return {name: column for name, column in self._named.items() if self.is_ragged(column)}

    def is_ragged(self, column: Column) -> bool:
        """Whether a column's samples are read with a shape each."""
        return column._is_ragged and self._samples.shape_of(column) is None

    def shape_batches(self, shaping: Shaping) -> None:
        self._shapers = {name: self._shaper(name, c, shaping) for name, c in self._ragged.items()}
        listed = {n: s for n, s in self._shapers.items() if n in self.listed or n in shaping.pads}
        listed |= {name: Shaper() for name, column in self._named.items() if column.dtype is object}
        self.collate: Callable[..., Any] = (
            Collate(listed, self._is_dict) if listed or self.transform else default_collate
        )

    def _shaper(self, name: str, column: Column, shaping: Shaping) -> Shaper:
        if name not in shaping.pads:
            return Shaper(is_stacked=name in shaping.stacked or not column._reads_as_list)
        axes = tuple(np.flatnonzero(column._varies).tolist())
        return Shaper(pad=shaping.pads[name], axes=axes or (0,))

    def shapes(self, column: Column) -> Positions:
        """Return the shape of each sample of a ragged column, or the largest that it may have."""

        def shapes_at(rows: Positions) -> Positions:
            first, *others = (
                column._stored_shapes[column._copies(rows, epoch)]
                for epoch in range(column.epochs or 1)
            )
            if any((other != first).any() for other in others):
                raise UsageError(
                    f"The rows of '{column.name}' have other shapes in each epoch, so they cannot "
                    "be bucketed or packed. Use `pad` alone, or transforms that keep the shape."
                )
            return first

        return self._samples.largest(shapes_at)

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
        drawn, indices = self._draw(draw), rows_of(draw)
        inputs, targets = self._inputs(drawn)
        if targets is None:
            targets = torch.from_numpy(np.asarray(self._labels[indices]))
        return inputs, drawn.labels(targets)

    def _inputs(self, drawn: Drawn) -> tuple[Inputs, Tensor | None]:
        """Return a batch's inputs, and any targets that their steps give in place of the labels."""
        batches = {name: drawn.inputs(column) for name, column in self._named.items()}
        replaced = (batch.targets for batch in batches.values() if batch.targets is not None)
        inputs = {name: cast(Values, batch.values) for name, batch in batches.items()}
        inputs |= {ID: self._all_ids.at(drawn.rows)} if self._with_ids else {}
        return inputs if self._is_dict else inputs[self._columns[0].name], next(replaced, None)

    def _finish(self, inputs: Inputs) -> Any:
        def finish(name: str, column: Column, values: Values) -> Any:
            values = self._completed(column, values)
            return self._shapers[name](values) if isinstance(values, Ragged) else values

        return self._each(finish, inputs)

    def _completed(self, column: Column, values: Any) -> Any:
        return values if self._samples.shape_of(column) else column._finish(values)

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
        if dataset._samples.settings:  # drawn samples overlap, or change
            return False
        row_bytes = max(inputs[0].nbytes, targets[0].nbytes)
        return row_bytes * len(self) <= JOINED_BYTES and not dataset._store.catalog.is_remote
