"""A version of a dataset, opened for training."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tensorprep.errors import UsageError, some, suggest
from tensorprep.storage.backend.scratch import counting, where
from tensorprep.storage.batch import as_lists
from tensorprep.storage.class_names import with_numbers
from tensorprep.storage.column import Column, Outputs
from tensorprep.storage.format.outputs import group_of, require_output
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.table import ROOT, SPLITS
from tensorprep.storage.format.version import ColumnInfo, Version
from tensorprep.storage.joins import find
from tensorprep.storage.leases import OpenVersion
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.form import Form, require_aligned
from tensorprep.tasks.loaders.batching import Batching, make_loader
from tensorprep.tasks.loaders.datamodule import as_datamodule
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.loader import Loader
from tensorprep.tasks.loaders.packing import PackedDataset
from tensorprep.tasks.loaders.spec import BATCHING
from tensorprep.tasks.loaders.targets import TargetDataset
from tensorprep.tasks.sources.base.encodings import clean_text
from tensorprep.tasks.sources.base.scan import sample_keys
from tensorprep.tasks.steps.registry import restored
from tensorprep.tasks.transform import fitted_state, transform

_TRAINING_ONLY = ("shuffle", "drop_last", "balanced", "transform")


class Data:
    """One version of a dataset: its rows, its columns, and loaders over them."""

    def __init__(
        self,
        store: Store,
        name: str,
        run: RunRecord,
        nodes: Sequence[Node] = (),
        version: Version | None = None,
    ) -> None:
        self.name, self.version = name, run.version
        self._store, self._run = store, run
        self._claim = OpenVersion(store, name, run.version)
        self._version = version or store.version(run.version)
        self._code = {node.name: node.step.own_code for node in nodes if node.step.own_code}
        self.classes = list(self._version.rows.classes)
        self._look_at(ROOT)

    @cached_property
    def ids(self) -> list[str]:
        return list(self._rows.ids)

    @cached_property
    def labels(self) -> Tensor:
        return torch.tensor(self._rows.labels)

    @cached_property
    def splits(self) -> list[str]:
        return [SPLITS[split] for split in self._rows.splits.tolist()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}}  # a lambda cannot be pickled

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<{self.name}@{self.version}: {len(self):,} rows of {', '.join(self.columns)}>"

    def __getitem__(self, column: str) -> Any:
        """A column; for a step with named outputs, all of those."""
        if not isinstance(column, str):
            raise TypeError("Name a column first, as in data['embed'][0], or use data.dataset().")
        own = self._info(column).table
        return self._open(column, self._table if self._is_above(own, self._table) else own)

    def table(self, name: str) -> "Children":
        """The rows that a step has made of each of its input's."""
        if name not in self._version.children:
            raise UsageError(f"There is no table '{name}'. {suggest(name, self._version.children)}")
        table = object.__new__(Children)
        vars(table).update({n: v for n, v in vars(self).items() if not hasattr(Children, n)})
        table._look_at(name)
        return table

    def row(self, id: str | int) -> Mapping[str, Any]:
        """One row's `id`, `label`, `split` and columns. A text is also found by its words."""
        position = self._rows.ids.position(unicodedata.normalize("NFC", str(id)))
        if position < 0:
            position = int(find(sample_keys([clean_text(str(id))]), self._rows.keys)[0])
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

    def transform(self, samples: Any, column: str | None = None, *, device: str = "auto") -> Any:
        """Take new raw samples through this version's steps, down to a column."""
        column = column or self._one_column("transform into")
        self._step(step := column.partition(".")[0])
        made = transform(self._store, column, self._run.steps, self._code, samples, str(device))
        made = with_numbers(made, self._form(column).class_outputs, self.classes)

        def as_read(name: str, values: Any) -> Any:
            is_even = isinstance(values, Ragged) and (values.shapes == values.shapes[0]).all()
            is_stacked = (
                is_even and self._version.columns[step].kept and not self[name]._reads_as_list
            )
            return values.stacked() if is_stacked else as_lists(values)

        if isinstance(made, dict):
            return {name: as_read(f"{column}.{name}", values) for name, values in made.items()}
        return as_read(column, made)

    def dataset(
        self,
        split: str | None = None,
        column: str | Sequence[str] | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        target: str | None = None,
    ) -> RowDataset:
        """(input, target) for the rows of a split, or for all. Several columns give a dict."""
        return self._dataset(RowDataset, split, column, transform, target)

    def loader(
        self,
        split: str | None = None,
        column: str | Sequence[str] | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        target: str | None = None,
        seed: int | None = None,
        balanced: bool = False,
        shard: bool = True,
        **options: Any,
    ) -> Loader:
        """A DataLoader that takes all of torch's arguments, and also `device` and `dtype`.

        Ragged rows come as a list, unless `pad`, `bucket`, `budget` or `pack` says otherwise.
        `target` names a column to take the place of the labels.
        """
        settings, names = self._run.loaders, self._names(column)
        asked = {name: options.pop(name) for name in BATCHING if name in options}
        is_packed = bool(asked.get("pack")) if asked else "pack" in settings
        if names == self._names(settings["column"]) and is_packed == ("pack" in settings):
            asked = {name: settings[name] for name in BATCHING if name in settings} | asked
        batching = Batching(**asked)
        dataset = self._dataset(
            PackedDataset if batching.pack else RowDataset, split, column, transform, target
        )
        if balanced and (not self._rows.class_counts() or dataset._labels.ndim > 1):
            raise UsageError("`balanced` needs one class label for each row. Pass a sampler.")
        return make_loader(
            dataset,
            settings,
            options,
            batching,
            is_training=split == "train",
            seed=seed,
            classes=dataset._labels if balanced else None,
            shard=shard,
            end_token=self._step(names[0].partition(".")[0]).end_token if batching.pack else None,
        )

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
            for split in self._version.table(self._table_of(self._names(column))).split_counts()
        }

    def datamodule(self, column: str | Sequence[str] | None = None, **options: Any) -> Any:
        """`loaders`, with the same arguments, as a LightningDataModule."""
        return as_datamodule(self.loaders(column, **options))

    def _look_at(self, table: str) -> None:
        self._table, self._rows = table, self._version.table(table)
        self._opened: dict[tuple[str, str], Column | Outputs] = {}
        infos = (self._version.columns[name] for name in self._run.steps)
        steps = (info.name for info in infos if info.kept and info.table == table)
        self.columns = [column for step in steps for column in self._columns_of(step)]

    def _columns_of(self, name: str) -> list[str]:
        step, _, group = name.partition(".")
        return [
            f"{name}.{output}" for output in group_of(group or None, self._run.steps[step].outputs)
        ] or [name]

    def _info(self, column: str) -> ColumnInfo:
        (step, dot, output), known = column.partition("."), self._version.columns
        if step not in known:
            raise UsageError(f"There is no column '{column}'. {suggest(column, known)}")
        if known[step].rule:
            raise UsageError(f"The step '{step}' only drops rows, and has no column.")
        if not known[step].kept:
            raise UsageError(
                f"The column '{column}' is not stored, because of `keep: false`. "
                "Read another column, or remove that setting and run again."
            )
        require_output(step, output if dot else None, self._run.steps[step].outputs)
        return known[step]

    def _open(self, column: str, table: str) -> Any:
        if (column, table) not in self._opened:
            if (names := self._columns_of(column)) == [column]:
                opened: Column | Outputs = Column(
                    self._store, self._version, column, self._claim, table
                )
            else:
                opened = Outputs(
                    column, {n[len(column) + 1 :]: self._open(n, table) for n in names}
                )
            self._opened[column, table] = opened
        return self._opened[column, table]

    def _is_above(self, table: str, other: str) -> bool:
        """Or the same."""
        parentage = self._version.table(other).parentage
        return table == other or (parentage is not None and self._is_above(table, parentage.table))

    def _table_of(self, columns: list[str]) -> str:
        """The one from which all of them can be read."""
        tables = [self._info(column).table for column in columns]
        for table in (self._table, *tables):
            if all(self._is_above(other, table) for other in tables):
                return table
        raise UsageError(f"The columns {some(columns)} lie in unrelated tables. Load them apart.")

    def _usual(self) -> str | list[str]:
        """The pipeline's column, unless this is a table that it does not lie in."""
        column: str | list[str] = self._run.loaders["column"]
        is_here = self._table in (ROOT, *(self._info(name).table for name in self._names(column)))
        return column if is_here else self.columns[-1].partition(".")[0]

    def _names(self, column: str | Sequence[str] | None) -> list[str]:
        if not isinstance(column := column or self._usual(), Iterable):
            raise UsageError(
                f"{column!r} is not a column's name. Give options by name, as in batch_size=32."
            )
        return [column] if isinstance(column, str) else list(column)

    def _dataset(
        self,
        kind: type[RowDataset],
        split: str | None,
        column: str | Sequence[str] | None,
        transform: Callable[[Any], Any] | None,
        target: str | None,
    ) -> RowDataset:
        names, settings = self._names(column), self._run.loaders
        if target is None and names == self._names(settings["column"]):
            target = settings.get("target")
        table = self._table_of(names)
        if isinstance(column or self._usual(), str):
            columns = self._parts(names[0], table)
        else:
            columns = {n: self._open(n, table) for name in names for n in self._columns_of(name)}
        rows = self._version.table(table)
        if split is not None and split not in (present := rows.split_counts()):
            raise UsageError(f"{self.name} has no rows in '{split}'. {suggest(split, present)}")
        chosen = counting(len(rows)) if split is None else where(rows.splits == SPLITS.index(split))
        own = columns, chosen, rows.labels, self._store, self.version, transform
        if len(together := [*filter(None, [*names, target])]) > 1:
            require_aligned({name: self._form(name) for name in together})
        if not target:
            return kind(*own)
        if kind is not RowDataset:
            raise UsageError("`pack` makes its own targets. Drop `target`.")
        if not self._is_above(self._info(target).table, table):
            raise UsageError(f"The rows of '{names[0]}' do not each have one '{target}'. Pool it.")
        return TargetDataset(self._parts(target, table), *own)

    def _parts(self, column: str, table: str) -> Any:
        """A column, or a dict of them."""
        opened = self._open(column, table)
        return opened._columns if isinstance(opened, Outputs) else opened

    def _one_column(self, purpose: str) -> str:
        if not isinstance(column := self._usual(), str):
            raise UsageError(f"Name one column to {purpose}: {', '.join(column)}.")
        return column

    def _step(self, column: str) -> Step:
        if column not in self._run.steps:
            raise UsageError(f"There is no column '{column}'. {suggest(column, self._run.steps)}")
        return restored(column, self._run.steps)

    def _form(self, column: str) -> Form:
        step, _, output = column.partition(".")
        return self._step(step).form.of(output or None)


class Children(Data):
    """A table of children. Each also has the columns of its parent."""

    @cached_property
    def parents(self) -> list[str]:
        """The id of each row's parent."""
        parentage = self._rows.parentage
        assert parentage
        return self._version.table(parentage.table).ids.at(parentage.rows)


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
        rows, at = self._data._rows, self._position
        own = {
            "id": rows.ids[at],
            "label": torch.tensor(rows.labels[at]),
            "split": SPLITS[rows.splits[at]],
        }
        return own[name] if name in own else self._data[name][at]

    def __iter__(self) -> Iterator[str]:
        return iter(["id", "label", "split", *self._data.columns])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return f"<row {self['id']!r} with {', '.join(self)}>"
