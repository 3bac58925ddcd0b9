"""Remember facts about files, such as their hashes, for as long as they are unchanged."""

import marshal
import os
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import IO, Any, Generic, Self, TypeVar

from blake3 import blake3

from tensorprep.errors import explained
from tensorprep.storage.backend.files import Stamp, is_settled, stamp
from tensorprep.storage.backend.scratch import page_rows, spans
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import KEY_BYTES, content_key

Fact = TypeVar("Fact")
_SHARE_OF_A_PAGE, _PAGES_AT_ONCE = 16, 64


class FileMemo(Generic[Fact]):
    """`examine(path)` for many files. When the block ends, the pages that changed are saved.

    Files that were not asked about are then forgotten, unless the block fails or only `adds`.
    """

    def __init__(
        self,
        index: Index,
        topic: str,
        group: Path | str,
        examine: Callable[[str], Fact],
        *,
        adds: bool = False,
    ) -> None:
        self._index, self._examine, self._adds = index, examine, adds
        self._space = f"{topic} of {str(group)!a}"
        self._unasked: dict[bytes, bytes] = {}  # marshalled, by a hash of the path and the stamp
        self._stored = index.names(self._space)
        for some in spans(len(self._stored), _PAGES_AT_ONCE):
            for page in index.some(self._space, self._stored[some]).values():
                self._unasked |= page
        self._asked: dict[bytes, bytes] = {}
        self._new: list[bytes] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure or self._adds:
            self._asked, self._unasked = self._unasked | self._asked, {}
        if not (self._new or self._unasked):
            return
        count = 1 << (len(self._asked) // max(page_rows() // _SHARE_OF_A_PAGE, 1)).bit_length()
        names = [f"{number}/{count}" for number in range(count)]
        changed = {int.from_bytes(key[:4]) % count for key in chain(self._new, self._unasked)}
        pages: dict[int, dict[bytes, bytes]] = {
            number: {} for number in (changed if {*names} == {*self._stored} else range(count))
        }
        for key, fact in self._asked.items():
            if (page := pages.get(int.from_bytes(key[:4]) % count)) is not None:
                page[key] = fact
        self._index.put(self._space, {names[number]: page for number, page in pages.items()})
        self._index.forget(self._space, {*self._stored} - {*names})

    def __call__(self, path: str, status: Any = None) -> Fact:
        seen = stamp(status or os.stat(path))
        if known := self.known(path, seen):
            return known[0]
        settled = is_settled(seen)  # asked first: the file may change while it is being read
        fact = self._examine(path)
        if settled:
            self.learn(path, seen, fact)
        return fact

    def known(self, path: str, seen: Stamp) -> tuple[Fact] | None:
        if fact := self._unasked.pop(key := _key(path, seen), None):
            self._asked[key] = fact
        return (marshal.loads(fact),) if (fact := fact or self._asked.get(key)) else None

    def learn(self, path: str, seen: Stamp, fact: Any) -> None:
        """The stamp had settled before the file was read."""
        self._asked[key := _key(path, seen)] = marshal.dumps(fact)
        self._new.append(key)


def _key(path: str, seen: Stamp) -> bytes:
    return content_key(f"{seen} {path}".encode(errors="surrogatepass"))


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
