"""Remember facts about files, such as their hashes, for as long as they are unchanged."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Generic, TypeVar

from blake3 import blake3

from tensorprep.errors import explained
from tensorprep.storage.backend.files import Stamp, is_settled, stamp
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import KEY_BYTES

Fact = TypeVar("Fact")


class FileMemo(Generic[Fact]):
    """`examine(path)` for many files, saved as one entry of the index when the block ends."""

    def __init__(self, index: Index, topic: str, group: Path, examine: Callable[[str], Fact]):
        self._index, self._topic, self._examine = index, topic, examine
        self._group = ascii(str(group))
        self._old: dict[str, tuple[Stamp, Fact]] = index.get(topic, self._group) or {}
        self._new: dict[str, tuple[Stamp, Fact]] = {}

    def __enter__(self) -> "FileMemo[Fact]":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        entries = self._old | self._new if failure else self._new
        if entries != self._old:
            self._index.put(self._topic, {self._group: entries})

    def __call__(self, path: str, status: os.stat_result | None = None) -> Fact:
        seen = stamp(status or os.stat(path))
        old = self._old.get(path)
        if old and old[0] == seen:
            self._new[path] = old
            return old[1]
        settled = is_settled(seen)  # asked first: the file may change while it is being read
        fact = self._examine(path)
        if settled:
            self._new[path] = (seen, fact)
        return fact


def hash_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hash_content(file)


def hash_content(file: IO[bytes]) -> bytes:
    """`content_key` of a file's bytes, without holding them all."""
    hasher = blake3()
    while chunk := file.read(2**20):
        hasher.update(chunk)
    return hasher.digest(KEY_BYTES)


def file_digest(index: Index, path: Path) -> str:
    with explained(f"read {path}"), FileMemo(index, "hashes", path, hash_file) as memo:
        return memo(str(path)).hex()
