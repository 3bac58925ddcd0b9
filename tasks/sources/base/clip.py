"""Samples that stay on disk while they are decoded, since one may be larger than memory."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO

from tensorprep.errors import Reject, SourceChangedError, explained
from tensorprep.storage.backend.files import Stamp, is_settled, stamp
from tensorprep.storage.index.memo import hash_content
from tensorprep.storage.keys import Positions, content_key
from tensorprep.tasks.sources.archives.opening import open_file, status_of

_HELD_BYTES = 2**17
# Clips that need no second hash. A long recording may be opened for each of a thousand parts.
_vouched: set[tuple["Clip", Stamp]] = set()
_MOST_VOUCHED = 2**14


@dataclass(frozen=True)
class Clip:
    """It vouches for its key: whoever has read another content gets an error."""

    path: str
    key: bytes
    size: int
    in_memory: bytes | None = None  # for a process that cannot reach the file

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.in_memory is not None:
            yield io.BytesIO(self.in_memory)
            return
        with explained(f"read {self.path}"):
            try:
                seen = found if is_settled(found := stamp(status_of(self.path))) else None
                file = open_file(self.path)
            except FileNotFoundError:
                raise SourceChangedError(f"{self.path} was removed during the run.") from None
            with file:
                if self.size <= _HELD_BYTES:  # a library's many small reads cost more than decoding
                    self._require(content_key(content := file.read(self.size + 1)))
                    yield io.BytesIO(content)
                    return
                try:
                    yield file
                except Reject:
                    self._require_unchanged(file, seen)
                    raise
                self._require_unchanged(file, seen)

    def held(self) -> "Clip":
        """The same clip, with its content in memory."""
        with self.open() as file:
            return replace(self, in_memory=file.read())

    def _require_unchanged(self, file: IO[bytes], seen: Stamp | None) -> None:
        """`seen` is its stamp from before it was opened, if any write must change that."""
        if seen and (self, seen) in _vouched and stamp(status_of(self.path)) == seen:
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
    """A scan's `read`."""

    clips: Sequence[Clip]

    def of(self, positions: Positions) -> "Clips":
        return Clips(self(positions))

    def __call__(self, positions: Positions) -> list[Clip]:
        return [self.clips[position] for position in positions]


@contextmanager
def opened(sample: Clip | bytes) -> Iterator[IO[bytes]]:
    with sample.open() if isinstance(sample, Clip) else io.BytesIO(sample) as file:
        yield file
