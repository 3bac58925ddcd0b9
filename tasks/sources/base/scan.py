"""What a look at a source gives, whatever its kind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import UsageError, some
from tensorprep.storage.backend.scratch import picked
from tensorprep.storage.format.ids import Counted, Ids
from tensorprep.storage.format.labels import Labels, labels_at
from tensorprep.storage.format.table import ROOT, SPLITS
from tensorprep.storage.keys import (
    Array,
    Keys,
    Positions,
    as_keys,
    content_key,
)
from tensorprep.storage.meta.table import Meta
from tensorprep.tasks.codecs.registry import codec_named
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.remarks import Remarks
from tensorprep.tasks.core.samples import (
    AmendedRead,
    FileBytes,
    Read,
    Samples,
    SomeRows,
    amended_key,
    pick,
    sample_keys,
)

UNSPLIT = 255  # among the splits of parts, for the rows of those that have none

NamedSplit: TypeAlias = tuple[str, int | None]  # a part of a source, and the split that it is


class Excluded(NamedTuple):
    key: str  # in hexadecimal
    place: int  # how many of the remaining rows come before it


@dataclass
class Scan(Remarks):
    """The rows of a source or of one of its parts, with their keys and a way to their samples."""

    modality: str  # the name of its codec
    ids: Sequence[str]
    keys: Keys
    read: Read
    labels: Labels | None = None
    classes: list[str] = field(default_factory=list)
    splits: NDArray[np.uint8] | None = None  # if the source has its own
    groups: Keys | None = None  # what to split by, if not the content
    contents: Keys | None = None  # the keys of the bytes, if some of `keys` are revised
    draw_keys: Keys | None = None  # what drawn splits follow, so that no correction moves a row
    payloads: Keys | None = None  # equal for files that differ only in their metadata
    # For each row of annotations: the width and height that they are for, or 0; then the left,
    # top, right and bottom of all its boxes. NaN where there is nothing to settle.
    extents: Array | None = None
    meta: Meta | None = None
    times: Array | None = None  # seconds since 1970, from the column that `time_from` names
    time_from: str = ""
    is_curated: bool = False  # its joins and conditions have been applied
    is_split_by_time: bool = False  # then the pipeline's `split:` has given it its `splits`
    profiles: bool = False  # whether `keys` allow for ICC profiles, which are then applied
    schema: dict[str, Any] = field(default_factory=dict)  # part of the load step's key
    words: dict[float, str] = field(default_factory=dict)  # a table's categories, by their code
    dialect: dict[str, Any] = field(default_factory=dict)  # how a table is written
    typical_bytes: int = 0  # of a sample, if their sizes differ
    ids_are_positions: bool = False
    is_self_contained: bool = True  # false if it depends on more than its source's parts
    excluded: list[str] = field(default_factory=list)  # the ids that the pipeline leaves out
    excluded_rows: dict[str, Excluded] = field(default_factory=dict)  # those that it had
    exported: dict[str, Any] | None = None  # what an export says of its values, which are finished
    fields: dict[str, "Scan"] = field(default_factory=dict)  # if it has `fields:`; row by row

    @classmethod
    def of(cls, codec: str, samples: Samples, schema: dict[str, Any] | None = None) -> Self:
        """Return a scan of samples that are in memory, with their positions for ids."""
        ids, read = Counted([""], [len(samples)]), partial(pick, samples)
        scan = cls(codec, ids, sample_keys(samples), read, schema=schema or {})
        scan.ids_are_positions = True
        if not isinstance(samples, np.ndarray):
            scan.typical_bytes = sum(map(len, cast(Any, samples))) // max(len(samples), 1)
        return scan

    @property
    def codec(self) -> type[Codec]:
        """The kind of its one field, or of its first."""
        return codec_named(self.modality)

    @property
    def by_basis(self) -> dict[str, "Scan"]:
        """The scan of each field. A single one has no name, so that naming it changes no key."""
        return self.fields if len(self.fields) > 1 else {ROOT: self}

    @property
    def drawn_by(self) -> Keys:
        """The key from which each row draws its split, unless it has a group or a copy."""
        return next(keys for keys in (self.draw_keys, self.contents, self.keys) if keys is not None)

    @property
    def is_unsplit(self) -> NDArray[np.bool_]:
        """A mask of the rows to which the source gives no split."""
        return np.ones(len(self.keys), bool) if self.splits is None else self.splits == UNSPLIT

    @property
    def meta_digest(self) -> str:
        """The hash of the rows' metadata, or "" if they have none."""
        return self.meta.digest if self.meta else ""

    def as_field(self) -> "Scan":
        """Return the scan as the only field of its rows."""
        return replace(self, meta=None, times=None)

    def samples(self) -> Iterator[Any]:
        """Yield each row's sample, read one at a time."""
        return (self.read(np.array([row]))[0] for row in range(len(self.ids)))

    def revise(self, rows: Sequence[int]) -> None:
        """Give new keys to rows that an earlier release decoded wrongly. Their splits stay."""
        if len(rows):
            self.contents, self.keys = self.keys, self.keys.copy()
            self.keys[rows] = as_keys(content_key(b"2" + key) for key in self.keys[rows].tolist())

    def amend(self, amendments: dict[int, dict[str, Any]]) -> None:
        """Have some rows read as `Amended` samples. They get new keys, and their splits stay."""
        if not (rows := [*amendments]):
            return
        self.draw_keys, self.read = self.drawn_by, AmendedRead(self.read, amendments)
        for name in ("keys", "contents", "payloads"):
            if (keys := getattr(self, name)) is not None:
                setattr(self, name, keys := keys.copy())
                keys[rows] = as_keys(map(amended_key, keys[rows].tolist(), amendments.values()))

    def take(self, kept: Positions) -> "Scan":
        """Return a scan of the rows at some positions."""
        names = "keys", "splits", "groups", "contents", "draw_keys", "payloads", "extents", "times"
        present = (name for name in names if getattr(self, name) is not None)
        arrays: dict[str, Any] = {name: picked(getattr(self, name), kept) for name in present}
        arrays["labels"] = None if self.labels is None else labels_at(self.labels, kept)
        arrays["meta"] = self.meta and self.meta.take(kept)
        read = self.read
        return replace(
            self,
            ids=self.ids.take(kept)
            if isinstance(self.ids, Ids)
            else [self.ids[n] for n in kept.tolist()],
            read=read.of(kept) if isinstance(read, FileBytes) else SomeRows(read, kept),
            fields={name: scan.take(kept) for name, scan in self.fields.items()},
            **arrays,
        )


