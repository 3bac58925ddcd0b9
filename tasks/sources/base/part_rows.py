"""Rows that lie many to a file, and are read by whichever process needs them."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any, Self, TypeAlias, cast

import numpy as np

from tensorprep.errors import NoDataError, SourceChangedError, UsageError, explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import Stamp
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, is_url
from tensorprep.storage.format.table import NO_LABEL
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import Array, Keys, Positions
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import content_stamp
from tensorprep.tasks.core.samples import Read, Samples, pick, sample_keys
from tensorprep.tasks.sources.base.scan import Scan, position_ids

_PARTS_KEPT = 4  # such as one file of annotations for each split
_locks = [threading.Lock() for _ in range(4 * TRANSFERS_AT_ONCE)]  # so that threads parse once

Opener: TypeAlias = Callable[[str], Read]  # from a part's path; another process can call it


@dataclass(frozen=True)
class PartRows:
    """Reads rows from their parts, and fails if they are not what was keyed."""

    parts: Sequence[tuple[Opener, str]]  # each with its path
    owners: Positions  # each row's position in `parts`
    places: Positions  # and within its part
    keys: Keys

    @classmethod
    def of_all(cls, parts: Sequence[tuple[Opener, str]], keys: Sequence[Keys]) -> Self:
        """Return the reader of all rows of some parts, given each part's keys."""
        owners = scratch.joined(np.full(len(part), at, np.int32) for at, part in enumerate(keys))
        places = scratch.joined(np.arange(len(part)) for part in keys)
        return cls(parts, owners, places, scratch.joined(keys))

    def __call__(self, rows: Positions) -> Samples:
        if not len(rows):
            return []
        order = self.owners[rows].argsort(kind="stable")
        by_part = np.split(rows[order], np.flatnonzero(np.diff(self.owners[rows[order]])) + 1)
        are_small = not self.places[rows].any() and is_url(self.parts[0][1])  # a file for each row
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            found: Any = [*(pool.map if are_small else map)(self._of_one, by_part)]
        whole: Any = np.concatenate(found) if isinstance(found[0], np.ndarray) else [*chain(*found)]
        return pick(whole, order.argsort())

    def _of_one(self, rows: Positions) -> Samples:
        opener, path = self.parts[self.owners[rows[0]]]
        with suppress(LookupError, UsageError), explained(f"read {path}"):
            samples = _open(opener, path)(self.places[rows])
            if are_equal(sample_keys(samples), self.keys[rows]):
                return samples
        raise SourceChangedError(f"{path} was changed during the run.")

    def of(self, rows: Positions) -> Read:
        """Return a reader of these rows for a worker. Only a URL is sure to be within its reach."""
        if not is_url(self.parts[0][1]):
            return partial(pick, self(rows))
        needed, owners = np.unique(self.owners[rows], return_inverse=True)
        parts = [self.parts[at] for at in needed.tolist()]
        return PartRows(parts, owners, self.places[rows], self.keys[rows])


def described(reader: object) -> str:
    """Return a text that tells a function with its arguments from any other."""
    if isinstance(reader, partial):
        return ascii([*map(described, [reader.func, *reader.args, reader.keywords])])
    if name := getattr(reader, "__qualname__", None):
        return f"{reader.__module__}.{name} {getattr(reader, '__self__', '')!a}"
    return ascii(reader)


@dataclass(frozen=True)
class _Part:
    """What tells one parsed part from another."""

    reader: str
    path: str
    stamp: Stamp
    opener: Opener = field(compare=False)


def _open(opener: Opener, path: str) -> Read:
    if (seen := content_stamp(path)) is None:
        return opener(path)
    with _locks[hash(path) % len(_locks)]:
        return _parsed(_Part(described(opener), path, seen, opener))


@lru_cache(_PARTS_KEPT)
def _parsed(part: _Part) -> Read:
    return part.opener(part.path)


def joined_parts(files: Sequence[File], scans: Sequence[Scan]) -> Scan:
    """Return the rows of several parts as one scan, with their positions for ids."""
    if not scans:
        raise NoDataError("None of the source's files is left to read. Check its settings.")
    first, lengths = scans[0], [len(scan.keys) for scan in scans]
    for file, scan in zip(files, scans, strict=True):
        if (scan.modality, scan.schema) != (first.modality, first.schema):
            raise UsageError(
                f"The rows of {file.id} are {scan.modality} {scan.schema}, but those of "
                f"{files[0].id} are {first.modality} {first.schema}. Give all rows one form."
            )
    parts = [cast(PartRows, scan.read).parts[0] for scan in scans]
    read = PartRows.of_all(parts, [scan.keys for scan in scans])
    ids = position_ids([(file.id, None) for file in files], lengths)
    whole = Scan(first.modality, ids, read.keys, read, schema=first.schema, ids_are_positions=True)
    if any(scan.draw_keys is not None for scan in scans):
        whole.draw_keys = scratch.joined(scan.drawn_by for scan in scans)
    if any(scan.payloads is not None for scan in scans):
        whole.payloads = scratch.joined(s.keys if s.payloads is None else s.payloads for s in scans)
    if any(scan.classes for scan in scans):
        whole.classes = in_class_order({name for scan in scans for name in scan.classes})
        whole.labels = scratch.joined(_renumbered(scan, whole.classes) for scan in scans)
        whole.labels_from = "the files' content"
    sizes = [scan.typical_bytes for scan in scans]
    whole.typical_bytes = int(np.dot(sizes, lengths)) // max(sum(lengths), 1)
    for file, scan in zip(files, scans, strict=True):
        places = [(f"{file.id}, {place}", reason) for place, reason in scan.rejected]
        whole.absorb(replace(scan, rejected=places))
    return whole


def in_class_order(names: set[str]) -> list[str]:
    """Sort the names of classes, by their values if all are numbers."""
    are_numbers = all(re.fullmatch(r"[-+]?[0-9]{1,18}", name) for name in names)
    return sorted(sorted(names), key=int if are_numbers else str)


def _renumbered(scan: Scan, classes: list[str]) -> Array:
    labels = np.full(len(scan.keys), NO_LABEL) if scan.labels is None else scan.labels
    return np.array([*map(classes.index, scan.classes), NO_LABEL]).take(labels)
