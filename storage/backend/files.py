"""Atomic writes, locks, and telling from a file's status whether it has changed."""

import errno
import fcntl
import gzip
import os
import re
import secrets
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

from tensorprep.errors import explained
from tensorprep.storage.backend.remote import RemotePath
from tensorprep.storage.backend.remote import Stamp as Stamp

Place: TypeAlias = Path | RemotePath

TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{16}\.tmp")
COARSEST_CLOCK_NS = 2 * 10**9  # FAT's


def cache_folder() -> Path:
    """For what can be made again, and belongs to no store. It holds copies of users' data."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tensorprep")
    folder = Path(os.environ.get("TENSORPREP_CACHE") or shared).expanduser()
    with suppress(OSError):  # whoever writes there says what is wrong
        folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    return folder


def stamp(status: Any) -> Stamp:
    modified = status.st_mtime_ns % 2**63  # so that any date fits into an array
    return status.st_size, modified, status.st_ctime_ns, status.st_ino


def listing(folder: Place, pattern: re.Pattern[str]) -> dict[str, Stamp]:
    """The files of a folder whose names fit; none if there is no such folder."""
    found = {}
    with explained(f"read {folder}"):
        if isinstance(folder, RemotePath):
            return {
                n: seen for n, seen in folder.children().items() if seen and pattern.fullmatch(n)
            }
        start = f"{folder}/"
        for name in filter(pattern.fullmatch, _names_in(folder)):
            try:
                found[name] = stamp(os.stat(start + name))
            except FileNotFoundError:  # gc took it just now
                continue
    return found


def subfolders(folder: Place) -> list[str]:
    with explained(f"read {folder}"):
        if isinstance(folder, RemotePath):
            return sorted(name for name, seen in folder.children().items() if not seen)
        return sorted(name for name in _names_in(folder) if _is_folder(folder / name))


def _names_in(folder: Path) -> list[str]:
    """Unlike pathlib's, this and `_is_folder` never take a fault for absence."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def _is_folder(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return stat.S_ISDIR(os.stat(path).st_mode)
    return False


def stamp_of(path: Place) -> Stamp | None:
    if isinstance(path, RemotePath):
        with explained(f"read {path}"):
            return path.stamp()
    try:
        return stamp(path.stat())
    except FileNotFoundError:
        return None


def require_whole(path: Place, content: bytes) -> None:
    """Ask before calling `content` damaged: a read may have ended early."""
    if (seen := stamp_of(path)) and seen[0] != len(content):
        raise OSError(errno.EIO, f"{len(content):,} of its {seen[0]:,} bytes arrived")


def remove(path: Place) -> None:
    with explained(f"remove {path}"):
        path.unlink(missing_ok=True)


def is_settled(seen: Any) -> Any:
    """Whether a later write must change this stamp. One in the same clock tick would not.

    Its parts may be arrays.
    """
    _, modified, changed, _ = seen
    now = time.time_ns()
    return (now - changed > COARSEST_CLOCK_NS) & (abs(now - modified) > COARSEST_CLOCK_NS)


@contextmanager
def atomic_write(path: Place, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Give `path` all that is written, or leave it as it was; if `durable`, despite a power cut."""
    if isinstance(path, RemotePath):
        with explained(f"write {path}"), tempfile.NamedTemporaryFile() as spool:
            yield spool
            spool.flush()
            path.upload(Path(spool.name))
        return
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    with explained(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("x+b") as file:  # NFS shares a lock only among readers
                fcntl.flock(file, fcntl.LOCK_SH)  # tells gc that the file is not abandoned
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                temporary.replace(path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for an exclusive lock. The system frees it if the process dies."""
    with ExitStack() as held:
        with explained(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(path.open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX)
        # Closing is not enough if a fork shares the file.
        held.callback(fcntl.flock, file, fcntl.LOCK_UN)
        yield


def uncompressed(file: IO[bytes]) -> IO[bytes]:
    """The file itself, or what it holds if it is gzipped, whatever its name."""
    start = file.tell()
    is_gzip = file.read(2) == b"\x1f\x8b"
    file.seek(start)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if is_gzip else file
