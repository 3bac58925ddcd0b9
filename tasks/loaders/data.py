"""A version of a dataset, opened for training."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.column import Column
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.table import SPLITS
from tensorprep.storage.keys import Positions, find
from tensorprep.storage.leases import OpenVersion
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Values
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.loaders.callers import rank_and_ranks
from tensorprep.tasks.loaders.datamodule import as_datamodule
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.loader import Loader
from tensorprep.tasks.loaders.sampler import EpochSampler, RankSampler
from tensorprep.tasks.sources.base.scan import sample_keys
from tensorprep.tasks.sources.texts import clean_text
from tensorprep.tasks.steps.registry import restored
from tensorprep.tasks.transform import fitted_state, transform

_TRAINING_ONLY = ("shuffle", "drop_last", "balanced", "transform")


class Data:
    """One version of a dataset: its rows, its columns, and loaders over them."""

    def __init__(self, store: Store, name: str, run: RunRecord, nodes: Sequence[Node] = ()) -> None:
        self.name, self.version = name, run.version
        self._store, self._run = store, run
        self._claim = OpenVersion(store.version_path(run.version))
        self._version = store.version(run.version)
        self._code = {node.name: node.step.own_code for node in nodes if node.step.own_code}
        self._opened: dict[str, Column] = {}
        self.classes = list(self._version.rows.classes)
        self.columns = [name for name in run.steps if self._version.columns[name].kept]

    @cached_property
    def ids(self) -> list[str]:
        return list(self._version.rows.ids)

    @cached_property
    def labels(self) -> Tensor:
        return torch.tensor(self._version.rows.labels)

    @cached_property
    def splits(self) -> list[str]:
        return [SPLITS[split] for split in self._version.rows.splits.tolist()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}}  # a lambda cannot be pickled

    def __len__(self) -> int:
        return len(self._version.rows)

    def __repr__(self) -> str:
        return f"<{self.name}@{self.version}: {len(self):,} rows of {', '.join(self.columns)}>"

    def __getitem__(self, column: str) -> Column:
        if not isinstance(column, str):
            raise TypeError("Name a column first, as in data['embed'][0], or use data.dataset().")
        if column not in self._opened:
            self._opened[column] = Column(self._store, self._version, column, self._claim)
        return self._opened[column]

    def row(self, id: str | int) -> Mapping[str, Any]:
        """One row's `id`, `label`, `split` and columns. A text is also found by its words."""
        position = self._positions.get(unicodedata.normalize("NFC", str(id)), -1)
        if position < 0:
            position = int(find(sample_keys([clean_text(str(id))]), self._version.rows.keys)[0])
        if position < 0:
            raise KeyError(f"{self.name} has no row {id!r}; `ids` lists those that it has.")
        return _Row(self, position)

    def stats(self, column: str = "normalise") -> dict[str, Any]:
        """A normalise step's `mean` and `std`, and for a table the names of its `features`."""
        found = self._step(column).statistics(fitted_state(self._store, self._run.steps[column]))
        if not found:
            raise UsageError(f"'{column}' is not a normalise step, and has no statistics.")
        stats = {name: found[name].flatten() for name in ("mean", "std")}
        return stats | ({"features": found["features"]} if "features" in found else {})

    def transform(self, samples: Any, column: str | None = None, *, device: str = "auto") -> Values:
        """Take new raw samples through this version's steps, down to a column."""
        step = self._step(column or self._one_column("transform into"))
        return transform(self._store, step, self._run.steps, self._code, samples, str(device))

    def dataset(
        self,
        split: str | None = None,
        column: str | Sequence[str] | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
    ) -> RowDataset:
        """(input, target) for the rows of a split, or for all. Several columns give a dict."""
        column = column or self._run.loaders["column"]
        if not isinstance(column, Iterable):
            raise UsageError(
                f"{column!r} is not a column's name. Give options by name, as in batch_size=32."
            )
        columns = self[column] if isinstance(column, str) else [self[name] for name in column]
        rows, labels = self._split_rows(split), self._version.rows.labels
        return RowDataset(columns, rows, labels, self._store, self.version, transform)

    def loader(
        self,
        split: str | None = None,
        column: str | Sequence[str] | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        balanced: bool = False,
        shard: bool = True,
        **options: Any,
    ) -> Loader:
        """A DataLoader that takes all of torch's arguments, and also `device` and `dtype`."""
        dataset = self.dataset(split, column, transform=transform)
        settings, is_training = self._run.loaders, split == "train"
        options = {name: settings[name] for name in ("num_workers", "pin_memory")} | options
        if options.get("batch_sampler") is None:
            is_batched = options.setdefault("batch_size", settings["batch_size"]) is not None
            options.setdefault("drop_last", is_training and is_batched and settings["drop_last"])
        if options.get("sampler") is not None or options.get("batch_sampler") is not None:
            if balanced:
                raise UsageError("`balanced` chooses the rows itself. Drop it, or your sampler.")
            return Loader(dataset, **options)

        shuffle = options.pop("shuffle", None)
        shuffle = is_training and settings["shuffle"] if shuffle is None else bool(shuffle)
        if shuffle and options.get("generator") is not None:
            if balanced or (shard and rank_and_ranks()[1] > 1):
                raise UsageError("Balanced and sharded orders need `seed=`, not `generator=`.")
            return Loader(dataset, shuffle=True, **options)
        seed = settings["seed"] if seed is None else seed
        classes = self._classes_of(split) if balanced else None
        sampler = RankSampler if shard else EpochSampler
        options["sampler"] = sampler(dataset, shuffle, seed, classes, pad=is_training)
        return Loader(dataset, **options)

    def loaders(
        self, column: str | Sequence[str] | None = None, **options: Any
    ) -> dict[str, Loader]:
        """A loader for each split that has rows.

        `shuffle`, `drop_last`, `balanced` and `transform` apply to "train" alone.
        """
        for sampler in ("sampler", "batch_sampler"):
            if options.get(sampler) is not None:
                raise UsageError(
                    f"A {sampler} fits one split only. Use loader('train', {sampler}=...)."
                )
        shared = {name: value for name, value in options.items() if name not in _TRAINING_ONLY}
        return {
            split: self.loader(split, column, **options if split == "train" else shared)
            for split in self._version.rows.split_counts()
        }

    def datamodule(self, column: str | Sequence[str] | None = None, **options: Any) -> Any:
        """`loaders`, with the same arguments, as a LightningDataModule."""
        return as_datamodule(self.loaders(column, **options))

    def _one_column(self, purpose: str) -> str:
        column = self._run.loaders["column"]
        if not isinstance(column, str):
            raise UsageError(f"Name one column to {purpose}: {', '.join(column)}.")
        return column

    def _step(self, column: str) -> Step:
        if column not in self._run.steps:
            raise UsageError(f"There is no column '{column}'. {suggest(column, self._run.steps)}")
        return restored(column, self._run.steps)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self._version.rows.ids)}

    def _split_rows(self, split: str | None) -> Positions:
        if split is None:
            return np.arange(len(self))
        if split not in (present := self._version.rows.split_counts()):
            raise UsageError(f"{self.name} has no rows in '{split}'. {suggest(split, present)}")
        return np.flatnonzero(self._version.rows.splits == SPLITS.index(split))

    def _classes_of(self, split: str | None) -> Positions:
        labels = self._version.rows.labels
        if not self.classes or labels.ndim > 1:
            raise UsageError("`balanced` needs one class label for each row. Pass a sampler.")
        return labels[self._split_rows(split)]


class Run(Data):
    """The version that a run gave, and its `summary`."""

    @property
    def summary(self) -> dict[str, Any]:
        return self._run.summary


class _Row(Mapping[str, Any]):
    """Reads a column only when it is asked for."""

    def __init__(self, data: Data, position: int) -> None:
        self._data, self._position = data, position

    def __getitem__(self, name: str) -> Any:
        if name not in list(self):
            raise KeyError(f"A row has no '{name}'. {suggest(name, self)}")
        data = self._data
        own: dict[str, Any] = {"id": data.ids, "label": data.labels, "split": data.splits}
        return (own[name] if name in own else data[name])[self._position]

    def __iter__(self) -> Iterator[str]:
        return iter(["id", "label", "split", *self._data.columns])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return f"<row {self['id']!r} with {', '.join(self)}>"
