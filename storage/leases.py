"""Tell gc what is in use. Each claim is a file lock, and so ends with its process.

Object storage has no locks: there a claim is a notice, which lapses unless it is renewed.
"""

import errno
import fcntl
import logging
import os
import re
import secrets
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any, Self

from tensorprep.errors import TensorprepError, explained
from tensorprep.storage.backend.files import Place, listing, remove, stamp_of
from tensorprep.storage.backend.notices import CLAIM, SWEEP, Notice, posted
from tensorprep.storage.backend.remote import RemotePath
from tensorprep.storage.store import Store

_LEASE_NAME = re.compile(r"[0-9a-f]{16}\.txt")


class Lease:
    """A run's claim on the keys of its steps and its version."""

    def __init__(self, store: Store) -> None:
        self._store, folder = store, store.root / "leases"
        self._notice = Notice(folder, CLAIM) if isinstance(folder, RemotePath) else None
        self.path = self._notice.path if self._notice else folder / f"{secrets.token_hex(8)}.txt"
        self._held: set[str] = set()
        self._file: IO[bytes] | None = None

    def hold(self, keys: Iterable[str]) -> None:
        """Protect some keys from gc.

        Once this returns, gc has either finished or will spare them.
        """
        new = set(keys) - self._held
        self._held |= new
        if self._notice and (new or self._notice.has_lapsed):
            self._notice.claim(self._held)
        if isinstance(self.path, RemotePath) or not new:
            return
        with self._store.lock(), explained(f"write {self.path}"):
            if self._file is None:
                self.path.parent.mkdir(exist_ok=True)
                self._file = self.path.open("x+b", buffering=0)
                fcntl.flock(self._file, fcntl.LOCK_SH)
            self._file.write("".join(f"{key}\n" for key in new).encode())

    def require_unbroken(self) -> None:
        """Raise an error if the claim may have lapsed since the last `hold`."""
        if self._notice:
            self._notice.require_unbroken("this run")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._notice:
            self._notice.withdraw()
        if self._file:
            with suppress(OSError):
                self.path.unlink()
            self._file.close()


class OpenVersion:
    """A reader's claim on a version, for as long as this object lives."""

    def __init__(self, store: Store, name: str, version_id: str) -> None:
        self._arguments = store, name, version_id
        if isinstance(folder := store.root / "leases", RemotePath):
            weakref.finalize(self, (notice := Notice(folder, CLAIM)).release)
            try:
                notice.claim([version_id], partial(_is_latest, store, name, version_id))
            except TensorprepError as error:
                logging.getLogger("tensorprep").warning(
                    "%s gc cannot see this reader, so tag the version if it is read for long.",
                    error,
                )
            return
        with suppress(OSError):  # reading the manifest will tell what is wrong
            file = os.open(str(store.version_path(version_id)), os.O_RDONLY)
            weakref.finalize(self, os.close, file)
            fcntl.flock(file, fcntl.LOCK_SH)

    def __reduce__(self) -> Any:
        return OpenVersion, self._arguments


def _is_latest(store: Store, name: str, version_id: str) -> bool:
    """Whether a version is its dataset's latest, which a sweep under way keeps anyway."""
    return (ref := store.ref(name)) is not None and ref.version == version_id


@contextmanager
def sweeping(store: Store) -> Iterator[Notice | None]:
    """Make new claims wait until the block ends. On object storage, yield the sweep's notice."""
    if not isinstance(folder := store.root / "leases", RemotePath):
        with store.lock():
            yield None
        return
    with Notice(folder, SWEEP) as notice:
        notice.post()
        yield notice


def leased_keys(store: Store, sweep: Notice | None, *, tidy: bool) -> set[str]:
    """Return the keys that runs, and readers of object storage, have claimed.

    Call it while `sweeping`. With `tidy`, it also deletes abandoned leases.
    """
    keys, folder = set[str](), store.root / "leases"
    notices = posted(folder, sweep) if isinstance(folder, RemotePath) else None
    for name in listing(folder, _LEASE_NAME) if notices is None else notices:
        with if_unclaimed(path := folder / name) as is_abandoned:
            if notices[name] if notices else not is_abandoned:
                with explained(f"read {path}"), suppress(FileNotFoundError):  # it has just ended
                    keys.update(path.read_bytes().decode().split())
            elif tidy:
                remove(path)
    return keys


@contextmanager
def if_unclaimed(path: Place) -> Iterator[bool]:
    """Yield whether no process has the file locked. If so, none can until the block ends."""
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
