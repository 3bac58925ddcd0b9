"""Tell gc what is in use. Each claim is a file lock, and so ends with its process.

Object storage has no locks: there a run's claim lapses with time, and a reader makes none.
"""

import errno
import fcntl
import os
import re
import secrets
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, Self

from tensorprep.errors import explained
from tensorprep.storage.backend.files import Place, atomic_write, listing, remove, stamp_of
from tensorprep.storage.backend.remote import RemotePath
from tensorprep.storage.store import Store

_LEASE_NAME = re.compile(r"[0-9a-f]{16}\.txt")
_REMOTE_LEASE_NS = 7 * 86400 * 10**9


class Lease:
    """A run's claim on the keys of its steps and its version."""

    def __init__(self, store: Store) -> None:
        self._store, self.path = store, store.root / "leases" / f"{secrets.token_hex(8)}.txt"
        self._held: set[str] = set()
        self._file: IO[bytes] | None = None

    def hold(self, keys: Iterable[str]) -> None:
        """Once this returns, gc has either finished or will spare them."""
        if not (new := set(keys) - self._held):
            return
        self._held |= new
        if isinstance(self.path, RemotePath):
            with atomic_write(self.path) as file:
                file.write(_lines(self._held))
            return
        with self._store.lock(), explained(f"write {self.path}"):
            if self._file is None:
                self.path.parent.mkdir(exist_ok=True)
                self._file = self.path.open("x+b", buffering=0)
                fcntl.flock(self._file, fcntl.LOCK_SH)
            self._file.write(_lines(new))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self.path.unlink()
        if self._file:
            self._file.close()


class OpenVersion:
    """A reader's claim on a version, for as long as this object lives. It writes nothing."""

    def __init__(self, manifest: Place) -> None:
        self._manifest = manifest
        if isinstance(manifest, RemotePath):
            return
        with suppress(OSError):  # reading the manifest will tell what is wrong
            weakref.finalize(self, os.close, file := os.open(manifest, os.O_RDONLY))
            fcntl.flock(file, fcntl.LOCK_SH)

    def __reduce__(self) -> Any:
        return OpenVersion, (self._manifest,)


def leased_keys(store: Store, *, tidy: bool) -> set[str]:
    """Those of the runs in progress. Call it under the store's lock."""
    keys: set[str] = set()
    for name, seen in listing(store.root / "leases", _LEASE_NAME).items():
        with if_unclaimed(path := store.root / "leases" / name) as is_abandoned:
            if isinstance(path, RemotePath):
                is_abandoned = time.time_ns() - seen[1] > _REMOTE_LEASE_NS
            if not is_abandoned:
                with explained(f"read {path}"), suppress(FileNotFoundError):  # it has just ended
                    keys.update(path.read_bytes().decode().split())
            elif tidy:
                remove(path)
    return keys


@contextmanager
def if_unclaimed(path: Place) -> Iterator[bool]:
    """Whether no process has the file locked. If so, none can lock it until the block ends."""
    if isinstance(path, RemotePath):
        yield True
        return
    with ExitStack() as held:
        with explained(f"read {path}"):
            try:
                # NFS grants an exclusive lock only on a file that is open for writing.
                file = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
                held.callback(os.close, file)
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_free = True
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EWOULDBLOCK, errno.EBADF):
                    raise
                is_free = not stamp_of(path)
        yield is_free


def _lines(keys: set[str]) -> bytes:
    return "".join(f"{key}\n" for key in keys).encode()
