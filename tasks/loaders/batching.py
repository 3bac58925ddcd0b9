"""Make a loader from its options: which rows share a batch, and in what form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from numbers import Integral, Real
from typing import Any, cast

from torch.utils.data import DataLoader

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.column import Column
from tensorprep.storage.keys import Positions
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.frameworks import rank_and_ranks
from tensorprep.tasks.loaders.loader import Loader
from tensorprep.tasks.loaders.order.locality import fixed_turns
from tensorprep.tasks.loaders.order.mixing import (
    Mix,
    MixedBins,
    MixedBuckets,
    MixedSequences,
    Weighted,
)
from tensorprep.tasks.loaders.order.sampler import EpochSampler, RankSampler
from tensorprep.tasks.loaders.packing import PackedDataset
from tensorprep.tasks.loaders.padding import pads_of, ragged_named
from tensorprep.tasks.loaders.ragged.bins import Bins
from tensorprep.tasks.loaders.ragged.shaping import Shaping
from tensorprep.tasks.loaders.ragged.units import Buckets, Sequences, Units
from tensorprep.tasks.loaders.spec import LoaderSpec

_OF_A_LOADER = (
    *signature(DataLoader.__init__).parameters.keys() - {"self", "dataset"},
    "device",
    "dtype",
)


@dataclass(frozen=True)
class Batching:
    """A loader's options for rows that differ in shape."""

    pad: float | Mapping[str, float] | None = None
    bucket: bool | str | Sequence[str] | None = False
    budget: int | None = None
    pack: int | None = None
    whole: bool = False

    def __post_init__(self) -> None:
        for name in ("budget", "pack"):
            value = getattr(self, name)
            if value is not None and (
                type(value) is bool or not isinstance(value, Integral) or value < 1
            ):
                raise UsageError(f"`{name}` must be a whole number above 0, not {value!r}.")
        for value in self.pad.values() if isinstance(self.pad, Mapping) else [self.pad or 0]:
            if type(self.pad) is bool or type(value) is bool or not isinstance(value, Real):
                raise UsageError(
                    "`pad` is the value to pad with, such as 0, or a dict with one for each "
                    f"column, not {self.pad!r}."
                )
        if self.pack and (self.bucket or self.budget or self.pad is not None):
            raise UsageError("`pack` fills every batch itself. Drop `pad`, `bucket` and `budget`.")
        if self.whole and not self.pack:
            raise UsageError("`whole` says how rows are packed. Add `pack`, or drop it.")

    def sequences(
        self,
        dataset: PackedDataset,
        turns: Positions | None,
        mix: Mix | None,
        end_token: int | None,
    ) -> Units:
        length = cast(int, self.pack)
        lengths = dataset.pack(length, end_token)
        units: Units
        if self.whole or dataset.has_labels:
            units = MixedBins(mix, lengths, length) if mix else Bins(lengths, turns, length)
        else:
            units = (
                MixedSequences(mix, lengths, length) if mix else Sequences(lengths, turns, length)
            )
        dataset.total_length = len(units)
        return units

    def chooses_rows(self, dataset: RowDataset) -> bool:
        sorted_by = self._sorted_by(dataset).values()
        if self.budget and not sorted_by:
            raise UsageError("`budget` is for rows that differ in size. Use `batch_size`.")
        differ = any(column._reads_as_list for column in sorted_by)
        return bool(self.pack or self.budget or (self.bucket and differ))

    def shaping(self, dataset: RowDataset) -> Shaping:
        pads = pads_of(dataset, self.pad)
        stacked = [name for name in self._sorted_by(dataset) if self.bucket and name not in pads]
        return Shaping(pads, stacked, is_asked=bool(self.bucket) or self.pad is not None)

    def buckets(
        self,
        dataset: RowDataset,
        turns: Positions | None,
        mix: Mix | None,
        size: int | None,
        *,
        drop_last: bool,
    ) -> Units:
        columns, stacked = self._sorted_by(dataset), self.shaping(dataset).stacked
        one_shape = any(columns[name]._reads_as_list for name in stacked)
        shapes = [dataset.shapes(columns[name]) for name in (stacked if one_shape else columns)]
        bucketed = partial(
            Buckets, one_shape=one_shape, batch_size=size, budget=self.budget, drop_last=drop_last
        )
        units = (
            MixedBuckets(mix, shapes, bucketed, one_shape=one_shape)
            if mix
            else bucketed(shapes, turns)
        )
        if columns.keys() != dataset.uneven.keys():
            units.settings = units.settings | {"by": [column.name for column in columns.values()]}
        return units

    def _sorted_by(self, dataset: RowDataset) -> dict[str, Column]:
        """Return the ragged columns whose shapes decide which rows share a batch."""
        pads, is_chosen_anew = pads_of(dataset, self.pad), dataset._samples.is_chosen_anew
        if not isinstance(self.bucket, str | Sequence):
            uneven = dataset.uneven.items()
            return {n: c for n, c in uneven if n in pads or not (self.bucket and is_chosen_anew(c))}
        names = [self.bucket] if isinstance(self.bucket, str) else self.bucket
        found = {n: c for name in names for n, c in ragged_named(dataset, "bucket", name).items()}
        for name, column in found.items():
            if is_chosen_anew(column) and name not in pads:
                raise UsageError(
                    f"`one_of` draws another '{column.name}' in each epoch, so no bucket has it in "
                    "one shape. Pad that column, or bucket by another."
                )
        return found


