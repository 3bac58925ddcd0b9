"""Locks for object storage, which has none: objects that lapse unless they are renewed.

A claim is posted, and then waits until no sweep is posted. A sweep is posted, and then reads the
claims. Since a listing shows every finished write, at least one of the two sees the other.
"""

import atexit
import logging
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Self

from tensorprep.errors import TensorprepError
from tensorprep.storage.backend.files import atomic_write, listing
from tensorprep.storage.backend.remote import RemotePath

CLAIM, SWEEP = "claim", "sweep"
LAPSE_SECONDS = 600.0
_RENEWALS = 10  # within that time
_SURE_SHARE = 0.8  # of it, for which its holder counts on a notice
_NAME = re.compile(rf"[0-9a-f]{{16}}\.({CLAIM}|{SWEEP})")


class Notice:
    """An object that announces a claim or a sweep. A thread renews it until it is withdrawn."""

    def __init__(self, folder: RemotePath, kind: str) -> None:
        self.path = folder / f"{secrets.token_hex(8)}.{kind}"
        self._content = b""
        self._renewed, self._was_broken = 0.0, False
        self._lock, self._ended = threading.Lock(), queue.SimpleQueue[None]()
        self._keeper, self._is_released = threading.Thread(target=self._keep_up, daemon=True), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.withdraw()

    def post(self, content: bytes = b"") -> None:
        """Write the notice, and start the thread that renews it."""
        with self._lock:
            self._content = content
            self._write()
        if not self._keeper.ident:
            _posted.add(self)
            _withdraw_at_exit()
            self._keeper.start()

    def claim(self, keys: Iterable[str], is_safe: Callable[[], bool] = lambda: False) -> None:
        """Protect some keys from gc. Wait for any sweep under way, unless `is_safe()`."""
        self.post("".join(f"{key}\n" for key in keys).encode())
        self._was_broken = False
        if self._is_swept() and not is_safe():
            logging.getLogger("tensorprep").warning(
                "Waiting for gc in %s.", self.path.parent.parent
            )
            while self._is_swept():
                time.sleep(min(LAPSE_SECONDS / _RENEWALS, 1))

    @property
    def has_lapsed(self) -> bool:
        """Whether the notice may have lapsed at any time since the last claim."""
        is_late = time.time() - self._renewed > LAPSE_SECONDS * _SURE_SHARE
        return self._was_broken or (is_late and self._renewed > 0)

    def require_unbroken(self, holder: str) -> None:
        if self.has_lapsed:
            raise TensorprepError(
                f"The lease of {holder} on {self.path.parent.parent} could not be renewed in time, "
                "as when a machine sleeps or is cut off. Nothing is lost; run it again."
            )

    def release(self) -> None:
        """Ask the renewing thread to delete the notice, and return at once.

        It must not wait, since Python's collector may call it in fsspec's own thread.
        """
        self._is_released = True
        self._ended.put(None)

    def withdraw(self) -> None:
        """Delete the notice and wait for that. In a fork, the parent's notice is left alone."""
        self.release()
        if self._keeper.is_alive():
            self._keeper.join()

    def _is_swept(self) -> bool:
        found = posted(self.path.parent, self)
        return any(is_current and name.endswith(SWEEP) for name, is_current in found.items())

    def _write(self) -> None:
        started = time.time()
        with atomic_write(self.path) as file:
            file.write(self._content)
        self._was_broken, self._renewed = self.has_lapsed, started

    def _keep_up(self) -> None:
        while not self._is_released:
            try:
                self._ended.get(timeout=LAPSE_SECONDS / _RENEWALS)
            except queue.Empty:
                self._renew()
        with suppress(Exception):  # it then lapses
            self.path.unlink()
        _posted.discard(self)

    def _renew(self) -> None:
        with self._lock, suppress(TensorprepError):  # there are more tries
            self._write()


_posted: set[Notice] = set()  # by this process


def _withdraw_all() -> None:
    for notice in _posted.copy():
        notice.withdraw()


@cache
def _withdraw_at_exit() -> None:
    """Register the exit handler. Doing so late makes it run before fsspec's session closes."""
    atexit.register(_withdraw_all)


def posted(folder: RemotePath, fresh: Notice | None) -> dict[str, bool]:
    """Map the name of each notice in the folder to whether it is still current.

    The time of a `fresh` notice, which the caller has just posted, stands for the server's clock.
    """
    for notice in _posted.copy():
        if notice._is_released:
            notice.withdraw()
    times = {name: seen[1] / 1e9 for name, seen in listing(folder, _NAME).items()}
    now = times.get(fresh.path.name, 0) if fresh else time.time()
    return {name: now - written <= LAPSE_SECONDS for name, written in times.items()}
