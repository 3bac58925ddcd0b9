"""Samples that stay on disk while they are decoded, since one may be larger than memory."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from tensorprep.errors import Reject, SourceChangedError, explained
from tensorprep.storage.index.memo import hash_content
from tensorprep.storage.keys import Positions, content_key
from tensorprep.tasks.sources.archives.opening import open_file

_HELD_BYTES = 2**17


@dataclass(frozen=True)
class Clip:
    """It vouches for its key: whoever has read another content gets an error."""

    path: str
    key: bytes
    size: int

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with explained(f"read {self.path}"):
            try:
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
                    self._require_unchanged(file)
                    raise
                self._require_unchanged(file)

    def content(self) -> bytes:
        with self.open() as file:
            return file.read()

    def _require_unchanged(self, file: IO[bytes]) -> None:
        file.seek(0, os.SEEK_END)  # empties its buffer, which a library's own reads go past
        file.seek(0)
        self._require(hash_content(file))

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
