"""List an archive's members, and open any of them at any time and from any thread."""

import bz2
import io
import lzma
import os
import posixpath
import stat
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, TypeAlias

from tensorprep.errors import UsageError
from tensorprep.storage.format.ptfile import data_start
from tensorprep.tasks.core.runtime.machine import usable_memory

MAX_MEMBER_BYTES = 2**31
_MAX_SEEK_POINTS = 4096  # each takes 32 KiB
_PIECE = 2**20
_BROKEN = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_UNSEEKABLE: dict[bytes, Callable[[str], Any]] = {b"BZh": bz2.open, b"\xfd7z": lzma.open}

ReadAt: TypeAlias = Callable[[int, int], bytes]  # that many bytes, from that place


class Archive(ABC):
    sizes: dict[str, int]  # by name
    _broken_links: Set[str]

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    def problem(self, name: str) -> str | None:
        """Why the member cannot be used. It may take reading it."""
        return "it is a link to no file in the archive" if name in self._broken_links else None

    def _linked(self, files: dict[str, Any], links: dict[str, str]) -> dict[str, Any]:
        """The files, also under the names of their links."""
        self._broken_links = {name for name, to in links.items() if to not in files}
        return files | {name: files[to] for name, to in links.items() if to in files}


def open_archive(path: str) -> Archive:
    with open(path, "rb") as file:
        start = file.read(3)
    with _blamed(path):
        return _Zip(path) if start[:2] == b"PK" else _Tar(path, start)


class _Zip(Archive):
    def __init__(self, path: str) -> None:
        try:  # most tools write UTF-8, and not all say so
            self._zip = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            self._zip = zipfile.ZipFile(path)
        found = (member for member in self._zip.infolist() if not member.is_dir())
        members, links = {_plain(member.filename): member for member in found}, {}
        for name, member in members.items():
            _require_small(path, name, member.file_size)
            if member.flag_bits & 1:
                raise UsageError(f"{path} is encrypted. Unpack it, or pack it without a password.")
            if stat.S_ISLNK(member.external_attr >> 16):
                with self._zip.open(member) as link:
                    links[name] = _beside(name, link.read(_PIECE).decode(errors="replace"))
        files = {name: member for name, member in members.items() if name not in links}
        self._path, self._members = path, self._linked(files, links)
        self.sizes = {name: member.file_size for name, member in self._members.items()}
        self.sizes |= dict.fromkeys(self._broken_links, 0)

    def open(self, name: str) -> IO[bytes]:
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            return self._zip.open(member)
        with open(self._path, "rb") as file:  # zipfile would seek by reading
            start = data_start(file, member)
        return _part(partial(_read_at, self._path), start, member.file_size)

    def problem(self, name: str) -> str | None:
        if problem := super().problem(name):
            return problem
        try:
            with self._zip.open(self._members[name]) as member:
                while member.read(_PIECE):
                    pass
        except NotImplementedError as error:
            raise UsageError(f"Cannot read {self._path}: {error}. Unpack it.") from None
        except _BROKEN:
            return "its copy in the archive is damaged"
        return None


class _Tar(Archive):
    def __init__(self, path: str, start: bytes) -> None:
        self._read_at: ReadAt = partial(_read_at, path)
        size = os.path.getsize(path)
        if start[:2] == b"\x1f\x8b":
            from indexed_gzip import IndexedGzipFile

            spacing = max(size // _MAX_SEEK_POINTS, _PIECE // 4)
            self._read_at = IndexedGzipFile(path, spacing=spacing, buffer_size=2**16).pread
        elif start in _UNSEEKABLE:
            content = _in_memory(path, _UNSEEKABLE[start])
            self._read_at = lambda count, at: bytes(content[at : at + count])
        self._places, links = dict[str, tuple[int, int]](), dict[str, str]()
        with tarfile.open(fileobj=_part(self._read_at, 0, 2**62), mode="r:") as archive:
            for member in archive:
                _require_small(path, name := _plain(member.name), member.size)
                if member.issparse():
                    raise UsageError(f"{path} holds {name} as a sparse file. Unpack it.")
                if member.isfile():
                    self._places[name] = member.offset_data, member.size
                elif member.islnk() or member.issym():
                    links[name] = _beside(name * member.issym(), member.linkname)
            # tarfile takes a missing or garbled header for the end, which is a block of zeros.
            if self._read_at(tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it is cut short or damaged")
            self._read_at(_PIECE, archive.offset)  # gzip's checksum is at its end
        self._places = self._linked(self._places, links)
        self.sizes = {name: size for name, (_, size) in self._places.items()}
        self.sizes |= dict.fromkeys(self._broken_links, 0)

    def open(self, name: str) -> IO[bytes]:
        return _part(self._read_at, *self._places[name])


class _Part(io.RawIOBase):
    def __init__(self, read_at: ReadAt, start: int, size: int) -> None:
        self._read_at, self._start, self._size, self._at = read_at, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max((0, self._at, self._size)[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return b"".join(iter(partial(self._next, 16 * _PIECE), b""))

    def _next(self, count: int) -> bytes:
        count = min(count, self._size - self._at)
        content = self._read_at(count, self._start + self._at) if count > 0 else b""
        self._at += len(content)
        return content


def _part(read_at: ReadAt, start: int, size: int) -> IO[bytes]:
    return io.BufferedReader(_Part(read_at, start, size))


def _read_at(path: str, count: int, at: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), count, at)


def _in_memory(path: str, opener: Callable[[str], Any]) -> bytearray:
    """bzip2 and xz cannot be read from the middle."""
    content, limit = bytearray(), min(usable_memory() // 8, MAX_MEMBER_BYTES)
    is_small = os.path.getsize(path) <= limit
    with opener(path) as file:
        while is_small and (piece := file.read(_PIECE)):
            content += piece
            is_small = len(content) <= limit
    if not is_small:
        raise UsageError(
            f"{path} has to be held in memory, where it takes over {limit >> 20:,} MiB. Unpack it, "
            "or pack it as .zip, .tar or .tar.gz."
        )
    return content


def _plain(name: str) -> str:
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _beside(name: str, path: str) -> str:
    return _plain(posixpath.join(posixpath.dirname(name), path))


def _require_small(path: str, name: str, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise UsageError(
            f"{name} in {path} has {size:,} bytes, and the limit for a member is "
            f"{MAX_MEMBER_BYTES >> 30} GiB. Unpack the archive."
        )


@contextmanager
def _blamed(path: str) -> Iterator[None]:
    try:
        yield
    except (*_BROKEN, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault, and not the content's
            raise
        raise UsageError(f"Cannot read the archive {path}: {error}. Download it again.") from error
