"""Remember what each block of a source gave, so that a later scan makes only the new ones."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensorprep.storage.backend import scratch
from tensorprep.storage.index.arrays import kept_as_one, recall, remember
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Array

_SPACE = "blocks"
_Places: TypeAlias = dict[
    str, tuple[int, int, Any]
]  # by digest: its start, its end and its `about`


class Made(NamedTuple):
    """What one block gave."""

    array: Array
    about: Any = None  # plain values


class BlockMemo:
    """Lays the blocks' flat arrays end to end."""

    def __init__(self, index: Index, name: str, dtype: DTypeLike) -> None:
        self._index, self._name, self._new = index, name, scratch.Pile(np.empty(0, dtype))
        known, stored = recall(index, _SPACE, name)
        self._old = (known and stored.arrays()) or {}
        self._known: _Places = known if self._old else {}
        self._places: _Places = {}
        self._origins: list[tuple[bool, slice]] = []  # whether each block is old, and where it lies
        self._length = 0

    def __contains__(self, digest: str | None) -> bool:
        return digest in self._known

    def add(self, digest: str | None, made: Made | None) -> tuple[slice, Any]:
        """Take in the next block, and return its place and its `about`.

        A known block need not be `made`. Its digest must cover all that it depends on, and
        without one it is not remembered.
        """
        if made is None:
            start, end, about = self._known[digest or ""]
        else:
            start, end, about = len(self._new), len(self._new) + len(made.array), made.about
            self._new.add(made.array)
        self._origins.append((made is None, slice(start, end)))
        place = slice(self._length, self._length + end - start)
        self._length = place.stop
        if digest:
            self._places[digest] = place.start, place.stop, about
        return place, about

    def finish(self) -> Array:
        """Return all arrays as one, and remember them if they are large."""
        whole = new = self._new.array()
        if any(is_old for is_old, _ in self._origins):
            parts = [(self._old["all"] if is_old else new)[at] for is_old, at in self._origins]
            whole = kept_as_one(self._index, parts)
        if self._places and len(whole) > scratch.page_rows():
            remember(self._index, _SPACE, self._name, self._places, {"all": whole})
        return whole
