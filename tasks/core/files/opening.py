"""Open a source's files by a path or a URL, in which an archive is a folder: a.zip/cat/1.jpg."""

import errno
import gzip
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, TYPE_CHECKING, Any

from tensorprep.errors import UsageError
from tensorprep.storage.backend.files import Stamp, is_settled, stamp
from tensorprep.storage.backend.remote import RemotePath, is_url
from tensorprep.storage.index.memo import hash_content
from tensorprep.tasks.core.files.downloads import Download, download, is_object
from tensorprep.tasks.core.files.listing import ARCHIVE, Status

if TYPE_CHECKING:
    from tensorprep.tasks.core.files.archives import Archive


_ARCHIVES_KEPT = 4
_lock = threading.Lock()  # so that threads list an archive once


def open_file(path: str | os.PathLike[str]) -> IO[bytes]:
    """Open a file, a member of an archive, or a download of either."""
    if not is_url(path := os.fspath(path)):
        with suppress(NotADirectoryError):
            return open(path, "rb")
    elif not _inside(path):
        with on_disk(path) as copy:
            return open(copy, "rb")
    holder, name = _member(path)
    return archive_at(holder).open(name)


def read_file(path: str | os.PathLike[str], limit: int = -1) -> bytes:
    """Return a file's content, or as much of its start as a `limit` allows."""
    if is_url(path := os.fspath(path)) and not _inside(path):
        if limit < 0:
            return RemotePath(path).read_bytes()
        with RemotePath(path).open() as file:
            return file.read(limit)
    with open_file(path) as file:
        return file.read(limit)


@contextmanager
def on_disk(path: str) -> Iterator[str]:
    """Give the path itself or, for an object behind a URL, that of a temporary copy."""
    copy = download(path) if is_url(path) and not _inside(path) else None
    yield copy.path if copy else path


def file_key(path: str) -> bytes:
    """Return the hash of a file's content."""
    with open_file(path) as file:
        return hash_content(file)


def content_stamp(path: str) -> Stamp | None:
    """Return a stamp that changes with what `open_file` gives, or None if it may not."""
    if is_url(path):
        return download(holder_of(path)).stamp
    return seen if is_settled(seen := stamp(status_of(path))) else None


def status_of(path: str) -> Any:
    """Return the status of a file on a disk, or of a member of an archive there."""
    try:
        return os.stat(path)
    except NotADirectoryError:
        holder, name = _member(path)
        return member_status(os.stat(holder), archive_at(holder).sizes[name])


def member_status(archive: Any, size: int) -> Status:
    """Return a status that changes whenever the archive's does."""
    return Status(size, *stamp(archive)[1:])


def is_file(path: str) -> bool:
    """Return whether there is such a file on a disk, or in an archive there."""
    if os.path.isfile(path):
        return True
    found = _inside(path)
    return found is not None and found[1] in archive_at(found[0]).sizes


def holder_of(path: str) -> str:
    """Return the archive that the path leads into, or else the path itself."""
    return (_inside(path) or [path])[0]


def names_in(folder: str) -> list[str]:
    """Return the names in a folder on a disk or in an archive, or none if there is no such."""
    if os.path.isdir(folder):
        return os.listdir(folder)
    if not (found := _inside(folder)):
        return []
    return _folders(archive_at(found[0])).get(found[1], [])


def archive_at(path: str) -> "Archive":
    """Return the archive at a path or a URL. The last few stay open."""
    copy = download(path) if is_url(path) else None
    with _lock:
        return _opened(path, copy or stamp(os.stat(path)), os.getpid())


@lru_cache(_ARCHIVES_KEPT)
def _opened(path: str, content: Stamp | Download, process: int) -> "Archive":
    from tensorprep.tasks.core.files.archives import open_archive

    return open_archive(path, content if isinstance(content, Download) else None)


@lru_cache(1)
def _folders(archive: "Archive") -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for folder, _, name in (member.rpartition("/") for member in archive.sizes):
        folders.setdefault(folder, []).append(name)
    return folders


def _inside(path: str) -> tuple[str, str] | None:
    """Return the archive that the path leads into, and the rest of the path."""
    is_remote = is_url(path)
    parts = (path if is_remote else os.path.normpath(path)).split("/")
    for depth in (at + 1 for at, part in enumerate(parts) if ARCHIVE.search(part)):
        holder = "/".join(parts[:depth])
        if 3 < depth < len(parts) and is_object(holder) if is_remote else os.path.isfile(holder):
            return holder, "/".join(parts[depth:])
    return None


def _member(path: str) -> tuple[str, str]:
    if not (found := _inside(path)) or found[1] not in archive_at(found[0]).sizes:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return found


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Name the file, whichever library finds that its content is broken."""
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
