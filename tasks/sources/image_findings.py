"""What any number of image files hold, in arrays. Unchanged files take no work of their own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, Self, TypeAlias

import numpy as np

from tensorprep.storage.backend import scratch
from tensorprep.storage.index.arrays import recall, remember
from tensorprep.storage.joins import are_equal, find
from tensorprep.storage.keys import KEY, Array, Keys, Positions
from tensorprep.tasks.core.files.listing import Files
from tensorprep.tasks.sources.base.cache import PartCache

Header: TypeAlias = tuple[int, int, tuple[str, ...]]
# A file's key, its payload's key and its header, as plain values; None if it is no image.
Examined: TypeAlias = tuple[bytes, bytes, int, int, tuple[str, ...]] | None
Finding: TypeAlias = Examined | EllipsisType  # the last if the file has gone since the listing

NO_IMAGE, HAS_GONE = -1, -2
_SPACE = "findings of images"
_SHARE_OF_A_PAGE = 16  # fewer files are looked up one by one


@dataclass
class Findings:
    """A finding for each of some files."""

    keys: Keys
    payloads: Keys
    kinds: Array  # a position in `headers`, or NO_IMAGE or HAS_GONE
    headers: dict[Header, int] = field(default_factory=dict)

    @classmethod
    def of(cls, count: int, found: Iterable[Finding]) -> Self:
        (findings := cls.blank(count)).fill(np.arange(count), found)
        return findings

    @classmethod
    def blank(cls, count: int) -> Self:
        return cls(np.zeros(count, KEY), np.zeros(count, KEY), np.full(count, HAS_GONE, np.int32))

    def fill(self, rows: Positions, found: Iterable[Finding]) -> None:
        """Take in the findings of the files at some positions."""
        keys, payloads, kinds, headers = bytearray(), bytearray(), [], self.headers
        for finding in found:
            if isinstance(finding, tuple):
                keys += finding[0]
                payloads += finding[1]
                kinds.append(headers.setdefault(finding[2:], len(headers)))
            else:
                kinds.append(NO_IMAGE if finding is None else HAS_GONE)
        self.kinds[rows] = kinds
        images = rows[self.kinds[rows] >= 0]
        self.keys[images], self.payloads[images] = (np.frombuffer(b, KEY) for b in (keys, payloads))


def remembered_findings(
    files: Files, cache: PartCache, read: Callable[[Files], Iterable[Finding]]
) -> Findings:
    """Return the findings of a source's files. Only those with new stamps are `read`."""
    headers, stored = recall(cache.index, _SPACE, cache.name)
    if headers is None and len(files) <= scratch.page_rows() // _SHARE_OF_A_PAGE:
        return Findings.of(len(files), read(files))
    found = Findings.blank(len(files))
    is_settled, stamped = files.are_settled(), files.stamped()  # a file may change as it is read
    if old := headers is not None and stored.arrays():
        _copy_known(found, find(stamped, old["stamped"]), headers, old)
    new = np.flatnonzero(found.kinds == HAS_GONE)
    found.fill(new, read(files.take(new)))
    is_lasting = is_settled & (found.kinds != HAS_GONE)
    arrays = {"stamped": stamped, "keys": found.keys, "payloads": found.payloads}
    arrays = {
        n: scratch.picked(a, is_lasting) for n, a in (arrays | {"kinds": found.kinds}).items()
    }
    if not (cache.has_guessed or (old and are_equal(old["stamped"], arrays["stamped"]))):
        remember(cache.index, _SPACE, cache.name, [*found.headers], arrays)
    return found


def _copy_known(found: Findings, before: Positions, headers: Any, old: dict[str, Array]) -> None:
    rows = np.flatnonzero(before >= 0)
    found.headers = {header: number for number, header in enumerate(headers)}
    for name in ("keys", "payloads", "kinds"):
        getattr(found, name)[rows] = old[name][before[rows]]
