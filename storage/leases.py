"""Tell gc what is in use. Each claim is a file lock, and so ends with its process."""

import fcntl
import os
import re
import secrets
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

from tensorprep.errors import explained
from tensorprep.storage.files import listing, remove
from tensorprep.storage.store import Store

_LEASE_NAME = re.compile(r"[0-9a-f]{16}\.txt")


class Lease:
    """A run's claim on the keys of its steps and its version."""

    def __init__(self, store: Store) -> None:
        self._store, self._path = store, store.root / "leases" / f"{secrets.token_hex(8)}.txt"
        self._held: set[str] = set()
        self._file: IO[bytes] | None = None

    def hold(self, keys: Iterable[str]) -> None:
        """Once this returns, gc has either finished or will spare them."""
        if new := set(keys) - self._held:
            with self._store.lock(), explained(f"write {self._path}"):
                if self._file is None:
                    self._path.parent.mkdir(exist_ok=True)
                    self._file = self._path.open("xb", buffering=0)
                    fcntl.flock(self._file, fcntl.LOCK_SH)
                self._file.write("".join(f"{key}\n" for key in new).encode())
            self._held |= new

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with suppress(OSError):
                self._path.unlink()
            self._file.close()


class OpenVersion:
    """A reader's claim on a version, for as long as this object lives. It writes nothing."""

    def __init__(self, manifest: Path) -> None:
        self._manifest = manifest
        with suppress(OSError):  # reading the manifest will tell what is wrong
            weakref.finalize(self, os.close, file := os.open(manifest, os.O_RDONLY))
            fcntl.flock(file, fcntl.LOCK_SH)

    def __reduce__(self) -> Any:
        return OpenVersion, (self._manifest,)


def leased_keys(store: Store, *, tidy: bool) -> set[str]:
    """Those of the runs in progress. Call it under the store's lock."""
    keys: set[str] = set()
    for name in listing(store.root / "leases", _LEASE_NAME):
        with if_unclaimed(path := store.root / "leases" / name) as is_abandoned:
            if not is_abandoned:
                with suppress(FileNotFoundError):  # the run has just ended
                    keys.update(path.read_text().split())
            elif tidy:
                remove(path)
    return keys


@contextmanager
def if_unclaimed(path: Path) -> Iterator[bool]:
    """Whether no process has the file locked. If so, none can lock it until the block ends."""
    with explained(f"read {path}"):
        try:
            # NFS grants an exclusive lock only on a file that is open for writing.
            file = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
        except FileNotFoundError:
            file = os.open(os.devnull, os.O_RDONLY)
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except BlockingIOError:
            is_free = not path.exists()
        yield is_free
    finally:
        os.close(file)
