"""Objects behind an fsspec URL, with as much of a Path's manner as the store needs."""

import errno
import os
import secrets
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, TypeAlias
from urllib.parse import urlsplit

from blake3 import blake3

from tensorprep.errors import TensorprepError, UsageError, missing_extra
from tensorprep.storage.keys import content_key

Stamp: TypeAlias = tuple[int, int, int, int]  # size, two times in nanoseconds, and an identity

TRANSFERS_AT_ONCE = 16
_BLOCK_BYTES = 2**14  # an artifact's outline takes a few small reads
_HASHED_BYTES = 2**23
_WRITTEN_WHOLE = ("hf://", "memory://")
UNTAGGED = 0  # in a stamp, for a file of which the listing gives no content tag
_TIMES = ("LastModified", "last_modified", "mtime", "modify", "updated", "created")
# What file systems call a value that changes whenever the content does.
_TAGS = (
    *("ETag", "etag", "eTag", "generation", "blob_id", "xet_hash", "content_hash", "checksum"),
    *("md5", "md5Hash", "md5Checksum", "content_md5", "sha", "sha1", "sha256"),
)


def is_url(place: object) -> bool:
    return isinstance(place, str) and "://" in place and not place.startswith("file://")


def checked_url(url: str) -> str:
    """URLs go into records, logs and flow parameters, and so must hold no secret."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise UsageError("The URL's host is malformed. Check its brackets.") from None
    if parts.scheme in ("http", "https"):  # a web server need not say when a file has changed
        raise UsageError("A web address cannot be a source or a store. Download the data first.")
    if "@" in parts.netloc or "?" in url or "::" in url or not parts.netloc:
        raise UsageError(
            f"Give a plain URL such as {parts.scheme or 's3'}://bucket/folder, without a user, a "
            "password or a query. Credentials come from the environment, ~/.aws or fsspec's "
            "configuration."
        )
    return url.rstrip("/")


@dataclass(frozen=True)
class RemotePath:
    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return Path(self.name).stem

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.url.rpartition("/")[0])

    def exists(self) -> bool:
        return self.stamp() is not None

    def stamp(self) -> Stamp | None:
        try:
            with self._files() as (files, path):
                info = files.info(path)
            return self._stored_stamp(info) if info["type"] == "file" else None
        except FileNotFoundError:
            return None

    def children(self) -> dict[str, Stamp | None]:
        """The stamp of each file in this folder, and None for each folder."""
        found: dict[str, Stamp | None] = {}
        for info in self._entries():
            name = info["name"].rstrip("/").rpartition("/")[2]
            with suppress(FileNotFoundError):  # gc took it just now
                found[name] = (self / name)._stored_stamp(info) if info["type"] == "file" else None
        return found

    def descendants(self) -> dict[str, Stamp]:
        """By their names below this one, from one paged listing. "" is this very object.

        Here and in `level`, a stamp may be UNTAGGED.
        """
        from fsspec import AbstractFileSystem

        with self._files() as (files, path):
            if type(files).find is AbstractFileSystem.find:  # it skips folders that it cannot list
                found, folders = self.level()
                for folder in folders:
                    found |= {f"{folder}/{n}": s for n, s in (self / folder).descendants().items()}
                return found
            found = files.find(path, detail=True)
        return {_below(path, n): _stamp(info) for n, info in found.items() if _is_object(n, info)}

    def level(self) -> tuple[dict[str, Stamp], list[str]]:
        """The objects right below this prefix, and the prefixes."""
        with self._files() as (files, path):
            is_file = not files.async_impl and files.isfile(path)  # FTP lists one as a folder
            entries = [files.info(path)] if is_file else self._entries()
            for info in entries:
                if info["type"] == "link" and files.isfile(info["name"]):
                    info.update(files.info(info["name"]), name=info["name"])
        found = [(_below(path, info["name"]), info) for info in entries]
        objects = {n: _stamp(info) for n, info in found if _is_object(info["name"], info)}
        prefixes = (name.rstrip("/") for name, info in found if info["type"] != "file")
        return objects, list(filter(None, prefixes))

    def is_file(self) -> bool:
        with suppress(FileNotFoundError), self._files() as (files, path):
            return bool(files.info(path)["type"] == "file")
        return False

    def listed_tag(self) -> int:
        """Return the tag that the file system gives this object's content, or UNTAGGED."""
        with self._files() as (files, path):
            return _stamp(files.info(path))[3]

    def content_tag(self) -> int:
        """Read the whole file, and return a hash of it that fits into a stamp."""
        hasher = blake3()
        with self.open(block_bytes=_HASHED_BYTES) as file:
            while block := file.read(_HASHED_BYTES):
                hasher.update(block)
        return int.from_bytes(hasher.digest(8))

    @contextmanager
    def open(self, mode: str = "rb", block_bytes: int = _BLOCK_BYTES) -> Iterator[IO[bytes]]:
        with self._files() as (files, path), files.open(path, mode, block_size=block_bytes) as file:
            yield file

    def read_bytes(self) -> bytes:
        with self._files() as (files, path):
            return bytes(files.cat_file(path))

    def download(self, local: Path) -> None:
        with self._files() as (files, path):
            files.get_file(path, os.fspath(local))

    def upload(self, local: Path) -> None:
        """The file appears whole or not at all."""
        with self._files() as (files, path):
            if files.async_impl or self.url.startswith(_WRITTEN_WHOLE):  # object storage
                files.put_file(os.fspath(local), path)
                return
            self.parent._make_folder()
            temporary = f"{files._parent(path)}/.{secrets.token_hex(8)}.tmp"
            files.put_file(os.fspath(local), temporary)
            files.mv(temporary, path)

    def unlink(self, missing_ok: bool = True) -> None:
        try:
            with self._files() as (files, path):
                files.rm_file(path)
        except OSError as error:
            # FTP has one error for a missing file and a forbidden one.
            if not missing_ok or (not isinstance(error, FileNotFoundError) and self.exists()):
                raise

    def _make_folder(self) -> None:
        try:
            with self._files() as (files, path):
                files.makedirs(path, exist_ok=True)
        except OSError:  # another writer may have made it meanwhile
            with self._files() as (files, path):
                files.makedirs(path, exist_ok=True)

    def _entries(self) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError), self._files() as (files, path):
            return list(files.ls(path, detail=True))
        return []

    def _stored_stamp(self, info: dict[str, Any]) -> Stamp:
        """A time will do for a store's file, since it is never edited and has a checksum."""
        size, time, _, tag = _stamp(info)
        if tag == UNTAGGED:
            tag = _hashed(_seconds(info)) if time else self.content_tag()
        return size, time, 0, tag

    @contextmanager
    def _files(self) -> Iterator[tuple[Any, str]]:
        """Its file system, whose troubles all come out as OSError, and its path there."""
        import fsspec

        protocol = self.url.partition("://")[0]
        with _as_os_error():
            try:
                kind = fsspec.get_filesystem_class(protocol)
                files = kind(**kind._get_kwargs_from_urls(self.url), use_listings_cache=False)
            except (ImportError, ValueError, TypeError) as error:
                if protocol in ("s3", "s3a") and isinstance(error, ImportError):
                    raise missing_extra("Reading from S3", "s3fs", "s3") from None
                raise UsageError(f"Cannot open {self.url}: {error}. Check the URL.") from None
        try:
            with _as_os_error():
                yield files, files._strip_protocol(self.url)
        except OSError as error:
            if not (files.async_impl or isinstance(error, FileNotFoundError)):
                kind.clear_instance_cache()  # its one connection may be dead
            raise


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (OSError, TensorprepError):
        raise
    except Exception as error:
        if not _is_the_clients(error):
            raise
        number = errno.EACCES if "Credential" in type(error).__name__ else errno.EIO
        raise OSError(number, str(error) or type(error).__name__) from error


