"""A version of a dataset, opened for training."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

from tensorprep.errors import UsageError, some, suggest
from tensorprep.storage.column import Outputs
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.form import require_aligned
from tensorprep.tasks.data.choosing import Split, chosen_rows, is_for_training
from tensorprep.tasks.data.folds import folds
from tensorprep.tasks.data.opened import Opened
from tensorprep.tasks.loaders.batching import Batching, make_loader
from tensorprep.tasks.loaders.dataset import ID, RowDataset, Selection
from tensorprep.tasks.loaders.frameworks import as_datamodule
from tensorprep.tasks.loaders.loader import Loader
from tensorprep.tasks.loaders.packing import PackedDataset
from tensorprep.tasks.loaders.spec import BATCHING
from tensorprep.tasks.loaders.targets import TargetDataset

_TRAINING_ONLY = ("shuffle", "drop_last", "balanced", "transform")


class Data(Opened):
    """One version of a dataset: its rows, its columns, and loaders over them."""

    def table(self, name: str) -> "Children":
        """The rows that a step has made of each of its input's."""
        if name not in self._version.children:
            raise UsageError(f"There is no table '{name}'. {suggest(name, self._version.children)}")
        return self._view(Children, name)

    def folds(self, k: int = 5) -> list[Self]:
        """For cross-validation: in each, another share of the train and val rows is "val".

        They are stratified, keep groups together, and leave the test rows out.
        """
        return folds(self, k)

    def nearest(self, query: Any, k: int = 5, column: str | None = None) -> list[tuple[str, float]]:
        """The ids of the rows that are most like a row, a vector or a new sample, with cosines."""
        from tensorprep.tasks.data.nearest import nearest

        return nearest(self, query, k, column).rows

    def _repr_html_(self) -> str:
        from tensorprep.tasks.data.notebook import as_html

        return as_html(self)

    def dataset(
        self,
        split: Split = None,
        column: str | Sequence[str] | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        target: str | None = None,
    ) -> RowDataset:
        """(input, target) for a split, several, some ids or positions, or all rows.

        Several columns give a dict, in which "id" may be one.
        """
        return self._dataset(RowDataset, split, column, transform, target)

    def loader(
        self,
        split: Split = None,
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
        settings, names = self._run.loaders, self._stored_names(column)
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
            is_training=is_for_training(split, options.get("shuffle")),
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
            for split in self._version.table(
                self._table_of(self._stored_names(column))
            ).split_counts()
        }

    def datamodule(self, column: str | Sequence[str] | None = None, **options: Any) -> Any:
        """`loaders`, with the same arguments, as a LightningDataModule."""
        return as_datamodule(self.loaders(column, **options))

    def _stored_names(self, column: str | Sequence[str] | None) -> list[str]:
        if not (names := [name for name in self._names(column) if name != ID]):
            raise UsageError(f'Name a column beside the ids, as in ["{self.columns[-1]}", "id"].')
        return names

    def _table_of(self, columns: list[str]) -> str:
        """The one from which all of them can be read."""
        tables = [self._info(column).table for column in columns]
        for table in (self._table, *tables):
            if all(self._is_above(other, table) for other in tables):
                return table
        raise UsageError(f"The columns {some(columns)} lie in unrelated tables. Load them apart.")

    def _dataset(
        self,
        kind: type[RowDataset],
        split: Split,
        column: str | Sequence[str] | None,
        transform: Callable[[Any], Any] | None,
        target: str | None,
    ) -> RowDataset:
        names, settings = self._stored_names(column), self._run.loaders
        if target is None and names == self._names(settings["column"]):
            target = settings.get("target")
        table = self._table_of(names)
        if isinstance(column or self._usual(), str):
            columns = self._parts(names[0], table)
        else:
            columns = {n: self._open(n, table) for name in names for n in self._columns_of(name)}
        rows = self._version.table(table)
        chosen = chosen_rows(self, table, split)
        is_usual = not self._fold and isinstance(split, str | None)
        selection = Selection(chosen, None if is_usual else digest("rows", chosen))
        own = columns, selection, rows, self._store, self.version, transform
        if len(together := [*filter(None, [*names, target])]) > 1:
            require_aligned({name: self._form(name) for name in together})
        with_ids = ID in self._names(column)
        if with_ids and kind is not RowDataset:
            raise UsageError("A packed sequence holds several rows, and so has no id.")
        if not target:
            return kind(*own, with_ids)
        if kind is not RowDataset:
            raise UsageError("`pack` makes its own targets. Drop `target`.")
        if not self._is_above(self._info(target).table, table):
            raise UsageError(f"The rows of '{names[0]}' do not each have one '{target}'. Pool it.")
        return TargetDataset(self._parts(target, table), *own, with_ids)

    def _parts(self, column: str, table: str) -> Any:
        """A column, or a dict of them."""
        opened = self._open(column, table)
        return opened._columns if isinstance(opened, Outputs) else opened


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
