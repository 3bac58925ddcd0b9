"""What takes the place of locks on object storage: objects that are renewed, or else lapse.

A claim is posted, and then waits until no sweep is posted. A sweep is posted, and then reads the
claims. Since a listing shows every finished write, at least one of the two sees the other.
"""

import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self

from tensorprep.errors import TensorprepError
from tensorprep.storage.backend.files import atomic_write, listing
from tensorprep.storage.backend.remote import RemotePath

CLAIM, SWEEP = "claim", "sweep"
LAPSE_SECONDS = 600.0
_RENEWALS = 10  # within that time
_SURE_SHARE = 0.8  # of it, for which its holder counts on a notice
_UNRENEWED_SECONDS = 7 * 86400  # the first release wrote its claims once, as .txt
_NAME = re.compile(rf"[0-9a-f]{{16}}\.({CLAIM}|{SWEEP}|txt)")


class Notice:
    def __init__(self, folder: RemotePath, kind: str) -> None:
        self.path = folder / f"{secrets.token_hex(8)}.{kind}"
        self._content: bytes | None = None
        self._owner, self._renewed, self._was_broken = os.getpid(), 0.0, False
        self._lock, self._withdrawn = threading.RLock(), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.withdraw()

    def post(self, content: bytes = b"") -> None:
        """It is renewed from now on."""
        with self._lock:
            is_first, self._content = self._content is None, content
            self._write()
        if is_first:
            threading.Thread(target=self._keep_up, daemon=True).start()

    def claim(self, keys: Iterable[str], is_safe: Callable[[], bool] = lambda: False) -> None:
        """Once this returns, gc has either finished or will spare them; so too if it `is_safe`."""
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
        """Or may have, at any time since the last claim."""
        is_late = time.time() - self._renewed > LAPSE_SECONDS * _SURE_SHARE
        return self._was_broken or (is_late and self._renewed > 0)

    def require_unbroken(self, holder: str) -> None:
        if self.has_lapsed:
            raise TensorprepError(
                f"The lease of {holder} on {self.path.parent.parent} could not be renewed in time, "
                "as when a machine sleeps or is cut off. Nothing is lost; run it again."
            )

    def withdraw(self) -> None:
        self._withdrawn.set()
        if self._content is not None and self._owner == os.getpid():  # and not a fork's
            with self._lock, suppress(Exception):  # it then lapses
                self.path.unlink()

    def _is_swept(self) -> bool:
        found = posted(self.path.parent, self)
        return any(is_current and name.endswith(SWEEP) for name, is_current in found.items())

    def _write(self) -> None:
        started = time.time()
        with atomic_write(self.path) as file:
            file.write(self._content or b"")
        self._was_broken, self._renewed = self.has_lapsed, started

    def _keep_up(self) -> None:
        while not self._withdrawn.wait(LAPSE_SECONDS / _RENEWALS):
            with self._lock, suppress(TensorprepError):  # there are more tries
                if not self._withdrawn.is_set():
                    self._write()


def posted(folder: RemotePath, own: Notice | None) -> dict[str, bool]:
    """Whether each notice is current. The time of one's `own` tells the server's clock."""
    times = {name: seen[1] / 1e9 for name, seen in listing(folder, _NAME).items()}
    now = times.get(own.path.name, 0) if own else time.time()
    return {
        name: now - written <= (_UNRENEWED_SECONDS if name.endswith("txt") else LAPSE_SECONDS)
        for name, written in times.items()
    }
