"""Key each image's annotations, and read them again only when a task asks."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tensorprep.errors import SourceChangedError, UsageError, counted, some
from tensorprep.storage.keys import Positions, as_keys, content_key
from tensorprep.tasks.codecs.objects.annotation import Annotation, Parsed
from tensorprep.tasks.codecs.objects.codec import ObjectsCodec
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan

_FILES_KEPT = 4


class Entry(NamedTuple):
    """An `Annotation`, with a key in place of its sample."""

    file: File | None
    number: int
    image: str
    key: bytes
    counts: dict[str, int]
    flat: int
    problem: str | None
    extent: tuple[float, ...]


NO_OBJECTS = Entry(None, 0, "", content_key(Annotation().sample.encode()), *Annotation()[2:])


class Entries:
    """The annotations in some files, by file. `parse` is a reader, as the cache takes them."""

    def __init__(
        self,
        files: list[File],
        parse: Callable[[str], Parsed],
        cache: PartCache,
    ) -> None:
        self._parse, self._lock = lru_cache(_FILES_KEPT)(parse), threading.Lock()
        self.by_file: dict[File, list[Entry]] = {}
        self.classes: list[str] = []  # those that the files list
        self.evidence, self.notes, self._warnings = Counter[str](), list[str](), list[str]()
        for file, facts in zip(files, cache.read(partial(_examine, parse), files), strict=True):
            entries, classes, warnings, notes, evidence = facts
            self.by_file[file] = [Entry(file, at, *own) for at, own in enumerate(entries)]
            self.classes += classes
            self._warnings += warnings
            self.notes += notes
            self.evidence.update(evidence)

    def scan(self, ids: Sequence[str], entries: Sequence[Entry]) -> Scan:
        def read(rows: Positions) -> list[str]:
            with self._lock:
                return [self._sample(entries[row]) for row in rows]

        scan = Scan(ObjectsCodec.name, ids, as_keys(entry.key for entry in entries), read)
        scan.extents = np.array([entry.extent for entry in entries], float).reshape(-1, 6)
        scan.notes, counts = [*self.notes], Counter[str]()
        for entry in entries:
            counts.update(entry.counts)
        are_numbers = all(name.isdecimal() and len(name) < 6 for name in counts)
        found = sorted(counts, key=int if are_numbers else str)
        scan.classes, scan.warnings = list(dict.fromkeys(self.classes or found)), self._warnings
        common = some((f"{name} {count:,}" for name, count in counts.most_common()), 8)
        scan.notes.append(
            f"There are {counted(counts.total(), 'object')}{common and ': '}{common}."
        )
        if empty := sum(not entry.counts for entry in entries):
            scan.notes.append(f"No object is in {counted(empty, 'row')}.")
        if flat := {
            name: entry.flat for name, entry in zip(ids, entries, strict=True) if entry.flat
        }:
            scan.notes.append(
                f"Boxes of no area are dropped: {sum(flat.values()):,}, in {some(flat, 3)}."
            )
        return scan

    def _sample(self, entry: Entry) -> str:
        if entry.file is None:
            return Annotation().sample
        try:
            return self._parse(entry.file.path).annotations[entry.number].sample
        except (IndexError, UsageError):
            raise SourceChangedError(f"{entry.file.path} was changed during the run.") from None


def _examine(parse: Callable[[str], Parsed], path: str) -> tuple[Any, ...]:
    parsed = parse(path)
    entries = [
        (own.image, content_key(own.sample.encode()), *own[2:]) for own in parsed.annotations
    ]
    return entries, parsed.classes, parsed.warnings, parsed.notes, parsed.evidence