def with_fields(fields: dict[str, Scan]) -> Scan:
    """Join a scan of the same rows for each field. The first gives them their ids and splits."""
    nothing: dict[str, Any] = vars(Remarks())
    scan = replace(next(iter(fields.values())), **nothing, fields=fields, is_self_contained=False)
    for part in fields.values():
        scan.absorb(part)
    return scan


def position_ids(parts: Sequence[NamedSplit], lengths: Sequence[int], *, short: bool = True) -> Ids:
    """Return ids: `7` in a single part; else `test:7` if `short` and unique; else `name:7`."""
    splits = [split for _, split in parts]
    if len(parts) == 1:
        prefixes = [""]
    elif short and len(set(splits) - {None}) == len(parts):
        prefixes = [f"{SPLITS[split or 0]}:" for split in splits]
    else:
        prefixes = [f"{name}:" for name, _ in parts]
    return Counted(prefixes, [*lengths])


def split_anew(name: str) -> str:
    return (
        f"{name} is named like held-out data, but stands alone and is split anew, mostly into "
        "train. Point at the folder that has all splits, if there is one."
    )


def source_splits(parts: Sequence[NamedSplit], lengths: Sequence[int]) -> NDArray[np.uint8] | None:
    """Return each row's split, if the parts are named after several. One alone is split anew."""
    splits = [split for _, split in parts]
    if len(set(splits)) == 1:
        return None
    if unnamed := [name for name, split in parts if split is None]:
        raise UsageError(
            f"Other parts of the source are named after a split, but {some(unnamed)} is not. "
            "Put train, val or test in its name, or list it in the source's `ignore:`."
        )
    return np.repeat(np.array(splits, np.uint8), lengths)
