"""The ids of any number of rows. They are Python strings only a page at a time."""

import zlib
from abc import abstractmethod
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.backend import scratch
from tensorprep.storage.keys import Array, Keys, Positions, offsets_of, runs_at, text_keys

_FEW_IDS = 2048


class Ids(Sequence[str]):
    """A sequence of row ids. Each subclass holds them compactly in its own way."""

    @abstractmethod
    def at(self, positions: Positions) -> list[str]: ...

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.at(np.arange(*index.indices(len(self))))
        return self.at(np.array([range(len(self))[index]]))[0]

    def __iter__(self) -> Iterator[str]:
        return (name for page in self._pages() for name in page)

    def take(self, positions: Positions) -> "Ids":
        return Texts(scratch.by_page(lambda rows: encoded(self.at(rows)), positions))

    def encoded(self, rows: slice) -> Array:
        """Return those rows' ids as UTF-8, with a NUL after each."""
        return encoded(self[rows])

    def joined(self) -> Array:
        """Return all ids as UTF-8, with a NUL between each two."""
        return scratch.joined(map(self.encoded, scratch.spans(len(self))))[:-1]

    def keys(self) -> Keys:
        """Return a hash of each id."""
        return scratch.joined(map(text_keys, self._pages()))

    def among(self, names: Container[str]) -> NDArray[np.bool_]:
        return np.fromiter(map(names.__contains__, self), bool, len(self))

    def position(self, name: str) -> int:
        """Return the position of the row with that id, or -1 if there is none."""
        codes, order = self._sorted_codes
        code = np.uint32(zlib.crc32(name.encode(errors="replace")))
        rows = order[codes.searchsorted(code) : codes.searchsorted(code, "right")].tolist()
        return max((row for row in rows if self[row] == name), default=-1)

    def _pages(self) -> Iterator[list[str]]:
        return (self[rows] for rows in scratch.spans(len(self)))

    @cached_property
    def _sorted_codes(self) -> tuple[Array, Positions]:
        codes = np.fromiter(map(zlib.crc32, map(str.encode, self)), np.uint32, len(self))
        return codes[order := np.argsort(codes)], order


@dataclass(frozen=True, eq=False)
class Texts(Ids):
    """Ids that are arbitrary texts, held in one array of bytes."""

    content: Array  # as `encoded` gives it

    def __len__(self) -> int:
        return len(self._starts) - 1

    def at(self, positions: Positions) -> list[str]:
        if scratch.is_run(positions):
            content = self.encoded(slice(positions[0], positions[-1] + 1))
            return content[:-1].tobytes().decode().split("\0")
        view, starts = self.content.data, self._starts
        places = zip(starts[positions].tolist(), starts[positions + 1].tolist(), strict=True)
        return [str(view[start : end - 1], "utf-8") for start, end in places]

    def take(self, positions: Positions) -> "Texts":
        return Texts(scratch.by_page(lambda at: self.content[runs_at(self._starts, at)], positions))

    def encoded(self, rows: slice) -> Array:
        return self.content[self._starts[rows.start] : self._starts[rows.stop]]

    def joined(self) -> Array:
        return self.content[:-1]

    @cached_property
    def _starts(self) -> Positions:
        starts = scratch.Pile(np.zeros(1, np.int64))
        for part in scratch.spans(len(self.content), scratch.block_bytes()):
            starts.add(np.flatnonzero(self.content[part] == 0) + part.start + 1)
        return starts.array()


@dataclass(frozen=True, eq=False)
class Counted(Ids):
    """Ids that are positions: the prefix of a source's part, and the row's number in that part."""

    prefixes: list[str]
    lengths: list[int]
    chosen: Positions | None = None  # among the rows of all parts, unless it has them all

    def __len__(self) -> int:
        return int(self._starts[-1]) if self.chosen is None else len(self.chosen)

    def at(self, positions: Positions) -> list[str]:
        parts, numbers = self._numbers(positions)
        places = zip(parts.tolist(), numbers.tolist(), strict=True)
        return [f"{self.prefixes[part]}{number}" for part, number in places]

    def take(self, positions: Positions) -> "Counted":
        return replace(self, chosen=self.in_source(positions))

    def in_source(self, positions: Positions) -> Positions:
        return positions if self.chosen is None else scratch.picked(self.chosen, positions)

    def encoded(self, rows: slice) -> Array:
        parts, numbers = self._numbers(np.arange(rows.start, rows.stop))
        if not len(parts) or np.ptp(parts) or len(str(numbers.min())) < len(str(numbers.max())):
            if len(parts) <= _FEW_IDS:
                return super().encoded(rows)
            halves = pairwise([rows.start, (rows.start + rows.stop) // 2, rows.stop])
            return np.concatenate([self.encoded(slice(*half)) for half in halves])
        line = np.frombuffer(f"{self[rows.start]}\0".encode(), np.uint8)
        lines = np.tile(line, (len(numbers), 1))
        for place in range(len(str(numbers[0]))):
            rest = numbers // 10
            lines[:, -2 - place], numbers = numbers - rest * 10 + ord("0"), rest
        return lines.ravel()

    def position(self, name: str) -> int:
        if len(self.prefixes) > 1 or self.chosen is not None:
            return super().position(name)
        digits = name.removeprefix(self.prefixes[0])
        row = int(digits) if digits.isdecimal() and len(digits) < 20 else len(self)
        return row if row < len(self) and self[row] == name else -1

    def _numbers(self, positions: Positions) -> tuple[Positions, Positions]:
        rows = self.in_source(positions)
        if len(self.lengths) == 1:
            return np.zeros(len(rows), np.int64), rows
        parts = np.searchsorted(self._starts, rows, "right") - 1
        return parts, rows - self._starts[parts]

    @cached_property
    def _starts(self) -> Positions:
        return offsets_of(self.lengths)


@dataclass(frozen=True, eq=False)
class ChildIds(Ids):
    """The ids of children, such as `a.wav#3`: the parent's id and the child's number."""

    parents: Ids
    rows: Positions
    numbers: Positions

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, positions: Positions) -> list[str]:
        parents, numbers = self.parents.at(self.rows[positions]), self.numbers[positions].tolist()
        return [f"{parent}#{number}" for parent, number in zip(parents, numbers, strict=True)]


def as_ids(names: Iterable[str]) -> Ids:
    if isinstance(names, Ids):
        return names
    pile, rest = scratch.Pile(encoded([])), iter(names)
    while page := list(islice(rest, scratch.page_rows())):
        pile.add(encoded(page))
    return Texts(pile.array())


def encoded(names: Sequence[str]) -> Array:
    return np.frombuffer("\0".join([*names, ""]).encode(), np.uint8)
