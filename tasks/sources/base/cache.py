"""The one cache of a scan: what each part of a source holds, for as long as its stamp stays."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np

from tensorprep.errors import SourceChangedError, UsageError, explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import Stamp, is_settled, stamp
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, is_url
from tensorprep.storage.format.ids import Counted, Texts, as_ids
from tensorprep.storage.index.arrays import forget, recall, remember
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import Array, Positions, digest
from tensorprep.tasks.core.files.listing import File, Files, Status
from tensorprep.tasks.core.files.opening import file_key, member_status
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.samples import Read, Samples, detached
from tensorprep.tasks.sources.base.part_rows import PartRows, described
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.version import __version__

# Raise it whenever the same files and settings would give other facts, or another scan.
_VERSION = 11
_AT_ONCE = 1024
GONE: Final = False  # a reader's fact for a file that was removed since the listing

Fact = TypeVar("Fact")
Bulk: TypeAlias = tuple[Any, dict[str, Array]]  # plain values, and arrays of any size
# Has other processes call `read_parts`, and gives its results in the order of the files.
Workers: TypeAlias = Callable[[Callable[[str], Any], Files], Iterable[Any]]


class PartCache(ExitStack):
    """Calls readers on the files that are new to them, and remembers what they give.

    A reader is a module's function of a path, or a `partial` of one, and gives plain values.
    When the `with` block ends, the files that a reader was not asked about are forgotten.
    """

    def __init__(
        self,
        index: Index,
        spec: SourceSpec,
        workers: Workers | None = None,
        unread: list[Files] | None = None,
    ) -> None:
        super().__init__()
        self.index, self.unread, self.spec, self._workers = index, unread, spec, workers
        self._group = ascii([spec.place, *spec.fields])
        self._memos: dict[str, FileMemo[Any]] = {}

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._memos, self._workers, self.unread = {}, None, None

    def memo(self, reader: Callable[[str], Fact], *, adds: bool = False) -> FileMemo[Fact]:
        """Return what is remembered of a reader. If it only `adds`, nothing is forgotten."""
        if (topic := _topic(reader)) not in self._memos:
            memo = FileMemo(self.index, topic, self._group, reader, adds=adds)
            self._memos[topic] = self.enter_context(memo)
        return self._memos[topic]

    def read(
        self,
        reader: Callable[[str], Fact],
        files: Sequence[File],
        guess: Callable[[File], Fact] | None = None,
    ) -> Iterator[Fact]:
        """Yield the reader's fact for each file.

        In a run whose tasks will read them, new files get a `guess` instead, and go into `unread`.
        """
        memo, files = self.memo(reader), Files.of(files)
        is_left = np.zeros(len(files), bool)
        guess = guess if self.unread is not None else None
        at_once = len(files) + 1 if self._is_for_workers(files) and not guess else _AT_ONCE
        for rows in scratch.spans(len(files), at_once):
            page, due = files[rows], {}
            found = [memo.known(file.path, stamp(file.status)) for file in page]
            for at in (at for at, known in enumerate(found) if not known):
                # Asked first: the file may change while it is being read.
                if (settled := is_settled(page[at].status)) and guess:
                    found[at], is_left[rows.start + at] = (guess(page[at]),), True
                else:
                    due[at] = settled
            for at, fact in zip(due, self._fresh(reader, [page[at] for at in due]), strict=True):
                found[at] = (fact,)
                if due[at] and fact is not GONE:
                    memo.learn(page[at].path, stamp(page[at].status), fact)
            if self.unread is not None and rows.stop >= len(files) and is_left.any():
                self.unread[:] = [files.take(np.flatnonzero(is_left))]
            yield from (known[0] for known in found if known)

    def read_bulk(self, reader: Callable[[str], Bulk], files: Sequence[File]) -> Iterator[Bulk]:
        """Yield what `read` would, for a reader that gives arrays too. Large ones are mapped."""
        index, topic = self.index, _topic(reader)
        space = f"{getattr(reader, 'func', reader).__qualname__} of {self._group}"
        forget(index, space, {*index.names(space)} - {file.id for file in files})
        states = {file: (_stamp_now(file), topic) for file in files}
        known = {f for f in files if (recall(index, space, f.id)[0] or [None])[0] == states[f]}
        settled = {file for file in files if is_settled(states[file][0])}
        fresh = self._fresh(reader, [file for file in files if file not in known])
        for file in files:
            about, stored = recall(index, space, file.id)
            is_known = file in known and about and about[0] == states[file]
            if is_known and (arrays := stored.arrays()) is not None:
                yield about[1], arrays
                continue
            about, arrays = next(self._fresh(reader, [file]) if file in known else fresh)
            if file in settled and _stamp_now(file) == states[file][0]:
                remember(index, space, file.id, (states[file], about), arrays)
            yield about, arrays

    def scans(self, read: Callable[[str], Scan], files: Sequence[File]) -> list[Scan]:
        """Return the rows of each part, whose samples are read again by whoever needs them."""
        found = self.read_bulk(partial(_packed_scan, read), files)
        scans = [_unpacked(*packed) for packed in found]
        for file, scan in zip(files, scans, strict=True):
            scan.read = PartRows.of_all([(partial(_read_of, read), file.path)], [scan.keys])
        return scans

    def remembered(self, parts: Sequence[File], listing: Listing, make: Callable[[], Scan]) -> Scan:
        """Return a scan that depends on the parts' content, and on the other files' names alone.

        If it is known, the parts are not read until rows of them have to be loaded.
        """
        state = self._contents(parts), digest("names", listing.files.ids.joined())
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
        return digest([_VERSION, __version__, known_by, ascii(self.spec.model_dump())])

    def _contents(self, parts: Sequence[File]) -> list[tuple[str, object]]:
        """Return each part's id with its hash or, behind a URL, with its stamp."""
        memo = self.memo(file_key)
        with explained(f"read {self.spec.place}"):
            stamps = ((part, _stamp_now(part)) for part in parts)
            return [(p.id, s if is_url(p.path) else memo(p.path, Status(*s))) for p, s in stamps]

    def _is_for_workers(self, files: Sequence[File]) -> bool:
        return bool(self._workers and files and is_url(files[0].path))

    def _fresh(self, reader: Callable[[str], Fact], files: list[File]) -> Iterator[Fact]:
        workers = self._workers if self._is_for_workers(files) else None
        for fact in (workers or read_parts)(reader, Files.of(files)) if files else ():
            if isinstance(fact, UsageError):
                raise fact
            yield fact


