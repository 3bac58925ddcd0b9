"""Rows that lie many to a file, and are read by whichever process needs them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self, TypeAlias, cast

import numpy as np

from tensorprep.errors import NoDataError, SourceChangedError, UsageError, explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import Stamp
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.table import NO_LABEL
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import Array, Keys, Positions
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import content_stamp
from tensorprep.tasks.core.samples import Read, Samples, pick, sample_keys
from tensorprep.tasks.sources.base.scan import Scan, position_ids

_PARTS_KEPT = 2
_lock = threading.Lock()  # so that threads parse a part once
_opened: dict[tuple[str, str, Stamp], Read] = {}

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
        owners, found = self.owners[rows], list[Any]()
        for owner in np.unique(owners).tolist():
            opener, path = self.parts[owner]
            wanted = rows[owners == owner]
            try:
                with explained(f"read {path}"):
                    found.append(_open(opener, path)(self.places[wanted]))
                is_same = are_equal(sample_keys(found[-1]), self.keys[wanted])
            except (LookupError, UsageError):
                is_same = False
            if not is_same:
                raise SourceChangedError(f"{path} was changed during the run.")
        if not found:
            return []
        whole: Any = np.concatenate(found) if isinstance(found[0], np.ndarray) else [*chain(*found)]
        return pick(whole, owners.argsort(kind="stable").argsort())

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


def _open(opener: Opener, path: str) -> Read:
    if (seen := content_stamp(path)) is None:
        return opener(path)
    with _lock:
        read = _opened.pop(key := (described(opener), path, seen), None) or opener(path)
        while len(_opened) >= _PARTS_KEPT:
            del _opened[next(iter(_opened))]
        _opened[key] = read
        return read


def joined_parts(files: Sequence[File], scans: Sequence[Scan]) -> Scan:
    """Return the rows of several parts as one scan, with their positions for ids."""
    if not scans:
        raise NoDataError("None of the source's files is left to read. Check its settings.")
    first, lengths = scans[0], [len(scan.keys) for scan in scans]
    for file, scan in zip(files, scans, strict=True):
        if (scan.modality, scan.schema) != (first.modality, first.schema):
            raise UsageError(
                f"The rows of {file.id} are unlike those of {files[0].id}. Remove one."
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
        whole.classes = [*dict.fromkeys(name for scan in scans for name in scan.classes)]
        whole.labels = scratch.joined(_renumbered(scan, whole.classes) for scan in scans)
        whole.labels_from = "the files' content"
    sizes = [scan.typical_bytes for scan in scans]
    whole.typical_bytes = int(np.dot(sizes, lengths)) // max(sum(lengths), 1)
    for file, scan in zip(files, scans, strict=True):
        places = [(f"{file.id}, {place}", reason) for place, reason in scan.rejected]
        whole.absorb(replace(scan, rejected=places))
    return whole


def _renumbered(scan: Scan, classes: list[str]) -> Array:
    labels = np.full(len(scan.keys), NO_LABEL) if scan.labels is None else scan.labels
    return np.array([*map(classes.index, scan.classes), NO_LABEL])[labels]
