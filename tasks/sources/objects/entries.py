"""Key each image's annotations. They stay in their files until a task reads them again."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorprep.errors import counted, some
from tensorprep.storage.keys import as_keys, content_key
from tensorprep.tasks.codecs.objects.annotation import Annotation, Parsed
from tensorprep.tasks.codecs.objects.codec import ObjectsCodec
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.remarks import Remarks
from tensorprep.tasks.core.samples import Read, pick
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.part_rows import PartRows
from tensorprep.tasks.sources.base.scan import Scan

Parse: TypeAlias = Callable[[str], Parsed]  # of a path; another process can call it

NO_SUCH_IMAGE = "annotations of no image"


class Entry(NamedTuple):
    """Where one image's annotations lie, their key, and all about them but their sample."""

    file: File | None
    number: int  # within the file
    key: bytes
    about: Annotation


# For an image that needs no file to show nothing. Each file's samples end with this one.
NO_OBJECTS = Entry(None, -1, content_key(Annotation().sample.encode()), Annotation())


class Entries(Remarks):
    """The annotations in some files, with what those files say of the whole set."""

    def __init__(self, files: Sequence[File], parse: Parse, cache: PartCache) -> None:
        super().__init__()
        self._opener = partial(_samples, parse)
        self.by_file: dict[File, list[Entry]] = {}
        self.classes: list[str] = []  # those that the files list
        self.splits: dict[str, int] = {}  # by folder or list, if a file states them
        self.schema: dict[str, bool] = {}
        self.evidence = Counter[str]()
        facts = cache.read(partial(_keyed, parse), files)
        for file, (keyed, told) in zip(files, facts, strict=True):
            self.by_file[file] = [
                Entry(file, at, key, Annotation(*about)) for at, (key, about) in enumerate(keyed)
            ]
            self.absorb(parsed := Parsed(**told))
            self.classes += parsed.classes
            self.evidence.update(parsed.evidence)

    def scan(self, rows: dict[str, Entry]) -> Scan:
        """Return the field of objects for the rows that have these entries."""
        entries, numbers = [*rows.values()], {file: at for at, file in enumerate(self.by_file)}
        read = PartRows(
            [(self._opener, file.path) for file in self.by_file],
            np.array([numbers[entry.file] if entry.file else 0 for entry in entries], np.int64),
            np.array([entry.number for entry in entries], np.int64),
            as_keys(entry.key for entry in entries),
        )
        scan = Scan(ObjectsCodec.name, [*rows], read.keys, read, schema=self.schema)
        scan.extents = np.array([entry.about.extent for entry in entries], float).reshape(-1, 6)
        scan.absorb(self)
        counts = _tally(scan, {name: entry.about for name, entry in rows.items()})
        are_numbers = all(name.isdecimal() and len(name) < 6 for name in counts)
        found = sorted(counts, key=int if are_numbers else str)
        scan.classes = [*dict.fromkeys([*self.classes, *found])]
        return scan


def _tally(remarks: Remarks, rows: dict[str, Annotation]) -> Counter[str]:
    """Tell what the rows hold and what they lack, and return the number of objects by class."""
    counts = Counter[str]()
    for about in rows.values():
        counts.update(about.counts)
        for kind, count in [("boxes of no area", about.flat), *about.skipped.items()]:
            remarks.skip(kind, count)
    common = some((f"{name} {count:,}" for name, count in counts.most_common()), 8)
    remarks.notes.append(f"There are {counted(counts.total(), 'object')}{common and ': '}{common}.")
    if empty := sum(not about.counts for about in rows.values()):
        remarks.notes.append(f"Without any object: {counted(empty, 'row')}.")
    if flat := {name: about.flat for name, about in rows.items() if about.flat}:
        remarks.notes.append(
            f"Boxes of no area are dropped: {sum(flat.values()):,}, in {some(flat, 3)}."
        )
    return counts


def _keyed(parse: Parse, path: str) -> tuple[list[Any], dict[str, Any]]:
    """Return as plain values each annotation's key and all but its sample, and the rest."""
    told = {name: value for name, value in vars(parse(path)).items() if value}
    keyed = [
        (content_key(each.sample.encode()), tuple(each._replace(sample="")))
        for each in told.pop("annotations", ())
    ]
    return keyed, told


def _samples(parse: Parse, path: str) -> Read:
    return partial(pick, [each.sample for each in [*parse(path).annotations, Annotation()]])
