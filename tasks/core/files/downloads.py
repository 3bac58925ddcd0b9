"""Temporary copies of the objects that this process reads, for readers that need a real file."""

import os
import tempfile
import threading
import weakref
from functools import lru_cache
from pathlib import Path

from tensorprep.storage.backend.files import stamp
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, UNTAGGED, RemotePath

_KEPT_BYTES, _KEPT_FILES = 2**32, 64
_locks = [threading.Lock() for _ in range(4 * TRANSFERS_AT_ONCE)]  # so that threads fetch once
_kept: dict[str, "Download"] = {}  # the last one used comes last
_kept_lock = threading.Lock()
_round = 0


class Download:
    """A copy of an object on this machine's disk. It is deleted once nothing refers to it."""

    def __init__(self, url: str, tag: int) -> None:
        handle, self.path = tempfile.mkstemp(f"-{url.rpartition('/')[2][-32:]}", "tensorprep-")
        os.close(handle)
        weakref.finalize(self, _remove, self.path, os.getpid())
        RemotePath(url).download(Path(self.path))
        self.tag, self.stamp, self.checked_in = tag, stamp(os.stat(self.path)), -1


def download(url: str) -> Download:
    """Return a copy that has the object's content as of the last `distrust_downloads`, or later."""
    with _locks[hash(url) % len(_locks)]:
        copy, now = _kept.get(url), _round
        if copy is None or copy.checked_in != now:
            tag = RemotePath(url).listed_tag()
            if copy is None or tag == UNTAGGED or tag != copy.tag:
                copy = Download(url, tag)
            copy.checked_in = now
        _keep(url, copy)
        return copy


def is_object(url: str) -> bool:
    """Return whether the URL names an object, and not a prefix."""
    return _is_object(url, _round)


@lru_cache(_KEPT_FILES)
def _is_object(url: str, asked_in: int) -> bool:
    return RemotePath(url).is_file()


def distrust_downloads() -> None:
    """Have each copy compared with its object before its next use. Scans and tasks start so."""
    global _round
    _round += 1


def _keep(url: str, copy: Download) -> None:
    with _kept_lock:
        _kept.pop(url, None)
        room = _KEPT_BYTES - copy.stamp[0]
        while _kept and (
            len(_kept) >= _KEPT_FILES or sum(kept.stamp[0] for kept in _kept.values()) > room
        ):
            del _kept[next(iter(_kept))]
        _kept[url] = copy


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child has its parent's copies
        Path(path).unlink(missing_ok=True)
