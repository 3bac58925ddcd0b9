"""A version of a dataset, opened for training."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.keys import Positions
from tensorprep.storage.meta.table import PART
from tensorprep.tasks.data.choosing import Split, is_for_training
from tensorprep.tasks.data.classes import classes_to_balance
from tensorprep.tasks.data.datasets import make_dataset, stored_names, table_of
from tensorprep.tasks.data.folds import folds
from tensorprep.tasks.data.opened import Opened
from tensorprep.tasks.loaders.batching import Batching, make_loader
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.drawn.series import NoWindowError
from tensorprep.tasks.loaders.frameworks import as_datamodule
from tensorprep.tasks.loaders.loader import Loader
from tensorprep.tasks.loaders.order.mixing import Weighted, weighted
from tensorprep.tasks.loaders.spec import BATCHING, DRAWING, Drawing

_TRAINING_ONLY = ("shuffle", "drop_last", "balanced", "mix", "transform")


class Data(Opened):
    """One version of a dataset: its rows, its columns, and loaders over them.

    `tp.run` and `tp.open` return one. It has the attributes `name`, `version`, `ids`, `labels`,
    `splits`, `classes` and `columns`.

    Example:
        data = tp.open("photos")
        vectors = data["embed"][:10]
        for inputs, labels in data.loader("train", batch_size=32):
            ...
    """

    def table(self, name: str) -> "Children":
        """Return the children that a step has made of its input's rows, as a data object.

        Args:
            name: A step that gives each row several, such as `chunk`, `tiles` or `frames`.

        Example:
            chunks = data.table("chunk")
            chunks.ids, chunks.parents
        """
        if name not in self._version.children:
            raise UsageError(f"There is no table '{name}'. {suggest(name, self._version.children)}")
        return self._view(Children, name)

    def folds(self, k: int = 5) -> list[Self]:
        """Return `k` data objects for cross-validation, each with another share as "val".

        The folds divide the train and val rows, and leave the test rows out. They are stratified,
        keep groups together, and fit `normalise` anew on their own training rows.

        Args:
            k: The number of folds.

        Example:
            for fold in data.folds(5):
                train, val = fold.loader("train"), fold.loader("val")
        """
        return folds(self, k)

    def where(self, condition: str) -> Self:
        """Return a data object with the rows that meet a condition. Splits and fits stay.

        Args:
            condition: SQL, as it would follow WHERE. It can name the columns of `meta`, a table's
                features, and each step that gives a row one number or one text.

        Example:
            french = data.where("country = 'FR' AND sharpness > 100")
        """
        from tensorprep.tasks.data.conditions import rows_meeting

        for step in filter(self._is_refitted, {name.partition(".")[0] for name in self.columns}):
            self._fit(step)  # a fold's, on all of its training rows
        chosen = self._part(rows_meeting(self, condition), of=self._table)
        chosen._conditions = [*self._conditions, condition]
        chosen._look_at(self._table)
        return chosen

    def nearest(self, query: Any, k: int = 5, column: str | None = None) -> list[tuple[str, float]]:
        """Return the id and the cosine of the rows most similar to a query, best first.

        Args:
            query: A row's id, a vector, or a new sample such as a text or a file's path.
            k: How many rows to return.
            column: The column of vectors to search. By default, one that fits the query.

        Example:
            for row_id, cosine in data.nearest("new.jpg", k=3):
                print(row_id, cosine)
        """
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
        transform: Callable[..., Any] | None = None,
        target: str | Sequence[str] | None = None,
        **options: Any,
    ) -> RowDataset:
        """Return a torch Dataset of (input, target) pairs.

        Args:
            split: A split, or a list of splits, ids or positions, or a mask. By default all rows.
            column: The column of inputs. A list gives a dict of columns, of which "id" may be one.
                By default the one in the pipeline's `loaders:`, or else the last step's.
            transform: A function to apply to each input as it is read. It is not cached.
            target: A column to take the place of the labels.
            **options: Those of `loader` that draw samples, such as `window`, `patch` and `one_of`.
                Here their random numbers come from torch's global generator.

        Example:
            image, label = data.dataset("train", "normalise")[0]
        """
        drawing = self._drawing(stored_names(self, column), options)
        classes = _classes(options)
        if options:
            raise UsageError(f"dataset() has no option `{min(options)}`. Try loader().")
        return make_dataset(self, split, column, target, transform, drawing, classes=classes)

    def loader(
        self,
        split: Split = None,
        column: str | Sequence[str] | None = None,
        *,
        transform: Callable[..., Any] | None = None,
        target: str | Sequence[str] | None = None,
        seed: int | None = None,
        balanced: bool = False,
        mix: Mapping[str, float] | None = None,
        shard: bool = True,
        **options: Any,
    ) -> Loader:
        """Return a torch DataLoader of (inputs, targets) batches. Training rows are shuffled.

        Args:
            split: A split, or a list of splits, ids or positions, or a mask. By default all rows.
            column: The column of inputs, or a list of columns, as in `dataset`.
            transform: A function to apply to each input as it is read, or to each input and its
                target. Those of torchvision's v2 move masks and boxes too. It is not cached.
            target: A column to take the place of the labels. With `window`, it may name features.
            seed: Decides the order of the rows and all random draws, together with the epoch.
            balanced: Draw all classes equally often.
            mix: A weight for each of the source's parts: its share of an epoch's rows, or of its
                tokens under `pack`. `{}` turns the pipeline's own mix off.
            shard: Under `torchrun`, give each rank only its share of the rows.
            **options: Any argument of DataLoader; the `device` and `dtype` for batches to arrive
                in; and `pad`, `bucket`, `budget` or `pack` for rows that differ in shape, which
                otherwise come as a list. With `whole`, `pack` cuts no text that fits. To
                draw samples: `window` with `horizon`, `stride` and `max_gap`; `patch` with
                `patches` and `foreground`; or `one_of`. `classes` lists the words of a `target` of
                texts, which then comes as their numbers.

        Example:
            for inputs, labels in data.loader("train", batch_size=32, device="cuda"):
                loss = cross_entropy(model(inputs), labels)
        """
        settings, names = self._run.loaders, stored_names(self, column)
        asked = {name: options.pop(name) for name in BATCHING if name in options}
        is_packed = bool(asked.get("pack")) if asked.keys() - {"whole"} else "pack" in settings
        if names == self._names(settings["column"]) and is_packed == ("pack" in settings):
            asked = {name: settings[name] for name in BATCHING if name in settings} | asked
        batching, drawing = Batching(**asked), self._drawing(names, options)
        dataset = make_dataset(
            self,
            split,
            column,
            target,
            transform,
            drawing,
            classes=_classes(options),
            is_packed=bool(batching.pack),
        )
        is_training = is_for_training(split, options.get("shuffle"))
        is_given = mix is not None
        mix = settings.get("mix") if not is_given and is_training else mix
        table = table_of(self, names, drawing.one_of)
        return make_loader(
            dataset,
            settings,
            options,
            batching,
            is_training=is_training,
            parts=self._weighted(mix, table, dataset._rows, is_given=is_given) if mix else None,
            seed=seed,
            classes=classes_to_balance(dataset, bool(self._rows.class_counts()))
            if balanced
            else None,
            shard=shard,
            end_token=self._end_token(names[0]) if batching.pack else None,
        )

    def loaders(
        self, column: str | Sequence[str] | None = None, **options: Any
    ) -> dict[str, Loader]:
        """Return a dict with a loader for each split that has rows.

        Args:
            column: The column of inputs, or a list of columns, as in `dataset`.
            **options: Those of `loader`, except for a sampler. `shuffle`, `drop_last`, `balanced`,
                `mix` and `transform` apply to "train" alone.

        Example:
            loaders = data.loaders(batch_size=32)
            inputs, labels = next(iter(loaders["val"]))
        """
        for sampler in ("sampler", "batch_sampler"):
            if options.get(sampler) is not None:
                raise UsageError(
                    f"A {sampler} fits one split only. Use loader('train', {sampler}=...)."
                )
        shared = {name: value for name, value in options.items() if name not in _TRAINING_ONLY}
        made, names = {}, stored_names(self, column)
        table = table_of(self, names, self._drawing(names, dict(options)).one_of)
        for split in self._version.table(table).split_counts():
            try:
                made[split] = self.loader(split, column, **options if split == "train" else shared)
            except NoWindowError as error:  # as when a dated split has only just begun
                if split == "train":
                    raise
                warnings.warn(f"There is no loader for {split}. {error}", stacklevel=2)
        return made

    def datamodule(self, column: str | Sequence[str] | None = None, **options: Any) -> Any:
        """Return the loaders of all splits as a LightningDataModule.

        It takes the same arguments as `loaders`.

        Example:
            trainer.fit(model, datamodule=data.datamodule(batch_size=32))
        """
        return as_datamodule(self.loaders(column, **options))

    def for_trainer(
        self, column: str | Mapping[str, str] | None = None, **options: Any
    ) -> dict[str, Any]:
        """Return `train_dataset`, `eval_dataset` and `data_collator` for a trainer.

        They suit transformers' `Trainer`, and TRL's `SFTTrainer` and `DPOTrainer`. `eval_dataset`
        has the val rows, or is None if there are none.

        Args:
            column: A step that gives tokens, conversations, pairs, images or sound, or a dict with
                the column for each of the model's arguments. By default the last chat step, or else
                the loaders' column.
            **options: `target`, `classes`, `pack`, `whole`, `mix`, `one_of`, `transform` and
                `seed`, as in `loader`. For pairs, `reference` names the logprobs step to use, if
                there are several.

        Example:
            transformers.Trainer(model, args, **data.for_trainer("chat", pack=2048)).train()
        """
        from tensorprep.tasks.data.training import trainer_arguments

        return trainer_arguments(self, self.loader, column, options)

    def _weighted(
        self, mix: Mapping[str, float], table: str, rows: Positions, *, is_given: bool
    ) -> list[Weighted]:
        """Return each part's weight, and its positions among some rows of a table."""
        from tensorprep.tasks.codecs.tables.formats.raw_table import encode

        if PART not in self._meta_types:
            raise UsageError(f"`mix` weighs a source's `parts`, and {self.name} has none.")
        parts, numbers = encode(self._metadata([PART], table)[PART].take(rows))
        if not is_given and (self._conditions or self._fold):  # a subset may lack some parts
            mix = {name: weight for name, weight in mix.items() if name in parts}
        return weighted(mix, parts, numbers)

    def _drawing(self, names: list[str], options: dict[str, Any]) -> Drawing:
        """Take the options that draw samples out of `options`, and add the pipeline's."""
        asked = {name: options.pop(name) for name in DRAWING if name in options}
        is_usual = names == self._names(self._run.loaders["column"])
        return Drawing.of(asked, self._run.loaders if is_usual else {})


def _classes(options: dict[str, Any]) -> Sequence[str] | None:
    """Take `classes` out of a call's options. None stands for the pipeline's, and [] for none."""
    return (options.pop("classes") or []) if "classes" in options else None


class Children(Data):
    """The children that a step has made, as `data.table(name)` returns them.

    Each child can also read its parent's columns.
    """

    @cached_property
    def parents(self) -> list[str]:
        """The id of each row's parent."""
        parentage = self._rows.parentage
        assert parentage
        return self._version.table(parentage.table).ids.at(parentage.rows)


class Run(Data):
    """The version that `tp.run` gave: a data object that also has the run's `summary`."""

    @property
    def summary(self) -> dict[str, Any]:
        """What the run computed, rejected and warned of, as `--json` prints it."""
        return self._run.summary
