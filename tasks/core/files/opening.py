"""Open a source's files. In a path, an archive stands for a folder: photos.zip/cat/1.jpg."""

import errno
import gzip
import os
import re
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

from tensorprep.errors import UsageError
from tensorprep.storage.backend.files import Stamp, stamp
from tensorprep.storage.index.memo import hash_content

if TYPE_CHECKING:
    from tensorprep.tasks.core.files.archives import Archive


SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_ARCHIVES_KEPT = 4
_lock = threading.Lock()  # so that threads list an archive once


def open_file(path: str | os.PathLike[str]) -> IO[bytes]:
    try:
        return open(path, "rb")
    except NotADirectoryError:
        holder, name = _member(os.fspath(path))
        return archive_at(holder).open(name)


def read_file(path: str | os.PathLike[str]) -> bytes:
    with open_file(path) as file:
        return file.read()


def file_key(path: str) -> bytes:
    with open_file(path) as file:
        return hash_content(file)


def status_of(path: str) -> Any:
    try:
        return os.stat(path)
    except NotADirectoryError:
        holder, name = _member(path)
        return member_status(os.stat(holder), archive_at(holder).sizes[name])


def member_status(archive: os.stat_result, size: int) -> Any:
    """It changes whenever the archive does."""
    times = {name: getattr(archive, name) for name in ("st_mtime_ns", "st_ctime_ns", "st_ino")}
    return _Status(st_size=size, **times)


def is_file(path: str) -> bool:
    if os.path.isfile(path):
        return True
    found = _inside(path)
    return found is not None and found[1] in archive_at(found[0]).sizes


def names_in(folder: str) -> list[str]:
    """Empty if there is no such folder."""
    if os.path.isdir(folder):
        return os.listdir(folder)
    if not (found := _inside(folder)):
        return []
    return _folders(archive_at(found[0])).get(found[1], [])


def archive_at(path: str) -> "Archive":
    with _lock:
        return _opened(path, stamp(os.stat(path)), os.getpid())


class _Status(SimpleNamespace):
    __hash__ = object.__hash__  # type: ignore[assignment]  # files are keys of dicts


@lru_cache(_ARCHIVES_KEPT)
def _opened(path: str, seen: Stamp, process: int) -> "Archive":
    from tensorprep.tasks.core.files.archives import open_archive

    return open_archive(path)


@lru_cache(1)
def _folders(archive: "Archive") -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for folder, _, name in (member.rpartition("/") for member in archive.sizes):
        folders.setdefault(folder, []).append(name)
    return folders


def _inside(path: str) -> tuple[str, str] | None:
    """The archive that the path leads into, and the rest of it."""
    parts = os.path.normpath(path).split("/")
    for depth in (at + 1 for at, part in enumerate(parts) if SUFFIX.search(part)):
        if os.path.isfile(holder := "/".join(parts[:depth])):
            return holder, "/".join(parts[depth:])
    return None


def _member(path: str) -> tuple[str, str]:
    if not (found := _inside(path)) or found[1] not in archive_at(found[0]).sizes:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return found


@contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        struct.error,
        zlib.error,
        zipfile.BadZipFile,
        gzip.BadGzipFile,
    ) as error:
        raise UsageError(f"Cannot read {path}: {error}. Save or download it again.") from error
