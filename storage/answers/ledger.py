"""Read and write one external step's answers. They are artifacts that gc leaves alone."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tensorprep.storage.backend.scratch import spans
from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.format.artifact import ANSWERS
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.index.traces import traced_key
from tensorprep.storage.joins import contains, find, firsts
from tensorprep.storage.keys import KEY, Array, Keys, Positions, as_keys, as_lines
from tensorprep.storage.reader import StoredRows
from tensorprep.storage.store import Store
from tensorprep.storage.writer import Origin, RowWriter

_KEYS = ("question", "row", "step")
_ROWS_AT_ONCE = 2**12
_FEW_FILES = 8
_SMALL_BYTES = 2**20
_BYTES_AT_ONCE = 2**22


class Answer(NamedTuple):
    """What a service gave for one question."""

    question: bytes  # a hash of the values that the step was given
    row: bytes  # the key of the first row that asked it
    step: bytes  # the key that the step had then
    files: str  # the trace of the files that the call read
    form: str  # says what `content` holds
    content: bytes

    @property
    def key(self) -> bytes:
        return traced_key(self.question, self.files)


class Ledger:
    """The answers under one key, as they were when this object was made. Each has a position."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self.key = store, key
        entries = store.catalog.sound(ANSWERS, key, "rows")
        keys = np.concatenate([as_keys([]), *map(store.catalog.keys, entries)])
        self.keys: Keys = keys[firsts(keys)]
        self._readers: dict[str | None, StoredRows] = {}
        fitting = _BYTES_AT_ONCE * len(keys) // (sum(entry.size for entry in entries) or 1)
        self.rows_at_once = min(fitting + 1, _ROWS_AT_ONCE)  # whole answers, to hold in memory

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def questions(self) -> Keys:
        return self._all_keys("question")

    @cached_property
    def rows(self) -> Keys:
        return self._all_keys("row")

    @cached_property
    def steps(self) -> Keys:
        return self._all_keys("step")

    @cached_property
    def times(self) -> Array:
        """When each answer arrived, in seconds since 1970."""
        return np.concatenate([np.empty(0), *self._pages("time")])

    @cached_property
    def forms(self) -> set[str]:
        return set[str]().union(*self._pages("form"))

    def current(self, among: Array, holds: Callable[[str], bool]) -> Positions:
        """Return the positions of the marked answers whose trace still `holds`, oldest first."""
        is_current, traced = among.copy(), np.flatnonzero(among & (self.keys != self.questions))
        for part in in_parts(traced):
            is_current[part] = [*map(holds, self._read("files", part))]
        found = np.flatnonzero(is_current)
        return found[np.argsort(self.times[found], kind="stable")]

    def find(self, questions: Keys, holds: Callable[[str], bool]) -> Positions:
        """Return the position of each question's answer, or -1."""
        current = self.current(contains(questions, self.questions), holds)
        return np.append(current, -1)[find(questions, self.questions[current])]

    def read(self, positions: Positions) -> list[Answer]:
        if not len(positions):
            return []
        found = self._read(None, positions)
        found |= {name: _as_keys(found[name]).tolist() for name in _KEYS}
        return [*map(Answer, *(found[name] for name in Answer._fields))]

    def _all_keys(self, name: str) -> Keys:
        return np.concatenate([as_keys([]), *map(_as_keys, self._pages(name))])

    def _pages(self, name: str) -> Iterator[Any]:
        return (self._read(name, part) for part in in_parts(np.arange(len(self))))

    def _read(self, name: str | None, positions: Positions) -> Any:
        if name not in self._readers:
            self._readers[name] = StoredRows(self._store, ANSWERS, self.key, self.keys, name)
        return self._readers[name].take_arrays(positions).values


class AnswerWriter:
    """Writes answers at once, and merges the many small files that this leaves.

    Only the holder of the key's turn may use one.
    """

    def __init__(self, store: Store, key: str, step: str, settings: dict[str, Any]) -> None:
        self._store, self._key = store, key
        about = {"name": step, "kind": ANSWERS, "key": key}
        self._origin = Origin(about, settings, description=f"The answers that '{step}' has got")

    def write(self, answers: Sequence[Answer]) -> list[Entry]:
        values: dict[str, Values] = {"time": np.full(len(answers), time.time())}
        for name, column in zip(Answer._fields, zip(*answers, strict=True), strict=True):
            values[name] = as_lines(as_keys(column)) if name in _KEYS else [*column]
        writer = RowWriter(self._store, self._origin, stored=[])
        writer.add(as_keys(answer.key for answer in answers), Batch(values))
        writer.flush()
        return writer.written

    def merge(self, entries: Sequence[Entry]) -> None:
        """Put the answers of the small files among these into fewer files."""
        small = [entry for entry in entries if entry.size < _SMALL_BYTES]
        parts = np.cumsum([entry.size for entry in small]) // _BYTES_AT_ONCE
        for part in np.unique(parts):
            self._join([*compress(small, parts == part)])

    def _join(self, entries: Sequence[Entry]) -> None:
        """Put some files' answers into one. The old files go only once that is written."""
        catalog, writer = self._store.catalog, RowWriter(self._store, self._origin, stored=[])
        keys = np.concatenate([as_keys([]), *map(catalog.keys, entries)])
        keys = keys[firsts(keys)]
        rows = StoredRows(self._store, ANSWERS, self._key, keys, likely=[*entries])
        writer.add(keys, rows.take_arrays(np.arange(len(keys))))
        writer.flush()
        for entry in entries:
            if entry.name not in (new.name for new in writer.written):
                catalog.remove(entry)

    def tidy(self) -> None:
        """Merge the small files, whoever left them."""
        entries = self._store.catalog.sound(ANSWERS, self._key, "rows")
        if sum(entry.size < _SMALL_BYTES for entry in entries) > _FEW_FILES:
            self.merge(entries)


def in_parts(positions: Positions, size: int = _ROWS_AT_ONCE) -> Iterator[Positions]:
    return filter(len, (positions[part] for part in spans(len(positions), size)))


def _as_keys(lines: Array) -> Keys:
    return lines.reshape(-1).view(KEY)
