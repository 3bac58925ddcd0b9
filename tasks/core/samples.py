"""A row's raw sample: how it is keyed, and how a task in any process reads it."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, TypeAlias, cast

import numpy as np

from tensorprep.errors import Reject, SourceChangedError, explained
from tensorprep.storage.backend.files import Stamp
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, is_url
from tensorprep.storage.format.ids import Ids
from tensorprep.storage.index.memo import hash_content
from tensorprep.storage.keys import (
    Array,
    Keys,
    Positions,
    as_keys,
    canonical,
    content_key,
    row_keys,
)
from tensorprep.tasks.core.files.opening import (
    content_stamp,
    file_key,
    open_file,
    read_file,
    status_of,
)

_HELD_BYTES = 2**17
# Clips that need no second hash. A long recording may be opened for each of a thousand parts.
_vouched: set[tuple["Clip", Stamp]] = set()
_MOST_VOUCHED = 2**14


class Keyed:
    """A sample that knows the key of its content without reading that."""

    key: bytes


@dataclass(frozen=True)
class Clip(Keyed):
    """A file that is decoded as a stream. Whoever reads other content than its key's fails."""

    path: str
    key: bytes
    size: int
    seconds: float = 0  # as its header states them, if it does

    @classmethod
    def at(cls, path: str) -> "Clip":
        with explained(f"read {path}"):
            return cls(path, file_key(path), status_of(path).st_size)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.size <= _HELD_BYTES:  # a library's many small reads cost more than decoding
            self._require(content_key(content := _read(self.path)))
            yield io.BytesIO(content)
            return
        with explained(f"read {self.path}"):
            try:
                seen, file = content_stamp(self.path), open_file(self.path)
            except FileNotFoundError:
                raise SourceChangedError(f"{self.path} was removed during the run.") from None
            with file:
                try:
                    yield file
                except Reject:
                    self._require_unchanged(file, seen)
                    raise
                self._require_unchanged(file, seen)

    def _require_unchanged(self, file: IO[bytes], seen: Stamp | None) -> None:
        """Hash the file, unless that was done under the stamp that was `seen` before opening it."""
        if seen and (self, seen) in _vouched and content_stamp(self.path) == seen:
            return
        file.seek(0, os.SEEK_END)  # empties its buffer, which a library's own reads go past
        file.seek(0)
        self._require(hash_content(file))
        if seen:
            if len(_vouched) >= _MOST_VOUCHED:
                _vouched.clear()
            _vouched.add((self, seen))

    def _require(self, key: bytes) -> None:
        if key != self.key:
            raise SourceChangedError(f"{self.path} was changed during the run.")


@dataclass(frozen=True)
class Clips:
    """Reads rows whose samples are clips, or are made of clips."""

    clips: Sequence[Any]

    def of(self, positions: Positions) -> "Clips":
        return Clips(self(positions))

    def __call__(self, positions: Positions) -> list[Clip]:
        return [self.clips[position] for position in positions]


@contextmanager
def opened(sample: Clip | bytes) -> Iterator[IO[bytes]]:
    with sample.open() if isinstance(sample, Clip) else io.BytesIO(sample) as file:
        yield file


@dataclass(frozen=True)
class Amended:
    """A sample with what the rest of its source says about it, such as the part that is meant."""

    sample: Any
    amendment: dict[str, Any]  # JSON, which its codec reads


Samples: TypeAlias = list[bytes] | list[str] | list[Clip] | list[Amended] | Array
# Gives the samples at some positions. One that another process can call has a method `of`.
Read: TypeAlias = Callable[[Positions], Samples]


@dataclass(frozen=True)
class AmendedRead:
    """Reads rows, and adds their amendments to those that have any."""

    read: Read
    amendments: dict[int, dict[str, Any]]  # by row

    def __call__(self, rows: Positions) -> Samples:
        pairs = zip(self.read(rows), map(self.amendments.get, rows.tolist()), strict=True)
        return cast(Samples, [Amended(sample, how) if how else sample for sample, how in pairs])

    def of(self, rows: Positions) -> "AmendedRead":
        places = enumerate(rows.tolist())
        kept = {at: self.amendments[row] for at, row in places if row in self.amendments}
        return AmendedRead(detached(self.read, rows), kept)


@dataclass(frozen=True)
class SomeRows:
    """Reads the rows that have been kept of others."""

    read: Read
    kept: Positions

    def __call__(self, rows: Positions) -> Samples:
        return self.read(self.kept[rows])

    def of(self, rows: Positions) -> Read:
        return detached(self.read, self.kept[rows])


def detached(read: Read, rows: Positions) -> Read:
    """Return a way to read these rows in another process: by their files, or else from a copy."""
    if hasattr(read, "of"):
        return cast(Read, read.of(rows))
    return partial(pick, read(rows))


def pick(samples: Any, rows: Positions) -> Samples:
    return samples[rows] if isinstance(samples, np.ndarray) else [samples[row] for row in rows]


def sample_keys(samples: Samples) -> Keys:
    if isinstance(samples, np.ndarray):
        return row_keys(samples, [samples.dtype.name, samples.shape[1:]])
    return as_keys(map(_sample_key, samples))


def amended_key(key: bytes, amendment: dict[str, Any]) -> bytes:
    return content_key(key + canonical(amendment))


def _sample_key(sample: str | bytes | Clip | Amended) -> bytes:
    if isinstance(sample, Amended):
        return amended_key(_sample_key(sample.sample), sample.amendment)
    if isinstance(sample, Keyed):
        return sample.key
    return content_key(sample.encode() if isinstance(sample, str) else sample)


def unwrapped(sample: Any) -> tuple[Any, dict[str, Any]]:
    """Return a sample as its file has it, and all its amendments as one, which may be empty."""
    if not isinstance(sample, Amended):
        return sample, {}
    plain, earlier = unwrapped(sample.sample)
    return plain, earlier | sample.amendment


@dataclass(frozen=True)
class FileBytes:
    """Reads rows whose samples are the contents of files."""

    paths: Sequence[str]

    def of(self, positions: Positions) -> "FileBytes":
        paths = self.paths
        return FileBytes(paths.take(positions) if isinstance(paths, Ids) else self._at(positions))

    def _at(self, positions: Positions) -> list[str]:
        paths = self.paths
        return paths.at(positions) if isinstance(paths, Ids) else [paths[at] for at in positions]

    def __call__(self, positions: Positions) -> list[bytes]:
        paths = self._at(positions)
        if len(paths) < 2 or not is_url(paths[0]):
            return [*map(_read, paths)]
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            return list(pool.map(_read, paths))


def _read(path: str) -> bytes:
    with explained(f"read {path}"):
        try:
            return read_file(path)
        except FileNotFoundError:
            raise SourceChangedError(f"{path} was removed during the run.") from None