def _is_the_clients(error: Exception) -> bool:
    """Whether it comes from the file system's client, and not from code that reads a file."""
    if type(error).__module__.partition(".")[0] not in ("builtins", "tensorprep"):
        return True
    *_, (origin, _) = traceback.walk_tb(error.__traceback__)
    return str(origin.f_globals.get("__name__")).startswith(("fsspec", "ftplib", "paramiko"))


def _below(folder: str, path: str) -> str:
    return path[len(folder.rstrip("/")) :].removeprefix("/")


def _is_object(name: str, info: dict[str, Any]) -> bool:
    """Whether it is a file, and no marker of a folder."""
    return bool(info["type"] == "file" and not name.endswith("/"))


def _stamp(info: dict[str, Any]) -> Stamp:
    tag = next((_hashed(info[name]) for name in _TAGS if info.get(name)), UNTAGGED)
    # Whole seconds, since a listing has finer times than a look at one object.
    return info["size"], int(_seconds(info)) * 10**9, 0, tag


def _hashed(tag: object) -> int:
    return int.from_bytes(content_key(str(tag).strip('"').encode())[:8])


def _seconds(info: dict[str, Any]) -> float:
    """When the file was written, or 0 if the listing has no time that can be read."""
    time = next((info[name] for name in _TIMES if info.get(name)), 0)
    if isinstance(time, str):
        try:
            if time[:14].isdecimal():  # as FTP gives it
                time = datetime.strptime(time[:14], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
            else:
                time = datetime.fromisoformat(time)
        except ValueError:
            return 0
    return time.timestamp() if isinstance(time, datetime) else time
