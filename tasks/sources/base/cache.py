"""The one cache of a scan: what each part of a source holds, for as long as its stamp stays."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np

from tensorprep.errors import SourceChangedError, explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import Stamp, is_settled, stamp
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, is_url
from tensorprep.storage.format.ids import Counted, Texts, as_ids
from tensorprep.storage.format.labels import Tags
from tensorprep.storage.index.arrays import Recalled, forget, recall, remember
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import Array, Positions, digest
from tensorprep.storage.meta.table import Meta
from tensorprep.tasks.core.files.listing import File, Files, Status
from tensorprep.tasks.core.files.opening import file_key, member_status
from tensorprep.tasks.core.samples import Read, Samples, detached
from tensorprep.tasks.sources.base.part_rows import PartRows, described
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.version import __version__

# Raise it whenever the same files and settings would give other facts, or another scan.
_VERSION = 18
READERS = f"{_VERSION} {__version__}"  # an upgrade may parse a part in another way
_AT_ONCE = 1024
GONE: Final = ...  # a reader's fact for a file that was removed since the listing; never kept

Fact = TypeVar("Fact")
Bulk: TypeAlias = tuple[Any, dict[str, Array]]  # plain values, and arrays of any size


@dataclass(eq=False)
class UnreadParts(Exception):
    """Parts for tasks to read into the cache. A scan that cannot go on without them raises it."""

    reader: Callable[[str], Any]
    files: Files
    is_bulk: bool = False


@dataclass
class Delegation:
    """What the scans of one run leave to its tasks."""

    has_workers: bool  # which then read all parts that lie behind a URL
    may_guess: bool = True
    guessed: UnreadParts | None = None  # new files, whose rows the last scan has only guessed
    asked: set[str] = field(default_factory=set)  # a hash of each `UnreadParts` that was raised


class PartCache(ExitStack):
    """Calls readers on the files that are new to them, and remembers what they give.

    A reader is a module's function of a path, or a `partial` of one, and gives plain values.
    When the `with` block ends, the files that a reader was not asked about are forgotten.
    """

    def __init__(self, index: Index, spec: SourceSpec, tasks: Delegation | None = None) -> None:
        super().__init__()
        self.index, self.spec, self._tasks = index, spec, tasks
        self._group = ascii([spec.place, *spec.fields])
        self._memos: dict[str, FileMemo[Any]] = {}
        self._bulk_space, self._bulk_names = f"parts of {self._group}", set[str]()

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        if self._bulk_names and not failure[0]:
            unasked = {*self.index.names(self._bulk_space)} - self._bulk_names
            forget(self.index, self._bulk_space, unasked)
        self._memos, self._tasks = {}, None

    @property
    def name(self) -> str:
        """A name for what is known of this source's files, while their readers stay the same."""
        return f"{_VERSION} {self._group}"

    @property
    def has_guessed(self) -> bool:
        """Whether some facts were guesses, so that nothing may be concluded from them."""
        return bool(self._tasks and self._tasks.guessed)

    def read(
        self,
        reader: Callable[[str], Fact],
        files: Sequence[File],
        guess: Callable[[File], Fact] | None = None,
    ) -> Iterator[Fact]:
        """Yield the reader's fact for each file.

        In a run whose tasks will read them as they load them, new files get a `guess` instead.
        """
        memo, files = self._memo(reader), Files.of(files)
        guess = guess if self._tasks and self._tasks.may_guess else None
        if not guess:
            self._delegate(reader, files, lambda f: memo.known(f.path, stamp(f.status)))
        is_guessed = np.zeros(len(files), bool)
        for rows in scratch.spans(len(files), _AT_ONCE):
            page, due = files[rows], {}
            found = [memo.known(file.path, stamp(file.status)) for file in page]
            for at in (at for at, known in enumerate(found) if not known):
                # Asked first: the file may change while it is being read.
                if (settled := is_settled(page[at].status)) and guess:
                    found[at], is_guessed[rows.start + at] = (guess(page[at]),), True
                else:
                    due[at] = settled
            for at, fact in zip(due, read_parts(reader, [page[at] for at in due]), strict=True):
                found[at] = (fact,)
                if due[at] and fact is not GONE:
                    memo.learn(page[at].path, stamp(page[at].status), fact)
            if self._tasks and rows.stop == len(files) and is_guessed.any():
                self._tasks.guessed = UnreadParts(reader, files.take(np.flatnonzero(is_guessed)))
            yield from (known[0] for known in found if known)

    def read_bulk(self, reader: Callable[[str], Bulk], files: Sequence[File]) -> Iterator[Bulk]:
        """Yield what `read` would, for a reader that gives arrays too. Large ones are mapped."""
        index, space, topic = self.index, self._bulk_space, _bulk_topic(reader)
        self._bulk_names |= {f"{topic} {file.id}" for file in files}

        def known(file: File) -> tuple[Any, Recalled] | None:
            about, stored = recall(index, space, f"{topic} {file.id}")
            return (about[1], stored) if about and about[0] == _stamp_now(file) else None

        self._delegate(reader, Files.of(files), known, is_bulk=True)
        for file in files:
            if (found := known(file)) and (arrays := found[1].arrays()) is not None:
                yield found[0], arrays
                continue
            settled = is_settled(seen := _stamp_now(file))
            (fact,) = read_parts(reader, [file])
            if settled and seen == _stamp_now(file):
                remember(index, space, f"{topic} {file.id}", (seen, fact[0]), fact[1])
            yield fact

    def learn(self, parts: UnreadParts, file: File, fact: Any) -> None:
        """Remember what a task has read of a file, whose stamp had settled."""
        if fact is GONE:
            return
        if parts.is_bulk:
            name, about = f"{_bulk_topic(parts.reader)} {file.id}", (stamp(file.status), fact[0])
            remember(self.index, self._bulk_space, name, about, fact[1])
        else:
            self._memo(parts.reader, adds=True).learn(file.path, stamp(file.status), fact)

    def scans(self, read: Callable[[str], Scan], files: Sequence[File]) -> list[Scan]:
        """Return the rows of each part, whose samples are read again by whoever needs them."""
        found = self.read_bulk(partial(_packed_scan, read), files)
        scans = [_unpacked(*packed) for packed in found]
        for file, scan in zip(files, scans, strict=True):
            scan.read = PartRows.of_all([(partial(_read_of, read), file.path)], [scan.keys])
        return scans

    def remembered(self, parts: Sequence[File], context: object, make: Callable[[], Scan]) -> Scan:
        """Return a scan that depends on the parts' content, and on plain values, its `context`.

        If it is known, the parts are not read until rows of them have to be loaded.
        """
        state = self._contents(parts), context
        if known := self.recalled("parts", state):
            return replace(known, read=_Rescanned(self, make, known))
        scan = make()
        if self._contents(parts) != state[0]:
            raise SourceChangedError(f"{self.spec.place} was changed while it was being read.")
        if scan.is_self_contained:
            self.remember("parts", state, scan)
        return scan

    def remember(self, known_by: str, state: object, scan: Scan) -> None:
        """Keep all of a scan but its `read`, for as long as the `state` stays."""
        values, arrays = _packed(scan)
        remember(self.index, "scans", self._request(known_by), (state, values), arrays)

    def recalled(self, known_by: str, state: object) -> Scan | None:
        """Return the scan that was remembered with this state, without a `read`."""
        about, stored = recall(self.index, "scans", self._request(known_by))
        if not about or about[0] != state or (arrays := stored.arrays()) is None:
            return None
        return _unpacked(about[1], arrays)

    def _request(self, known_by: str) -> str:
        settings = ascii([self.spec.model_dump(), self.spec.asked])
        return digest([_VERSION, __version__, known_by, settings])

    def _contents(self, parts: Sequence[File]) -> list[tuple[str, object]]:
        """Return each part's id with its hash or, behind a URL, with its stamp."""
        memo = self._memo(file_key)
        with explained(f"read {self.spec.place}"):
            stamps = ((part, _stamp_now(part)) for part in parts)
            return [(p.id, s if is_url(p.path) else memo(p.path, Status(*s))) for p, s in stamps]

    def _memo(self, reader: Callable[[str], Fact], *, adds: bool = False) -> FileMemo[Fact]:
        if (topic := _topic(reader)) not in self._memos:
            memo = FileMemo(self.index, topic, self._group, reader, adds=adds)
            self._memos[topic] = self.enter_context(memo)
        return self._memos[topic]

    def _delegate(
        self,
        reader: Callable[[str], Any],
        files: Files,
        is_known: Callable[[File], object],
        *,
        is_bulk: bool = False,
    ) -> None:
        """Leave new objects to the workers. Those that they could not read are tried here."""
        if not (self._tasks and self._tasks.has_workers and files and is_url(files[0].path)):
            return
        new = files.take(np.flatnonzero([not is_known(file) for file in files]))
        if new and (request := digest(_topic(reader), new.ids.joined())) not in self._tasks.asked:
            self._tasks.asked.add(request)
            raise UnreadParts(reader, new, is_bulk)


