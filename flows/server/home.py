"""The private files that our servers keep in Prefect's home folder."""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

from tensorprep.errors import UsageError, explained
from tensorprep.storage.backend.files import locked
from tensorprep.storage.keys import digest

_OTHERS = 0o077  # the permissions of everyone but the owner


def prefect_home() -> Path:
    return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()


def address_file() -> Path:
    """Where the server of `tensorprep ui` leaves its address. It locks the file while it lives.

    Several hosts may share a home folder, and each has a 127.0.0.1 of its own.
    """
    return prefect_home() / f"tensorprep-server@{quote(socket.gethostname(), safe='')}.json"


def log_file() -> Path:
    return prefect_home() / "tensorprep-server.log"


def password_file() -> Path:
    """Holds `user:password`, which is what Prefect's settings and its login page take."""
    return prefect_home().absolute() / "tensorprep-server.password"


def read_password() -> str:
    return password_file().read_text().strip()


def ensure_password() -> str:
    """Return the password, after making a new one if there is none or others could read it."""
    path = password_file()
    with explained(f"write {path}"):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with locked(path.with_suffix(".password.lock")):
            if not path.exists() or path.stat().st_mode & _OTHERS or not read_password():
                path.unlink(missing_ok=True)  # someone may still have the old file open
                with open_private(path) as file:
                    file.write(f"tensorprep:{secrets.token_urlsafe(24)}\n")
            return read_password()


def remember_store(root: str) -> None:
    """Tell the next `tensorprep ui`, wherever it is started, that a store has runs for it."""
    with suppress(OSError):  # then a run of that store tells the server
        if not (path := _stores_folder() / digest(ascii(root))).exists():
            for folder in (prefect_home(), path.parent):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(root))


def take_remembered_stores() -> Iterator[str]:
    """Yield the stores of `remember_store`, and forget each."""
    for path in _stores_folder().glob("*"):
        with suppress(OSError):
            root = os.fsdecode(path.read_bytes())
            path.unlink()
            yield root


def _stores_folder() -> Path:
    return prefect_home() / "tensorprep-stores"


def open_private(path: Path) -> IO[str]:
    """Open a file for appending, and let only its owner read it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    if os.stat(descriptor).st_mode & _OTHERS:
        with suppress(OSError):
            os.chmod(descriptor, 0o600)
    if os.stat(descriptor).st_mode & _OTHERS:
        os.close(descriptor)
        raise UsageError(
            f"{path} cannot be kept from other users. Set PREFECT_HOME to a folder of your own, "
            "on a disk that has file permissions."
        )
    return open(descriptor, "a")
