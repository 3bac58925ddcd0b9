"""Tell which files are images, and hash those. A file is read only if it is new."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal, TypeAlias

import numpy as np

from tensorprep.errors import explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import is_settled, stamp
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, RemotePath, is_url
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo, hash_content
from tensorprep.storage.keys import content_key
from tensorprep.tasks.codecs.images.payloads import IMAGE_PAYLOADS, payload_key
from tensorprep.tasks.core.files.listing import File, Files
from tensorprep.tasks.core.files.opening import open_file
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.remote import starts_like_an_image

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif",
    ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm",
}  # fmt: skip

# A file's key, its payload's key and its header, as plain values; None if it is no image.
Examined: TypeAlias = tuple[bytes, bytes, int, int, tuple[str, ...]] | None
Finding: TypeAlias = Examined | Literal[False]  # the last if the file has gone since the listing
_AT_ONCE = 1024
_PEEKED_BYTES = 2**20  # of a larger object, the start tells whether it is worth downloading


def image_memo(source: SourceSpec, index: Index, *, adds: bool = False) -> FileMemo[Finding]:
    return FileMemo(index, "image files", source.url or source.memo_name, _local, adds=adds)


def findings(
    files: Files, source: SourceSpec, index: Index, unread: list[Files] | None
) -> Iterator[tuple[File, Finding]]:
    """With `unread`, new files are put there, and taken for what their names say."""
    left = np.zeros(len(files), bool)
    with image_memo(source, index) as memo:
        for rows in scratch.spans(len(files), _AT_ONCE):
            page, due = files[rows], []
            found = [memo.known(file.path, stamp(file.status)) for file in page]
            for at in (at for at, known in enumerate(found) if not known):
                if (settled := is_settled(page[at].status)) and unread is not None:
                    found[at], left[rows.start + at] = (_guess(page[at]),), True
                else:
                    due.append((at, settled))
            for (at, settled), new in zip(due, examine([page[at] for at, _ in due]), strict=True):
                found[at] = (new,)
                if settled and new is not False:
                    memo.learn(page[at].path, stamp(page[at].status), new)
            yield from ((file, known[0]) for file, known in zip(page, found, strict=True) if known)
    if unread is not None and left.any():
        unread[:] = [files.take(np.flatnonzero(left))]


def examine(files: list[File], copies: dict[str, str] | None = None) -> Iterator[Finding]:
    """An object that is an image is also saved where `copies` says, by its id."""
    if not (files and is_url(files[0].path)):
        yield from (_local(file.path) for file in files)
        return
    pool = ThreadPoolExecutor(TRANSFERS_AT_ONCE)
    try:
        yield from pool.map(_remote, files, [(copies or {}).get(file.id) for file in files])
    finally:
        pool.shutdown(cancel_futures=True)


def _guess(file: File) -> Examined:
    key = content_key(f"unread {file.id}".encode())
    return (key, key, 0, 0, ()) if file.suffix in IMAGE_SUFFIXES else None


def image_payload_key(file: IO[bytes]) -> bytes | None:
    """The key of an image file without its metadata, if its format has any."""
    from tensorprep.tasks.codecs.images.formats import sniff

    file.seek(0)
    return payload_key(file, IMAGE_PAYLOADS.get(sniff(file.read(64))))


def _examined(file: IO[bytes], name: str) -> Examined:
    from tensorprep.tasks.codecs.images.headers import read_header  # a rerun needs no Pillow

    if not (header := read_header(file, name)):
        return None
    file.seek(0)
    key = hash_content(file)
    return key, (header.pixels and image_payload_key(file)) or key, *header


def _local(path: str) -> Finding:
    with explained(f"read {path}"), suppress(FileNotFoundError), open_file(path) as file:
        return _examined(file, path)
    return False


def _remote(file: File, copy: str | None) -> Finding:
    with explained(f"read {file.path}"):
        try:
            is_doubtful = file.status.st_size > _PEEKED_BYTES and file.suffix not in IMAGE_SUFFIXES
            if is_doubtful and not starts_like_an_image(file.path):
                return None
            content = RemotePath(file.path).read_bytes()
        except FileNotFoundError:
            return False
    if (found := _examined(io.BytesIO(content), file.path)) and copy:
        with explained(f"write {copy}"):
            Path(copy).write_bytes(content)
    return found