def read_parts(reader: Callable[[str], Fact], files: Sequence[File]) -> Iterator[Fact]:
    """Yield the reader's fact for each file. Small objects are fetched several at a time."""

    def read(path: str) -> Fact:
        with explained(f"read {path}"):
            return reader(path)

    paths = [file.path for file in files]
    largest = max((file.status.st_size for file in files), default=0)
    at_once = min(scratch.block_bytes() // (largest + 1), TRANSFERS_AT_ONCE, len(paths))
    if at_once < 2 or not is_url(paths[0]):
        yield from map(read, paths)
        return
    with ThreadPoolExecutor(at_once) as pool:
        for rows in scratch.spans(len(paths), at_once * at_once):
            yield from pool.map(read, paths[rows])


class _Rescanned:
    """Reads the rows of a remembered scan, by making that scan again when it is first asked."""

    def __init__(self, cache: PartCache, make: Callable[[], Scan], known: Scan) -> None:
        self._cache, self._make, self._known = cache, make, known
        self._lock = threading.Lock()

    def _read(self) -> Read:
        with self._lock:
            return self._fresh

    @cached_property
    def _fresh(self) -> Read:
        with self._cache:
            fresh = self._make()
        if not are_equal(fresh.keys, self._known.keys) or fresh.schema != self._known.schema:
            raise SourceChangedError("The source was changed during the run.")
        return fresh.read

    def __call__(self, rows: Positions) -> Samples:
        return self._read()(rows)

    def of(self, rows: Positions) -> Read:
        return detached(self._read(), rows)


def _topic(reader: object) -> str:
    return f"{_VERSION} {digest(described(reader))}"


def _bulk_topic(reader: object) -> str:
    """Name the release too, as whole scans do: an upgrade may parse a part in another way."""
    return f"{_topic(reader)} {__version__}"


def _stamp_now(file: File) -> Stamp:
    """Return the file's present stamp. A member's takes no look into its archive."""
    if is_url(file.path):
        return stamp(file.status)
    holder = next(path for path in (Path(file.path), *Path(file.path).parents) if path.exists())
    status = os.stat(file.path if holder.is_dir() else holder)
    return stamp(
        status if holder == Path(file.path) else member_status(status, file.status.st_size)
    )


def _read_of(read: Callable[[str], Scan], path: str) -> Read:
    return read(path).read


def _packed_scan(read: Callable[[str], Scan], path: str) -> Bulk:
    return _packed(read(path))


def _packed(scan: Scan) -> Bulk:
    values = {each.name: getattr(scan, each.name) for each in fields(scan) if each.name != "read"}
    if isinstance(ids := as_ids(scan.ids), Counted):
        values |= {"ids": (ids.prefixes, ids.lengths), "chosen": ids.chosen}
    else:
        values["ids"] = scratch.joined(map(ids.encoded, scratch.spans(len(ids))))
    if meta := scan.meta:
        values |= {"meta": (meta.types, meta.digest), "meta.content": meta.content}
    if isinstance(scan.labels, Tags):
        values |= {"labels": scan.labels.width} | scan.labels.arrays()
    arrays = {name: values.pop(name) for name in [*values] if isinstance(values[name], np.ndarray)}
    return values, arrays


def _unpacked(values: dict[str, Any], arrays: dict[str, Array]) -> Scan:
    values = values | arrays | {"read": None}
    if isinstance(width := values["labels"], int):
        values["labels"] = Tags.popped_from(values, width)
    if values["meta"]:
        values["meta"] = Meta(values.pop("meta.content"), *values["meta"])
    is_counted, ids = "chosen" in values, values.pop("ids")
    ids = Counted(ids[0], ids[1], values.pop("chosen")) if is_counted else Texts(ids)
    return Scan(ids=ids, **values)