def make_loader(
    dataset: RowDataset,
    settings: dict[str, Any],
    options: dict[str, Any],
    batching: Batching,
    *,
    is_training: bool,
    seed: int | None,
    classes: Positions | None,
    parts: list[Weighted] | None,
    shard: bool,
    end_token: int | None,
) -> Loader:
    """Build a loader with its sampler.

    `settings` are the pipeline's and `options` the caller's. `classes` has each row's class, if
    they are to be balanced, and `parts` their weights, if they are to be mixed.
    """
    if unknown := options.keys() - {*_OF_A_LOADER}:
        known = [*_OF_A_LOADER, *LoaderSpec.model_fields, "balanced", "shard", "transform"]
        raise UsageError(f"A loader has no option `{min(unknown)}`. {suggest(min(unknown), known)}")
    seed = dataset.seed = settings["seed"] if seed is None else seed
    dataset.shape_batches(batching.shaping(dataset))
    has_units, is_sized = batching.chooses_rows(dataset), "batch_size" in options
    options = {name: settings[name] for name in ("num_workers", "pin_memory")} | options
    if options.get("collate_fn") and batching.pad is not None:
        raise UsageError("`pad` and your `collate_fn` would both join the rows. Drop one.")
    if options.get("batch_sampler") is None:
        is_batched = options.setdefault("batch_size", settings["batch_size"]) is not None
        options.setdefault("drop_last", is_training and is_batched and settings["drop_last"])
        if not is_batched and has_units:
            raise UsageError("`bucket`, `budget` and `pack` make batches. Drop batch_size=None.")
    has_own_order = any(options.get(name) is not None for name in ("sampler", "batch_sampler"))
    if has_units and (has_own_order or classes is not None):
        raise UsageError(
            "`bucket`, `budget` and `pack` choose each batch's rows. Drop `balanced` or your "
            "sampler, or use `pad` alone."
        )
    if has_own_order:
        if classes is not None or parts:
            option = "mix" if parts else "balanced"
            raise UsageError(f"`{option}` chooses the rows itself. Drop it, or your sampler.")
        return _loader(dataset, options)
    shuffle = options.pop("shuffle", None)
    shuffle = is_training and settings["shuffle"] if shuffle is None else bool(shuffle)
    if shuffle and options.get("generator") is not None:
        if classes is not None or parts or has_units or (shard and rank_and_ranks()[1] > 1):
            raise UsageError(
                "Balanced, mixed, bucketed, packed and sharded orders need `seed=`, not "
                "`generator=`."
            )
        return _loader(dataset, options | {"shuffle": True})
    units: Units | None = None
    turns = fixed_turns(dataset, seed, len(parts or [None])) if has_units or parts else None
    mix, classes = (Mix(parts, seed, shuffle, classes, turns), None) if parts else (None, classes)
    if isinstance(dataset, PackedDataset) and batching.pack:
        units = batching.sequences(dataset, turns, mix, end_token)
    elif has_units:  # each unit is then a whole batch
        size = options["batch_size"] if is_sized or not batching.budget else None
        units = batching.buckets(dataset, turns, mix, size, drop_last=options["drop_last"])
        if not len(units):
            raise UsageError(f"No bucket fills a batch of {size}. Lower that, or drop `drop_last`.")
        options |= {"batch_size": 1, "drop_last": False}
    sampler = RankSampler if shard else EpochSampler
    options["sampler"] = sampler(dataset, shuffle, seed, classes, is_training, units, mix)
    return _loader(dataset, options)


def _loader(dataset: RowDataset, options: dict[str, Any]) -> Loader:
    if options.get("batch_size", 1) is not None and not options.get("collate_fn"):
        options["collate_fn"] = dataset.collate
    return Loader(dataset, **options)
