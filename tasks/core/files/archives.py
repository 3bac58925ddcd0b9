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
from collections import Counter
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, TypeAlias

from tensorprep.errors import UsageError
from tensorprep.storage.format.ptfile import data_start
from tensorprep.tasks.core.files.downloads import Download
from tensorprep.tasks.core.files.listing import ARCHIVE, SHARD
from tensorprep.tasks.core.runtime.machine import usable_memory

MAX_MEMBER_BYTES = 2**31
_MAX_SEEK_POINTS = 4096  # each takes 32 KiB
_PIECE = 2**20
_BROKEN = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_UNSEEKABLE: dict[bytes, Callable[[str], Any]] = {b"BZh": bz2.open, b"\xfd7z": lzma.open}

ReadAt: TypeAlias = Callable[[int, int], bytes]  # that many bytes, from that place


class Archive(ABC):
    """The members of a zip or tar file, which lies at `path` or was downloaded from there."""

    sizes: dict[str, int]  # by name
    replaced: Set[str]  # the names of members that a later one of the same name overwrites
    _broken_links: Set[str]

    def __init__(self, path: str, copy: Download | None) -> None:
        self._path, self._copy, self._file = path, copy, copy.path if copy else path

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    def problem(self, name: str) -> str | None:
        """Return why the member cannot be used, if it cannot. That may take reading it."""
        return "it is a link to no file in the archive" if name in self._broken_links else None

    @property
    def _read_file(self) -> ReadAt:
        file, copy = self._file, self._copy  # an open member keeps the copy on the disk
        return lambda count, at: _read_at(copy.path if copy else file, count, at)

    def _named(self, members: list[tuple[str, int, Any]]) -> dict[str, Any]:
        """Return each member's place by name. A link's `place` is given as its target's name."""
        names = [name for name, _, _ in members]
        if SHARD.search(ARCHIVE.sub("", self._path)):
            names = _samples_apart(names)
        self.replaced = {name for name, count in Counter(names).items() if count > 1}
        found = {name: member[1:] for name, member in zip(names, members, strict=True)}
        links = {name: to for name, (_, to) in found.items() if isinstance(to, str)}
        files = {name: member for name, member in found.items() if name not in links}
        self._broken_links = {name for name, to in links.items() if to not in files}
        files |= {name: files.get(to, (0, None)) for name, to in links.items()}
        self.sizes = {name: size for name, (size, _) in files.items()}
        return {name: place for name, (_, place) in files.items()}


def open_archive(path: str, copy: Download | None) -> Archive:
    """Return the archive at the path, which is read from its `copy` if there is one."""
    start = _read_at(copy.path if copy else path, 3, 0)
    with _blamed(path):
        return _Zip(path, copy) if start[:2] == b"PK" else _Tar(path, copy, start)


class _Zip(Archive):
    def __init__(self, path: str, copy: Download | None) -> None:
        super().__init__(path, copy)
        try:  # most tools write UTF-8, and not all say so
            self._zip = zipfile.ZipFile(self._file, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            self._zip = zipfile.ZipFile(self._file)
        members: list[tuple[str, int, Any]] = []
        for member in (member for member in self._zip.infolist() if not member.is_dir()):
            _require_small(path, name := _plain(member.filename), member.file_size)
            if member.flag_bits & 1:
                raise UsageError(f"{path} is encrypted. Unpack it, or pack it without a password.")
            target = ""
            if stat.S_ISLNK(member.external_attr >> 16):
                with self._zip.open(member) as link:
                    target = _beside(name, link.read(_PIECE).decode(errors="replace"))
            members.append((name, member.file_size, target or member))
        self._members = self._named(members)

    def open(self, name: str) -> IO[bytes]:
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            return self._zip.open(member)
        with open(self._file, "rb") as file:  # zipfile would seek by reading
            start = data_start(file, member)
        return _part(self._read_file, start, member.file_size)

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
    def __init__(self, path: str, copy: Download | None, start: bytes) -> None:
        super().__init__(path, copy)
        self._read_at: ReadAt = self._read_file
        if start[:2] == b"\x1f\x8b":
            from indexed_gzip import IndexedGzipFile

            spacing = max(os.path.getsize(self._file) // _MAX_SEEK_POINTS, _PIECE // 4)
            self._read_at = IndexedGzipFile(self._file, spacing=spacing, buffer_size=2**16).pread
        elif start in _UNSEEKABLE:
            content = _in_memory(path, self._file, _UNSEEKABLE[start])
            self._read_at = lambda count, at: bytes(content[at : at + count])
        members: list[tuple[str, int, Any]] = []
        with tarfile.open(fileobj=_part(self._read_at, 0, 2**62), mode="r:") as archive:
            for member in archive:
                _require_small(path, name := _plain(member.name), member.size)
                if member.issparse():
                    raise UsageError(f"{path} holds {name} as a sparse file. Unpack it.")
                if member.isfile():
                    members.append((name, member.size, member.offset_data))
                elif member.islnk() or member.issym():
                    members.append((name, 0, _beside(name * member.issym(), member.linkname)))
            # tarfile takes a missing or garbled header for the end, which is a block of zeros.
            if self._read_at(tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it is cut short or damaged")
            self._read_at(_PIECE, archive.offset)  # gzip's checksum is at its end
        self._starts = self._named(members)

    def open(self, name: str) -> IO[bytes]:
        return _part(self._read_at, self._starts[name], self.sizes[name])


def _samples_apart(names: list[str]) -> list[str]:
    """Number the samples of a shard that repeat an earlier one's name: 1.jpg, then 1 (2).jpg.

    As in WebDataset, a sample is a run of members whose names agree up to the first dot.
    """
    repeated = {_sample_of(name) for name, count in Counter(names).items() if count > 1}
    apart, runs, run, previous = [], Counter[str](), set[str](), None
    for name in names:
        if (sample := _sample_of(name)) != previous or name in run:
            runs[sample], run = runs[sample] + 1, set()
        run.add(name)
        number = f" ({runs[sample]})" * (sample in repeated and runs[sample] > 1)
        apart.append(sample + number + name.removeprefix(previous := sample))
    return apart


def _sample_of(name: str) -> str:
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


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


def _in_memory(path: str, local: str, opener: Callable[[str], Any]) -> bytearray:
    """Decompress all of a bzip2 or xz file, since those cannot be read from the middle."""
    content, limit = bytearray(), min(usable_memory() // 8, MAX_MEMBER_BYTES)
    is_small = os.path.getsize(local) <= limit
    with opener(local) as file:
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