def read_parts(reader: Callable[[str], Fact], files: Files) -> Iterator[Fact | UsageError]:
    """Yield the reader's fact for each file, or its refusal, which the scan may yet get round."""

    def read(path: str) -> Fact | UsageError:
        try:
            with explained(f"read {path}"):
                return reader(path)
        except UsageError as error:
            return error

    if not is_url(files[0].path):
        yield from map(read, files.paths)
        return
    at_once = int(np.clip(scratch.block_bytes() // max(files.sizes.max(), 1), 1, TRANSFERS_AT_ONCE))
    with ThreadPoolExecutor(at_once) as pool:
        for some_files in scratch.spans(len(files), at_once * at_once):
            yield from pool.map(read, [file.path for file in files[some_files]])


class _Rescanned:
    """Reads the rows of a remembered scan, by making that scan again when it is first asked."""

    def __init__(self, cache: PartCache, make: Callable[[], Scan], known: Scan) -> None:
        self._cache, self._make, self._known = cache, make, known

    @cached_property
    def _read(self) -> Read:
        with self._cache:
            fresh = self._make()
        if not are_equal(fresh.keys, self._known.keys) or fresh.schema != self._known.schema:
            raise SourceChangedError("The source was changed during the run.")
        return fresh.read

    def __call__(self, rows: Positions) -> Samples:
        return self._read(rows)

    def of(self, rows: Positions) -> Read:
        return detached(self._read, rows)


def _topic(reader: object) -> str:
    return f"{_VERSION} {digest(described(reader))}"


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
    arrays = {name: values.pop(name) for name in [*values] if isinstance(values[name], np.ndarray)}
    return values, arrays


def _unpacked(values: dict[str, Any], arrays: dict[str, Array]) -> Scan:
    values = values | arrays | {"read": None}
    is_counted, ids = "chosen" in values, values.pop("ids")
    ids = Counted(ids[0], ids[1], values.pop("chosen")) if is_counted else Texts(ids)
    return Scan(ids=ids, **values)
