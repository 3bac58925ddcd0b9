"""Find rows in a step's artifacts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import Stamp
from tensorprep.storage.format import artifact
from tensorprep.storage.format.cuts import cut, marks_of
from tensorprep.storage.index.database import Index
from tensorprep.storage.joins import find, matches
from tensorprep.storage.keys import KEY_BYTES, Array, Keys, Positions, as_keys, digest, offsets_of

NOWHERE = -1
FEW_ROWS = 256
_PAGES_JOINED_AT_ONCE = 8


class Entry(NamedTuple):
    """What is remembered of an artifact. One that is gone stays known, to explain the loss."""

    name: str  # relative to the catalog's folder
    stamp: Stamp | None
    step_key: str = ""
    holds: artifact.Holds | Literal[""] = ""
    rows: int = 0
    first_key: bytes = b""
    layout: artifact.Layout | None = None
    has_non_finite: bool = False
    problem: str = ""
    few_keys: bytes = b""  # all its keys, if it has no more than FEW_ROWS

    @property
    def size(self) -> int:
        return self.stamp[0] if self.stamp else 0

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]


@dataclass(frozen=True)
class Located:
    """Where each of some wanted rows lies: in which artifact, and at which offset."""

    entries: list[Entry]
    pages: list[Array]  # each has runs of rows as three lines: their files, offsets and lengths

    @cached_property
    def files(self) -> Array:
        """For each row, the position in `entries` of the artifact that holds it."""
        return scratch.joined(np.repeat(runs[0], runs[2]) for runs in self.pages)

    @cached_property
    def offsets(self) -> Array:
        """For each row, its position in that artifact."""
        return scratch.joined(map(_offsets, self.pages))

    @property
    def is_missing(self) -> NDArray[np.bool_]:
        return np.concatenate([np.repeat(runs[0] == NOWHERE, runs[2]) for runs in self.pages])

    @property
    def is_whole(self) -> bool:
        return all(NOWHERE not in runs[0] for runs in self.pages)

    @property
    def used(self) -> list[Entry]:
        files = set().union(*(np.unique(runs[0]).tolist() for runs in self.pages))
        return [self.entries[file] for file in sorted(files - {NOWHERE})]

    @property
    def first(self) -> Entry:
        return self.entries[int(self.pages[0][0, 0])]

    def flags(self, of_rows: dict[int, Array]) -> NDArray[np.bool_]:
        """Return a flag for each located row, given the flags of the rows in some artifacts."""
        starts = offsets_of([1, *(len(flags) for flags in of_rows.values())])
        flags = np.concatenate([[False], *of_rows.values()])
        shifts = np.zeros(len(self.entries) + 1, np.int64)
        shifts[list(of_rows)] = starts[1:-1]
        shifted = (np.repeat(shifts[runs[0]], runs[2]) for runs in self.pages)
        pairs = zip(shifted, self.pages, strict=True)
        return np.concatenate(
            [flags[(shift + _offsets(runs)) * (shift > 0)] for shift, runs in pairs]
        )


def locate(
    entries: list[Entry], wanted: Keys, keys_of: Callable[[Entry], Keys], index: Index
) -> Located:
    """Find the wanted rows in a step's artifacts.

    The index remembers each page of keys that was found whole, so only new pages are joined.
    """
    # Largest first: where rows are held twice, readers then open the fewest files.
    entries = sorted(entries, key=lambda entry: -entry.rows)
    if not entries or len(cuts := cut(marks_of(wanted))) == 1:
        files, offsets = _join(entries, wanted, keys_of)
        return Located(entries, [_runs(files[p], offsets[p]) for p in scratch.spans(len(wanted))])
    space, names = pages_space(entries[0].step_key), [digest("page", wanted[rows]) for rows in cuts]
    known = index.some(space, names)
    near = _beside_new_pages(names, known)
    entries.sort(key=lambda entry: entry.name not in near)
    numbers = {entry.name: number for number, entry in enumerate(entries)}
    pages = {}
    for name, (held_in, content) in known.items():
        if all(map(numbers.__contains__, held_in)):
            pages[name] = runs = np.frombuffer(content, np.int32).reshape(3, -1).copy()
            runs[0] = np.array([*map(numbers.get, held_in)])[runs[0]]
    if new := {name: rows for name, rows in zip(names, cuts, strict=True) if name not in pages}:
        parts = (wanted[rows] for rows in new.values())
        rest = wanted if len(new) == len(cuts) else scratch.joined(parts)
        (files, offsets), start = _join(entries, rest, keys_of), 0
        for name, rows in new.items():
            span = slice(start, start := start + rows.stop - rows.start)
            pages[name] = _runs(files[span], offsets[span])
        whole = (name for name in new if NOWHERE not in pages[name][0])
        index.put(space, {name: _packed(pages[name], entries) for name in whole})
    return Located(entries, [pages[name] for name in names])


def _beside_new_pages(names: list[str], known: dict[str, tuple[list[str], bytes]]) -> set[str]:
    """Return the artifacts of the pages next to a new one, which are likely to hold its rows."""
    edges = (pair for pair in pairwise(names) if (pair[0] in known) != (pair[1] in known))
    return {file for pair in edges for name in pair if name in known for file in known[name][0]}


def pages_space(step_key: str) -> str:
    return f"pages/{step_key}"


def held_rows(
    entries: list[Entry], wanted: Keys, keys_of: Callable[[Entry], Keys]
) -> Iterator[tuple[Positions, Positions, Positions]]:
    """Yield, in parts, the wanted rows that are held: their positions, entries and offsets."""
    left, start = np.ones(len(wanted), bool), 0
    ends = offsets_of([entry.rows for entry in entries])
    enough = max(len(wanted), _PAGES_JOINED_AT_ONCE * scratch.page_rows())
    while start < len(entries) and left.any():
        group = entries[start : np.searchsorted(ends, ends[start] + enough)]
        starts, pile, open_rows = [], scratch.Pile(), scratch.where(left)
        for entry in group:
            starts.append(len(pile))
            pile.add(keys_of(entry))
        for found, places in matches(scratch.picked(wanted, open_rows), pile.array()):
            rows = open_rows[found]
            left[rows], files = False, np.searchsorted(starts, places, "right") - 1
            yield rows, start + files, places - np.array(starts)[files]
        start += len(group)


def _join(
    entries: list[Entry], wanted: Keys, keys_of: Callable[[Entry], Keys]
) -> tuple[Array, Array]:
    if not entries:
        return scratch.filled(len(wanted), NOWHERE), scratch.filled(len(wanted), 0)
    files, offsets = (scratch.empty((len(wanted),), np.int32) for _ in range(2))
    files[:], offsets[:] = NOWHERE, 0
    # An artifact's rows are mostly wanted in their own order, which its name then shows.
    large = {file: entry for file, entry in enumerate(entries) if not entry.few_keys}
    starts = find(as_keys(entry.first_key for entry in large.values()), wanted).tolist()
    for (file, entry), start in reversed(list(zip(large.items(), starts, strict=True))):
        rows = slice(start, start + entry.rows)
        if 0 <= start <= len(wanted) - entry.rows and _has_just(entry, wanted[rows]):
            files[rows], offsets[rows] = file, np.arange(entry.rows)
    # Each increment leaves a small artifact, so those are searched all at once.
    if len(large) < len(entries) and len(rest := scratch.where(files == NOWHERE)):
        keys = [entry.few_keys for entry in entries]
        firsts = offsets_of([*map(len, keys)]) // KEY_BYTES
        for found, places in matches(scratch.picked(wanted, rest), as_keys(keys)):
            in_files = np.searchsorted(firsts, places, "right") - 1
            files[rest[found]], offsets[rest[found]] = in_files, places - firsts[in_files]
    if large and len(rest := scratch.where(files == NOWHERE)):
        held = held_rows([*large.values()], scratch.picked(wanted, rest), keys_of)
        for found, in_large, places in held:
            files[rest[found]], offsets[rest[found]] = np.array([*large])[in_large], places
    return files, offsets


def _has_just(entry: Entry, keys: Keys) -> bool:
    return entry.name.endswith(f"/{artifact.rows_name(entry.step_key, keys)}.pt")


def _runs(files: Array, offsets: Array) -> Array:
    is_start = np.ones(len(files), bool)
    is_start[1:] = (np.diff(files) != 0) | ((np.diff(offsets) != 1) & (files[1:] != NOWHERE))
    starts = np.flatnonzero(is_start)
    return np.array([files[starts], offsets[starts], np.diff(starts, append=len(files))], np.int32)


def _offsets(runs: Array) -> Array:
    starts = np.cumsum(runs[2], dtype=np.int32) - runs[2]
    return np.asarray(
        np.repeat(runs[1] - starts, runs[2]) + np.arange(runs[2].sum(), dtype=np.int32)
    )


def _packed(runs: Array, entries: list[Entry]) -> tuple[list[str], bytes]:
    files, numbers = np.unique(runs[0], return_inverse=True)
    return [entries[file].name for file in files], np.array(
        [numbers, *runs[1:]], np.int32
    ).tobytes()
