"""Objects behind an fsspec URL, with as much of a Path's manner as the store needs."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any, TypeAlias
from urllib.parse import urlsplit

from tensorprep.errors import TensorprepError, UsageError, missing_extra
from tensorprep.storage.keys import content_key

Stamp: TypeAlias = tuple[int, int, int, int]  # size, two times in nanoseconds, and an identity

TRANSFERS_AT_ONCE = 16
_BLOCK_BYTES = 2**14  # an artifact's outline takes a few small reads
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "created")
_TAGS = ("ETag", "etag", "generation")


def is_url(place: object) -> bool:
    return isinstance(place, str) and "://" in place and not place.startswith("file://")


def checked_url(url: str) -> str:
    """URLs go into records, logs and flow parameters, and so must hold no secret."""
    parts = urlsplit(url)
    if parts.scheme in ("http", "https"):  # a web server need not say when a file has changed
        raise UsageError("A web address cannot be a source or a store. Download the data first.")
    if "@" in parts.netloc or "?" in url or "::" in url or not parts.netloc:
        raise UsageError(
            f"Give a plain URL such as {parts.scheme or 's3'}://bucket/folder, without a user, a "
            "password or a query. Credentials come from the environment or ~/.aws."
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
            with self._files() as files:
                info = files.info(self.url)
        except FileNotFoundError:
            return None
        return _stamp(info) if info["type"] == "file" else None

    def children(self) -> dict[str, Stamp | None]:
        """None for a folder."""
        try:
            with self._files() as files:
                found = files.ls(self.url, detail=True)
        except FileNotFoundError:
            return {}
        return {
            info["name"].rstrip("/").rpartition("/")[2]: _stamp(info)
            if info["type"] == "file"
            else None
            for info in found
        }

    def descendants(self) -> dict[str, Stamp]:
        """By their names below this one, from one paged listing. "" is this very object."""
        with self._files() as files:
            start = len(files._strip_protocol(self.url).rstrip("/")) + 1
            found = files.find(self.url, detail=True)
        return {
            name[start:]: _stamp(info) for name, info in found.items() if _is_object(name, info)
        }

    def level(self) -> tuple[dict[str, Stamp], list[str]]:
        """The objects right below this prefix, and the prefixes."""
        with self._files() as files:
            start = len(files._strip_protocol(self.url).rstrip("/")) + 1
            try:
                found = [(info["name"][start:], info) for info in files.ls(self.url, detail=True)]
            except FileNotFoundError:
                found = []
        objects = {n: _stamp(info) for n, info in found if _is_object(info["name"], info)}
        prefixes = (name.rstrip("/") for name, info in found if info["type"] != "file")
        return objects, list(filter(None, prefixes))

    @contextmanager
    def open(self, mode: str = "rb") -> Iterator[IO[bytes]]:
        with self._files() as files, files.open(self.url, mode, block_size=_BLOCK_BYTES) as file:
            yield file

    def read_bytes(self) -> bytes:
        with self._files() as files:
            return bytes(files.cat_file(self.url))

    def download(self, path: Path) -> None:
        with self._files() as files:
            files.get_file(self.url, os.fspath(path))

    def upload(self, path: Path) -> None:
        """An object appears whole or not at all."""
        with self._files() as files:
            files.put_file(os.fspath(path), self.url)

    def unlink(self, missing_ok: bool = True) -> None:
        try:
            with self._files() as files:
                files.rm_file(self.url)
        except FileNotFoundError:
            if not missing_ok:
                raise

    @contextmanager
    def _files(self) -> Iterator[Any]:
        """Its file system, whose troubles all come out as OSError."""
        import fsspec

        protocol = self.url.partition("://")[0]
        try:
            files = fsspec.filesystem(protocol, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            if protocol in ("s3", "s3a"):
                raise missing_extra("Reading from S3", "s3fs", "s3") from None
            raise UsageError(f"Cannot open {self.url}: {error}.") from None
        try:
            yield files
        except (OSError, TensorprepError):
            raise
        except Exception as error:
            if type(error).__module__.partition(".")[0] in ("builtins", "tensorprep"):
                raise  # not the client's, but of the code that reads the file
            number = errno.EACCES if "Credential" in type(error).__name__ else errno.EIO
            raise OSError(number, str(error)) from error


def _is_object(name: str, info: dict[str, Any]) -> bool:
    """And no marker of a folder."""
    return bool(info["type"] == "file" and not name.endswith("/"))


def _stamp(info: dict[str, Any]) -> Stamp:
    time = next((info[name] for name in _TIMES if info.get(name)), 0)
    time = datetime.fromisoformat(time) if isinstance(time, str) else time
    seconds = time.timestamp() if isinstance(time, datetime) else time
    tag = str(next((info[name] for name in _TAGS if info.get(name)), seconds)).strip('"')
    # Whole seconds, since a listing has finer times than a look at one object.
    return info["size"], int(seconds) * 10**9, 0, int.from_bytes(content_key(tag.encode())[:8])
