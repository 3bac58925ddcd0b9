"""Tell which files are images, and hash those. A file is read only if it is new."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal, TypeAlias

from tensorprep.errors import explained
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.index.memo import hash_content
from tensorprep.storage.keys import content_key
from tensorprep.tasks.codecs.images.payloads import IMAGE_PAYLOADS, payload_key
from tensorprep.tasks.core.files.listing import File, Files, suffix_of
from tensorprep.tasks.core.files.opening import open_file, read_file
from tensorprep.tasks.sources.base.cache import GONE, PartCache

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif",
    ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm",
}  # fmt: skip

# A file's key, its payload's key and its header, as plain values; None if it is no image.
Examined: TypeAlias = tuple[bytes, bytes, int, int, tuple[str, ...]] | None
Finding: TypeAlias = Examined | Literal[False]  # the last if the file has gone since the listing


def findings(files: Files, cache: PartCache, *, may_guess: bool) -> Iterator[tuple[File, Finding]]:
    """Yield each file with what it holds. If it `may_guess`, new files go by their names."""
    return zip(files, cache.read(examine, files, _guess if may_guess else None), strict=True)


def examine(path: str, copy: str | None = None) -> Finding:
    """Return what the file holds. An object that is an image is also saved as `copy`, if given."""
    with suppress(FileNotFoundError):
        if not is_url(path):
            with open_file(path) as file:
                return _examined(file, path)
        if suffix_of(path) not in IMAGE_SUFFIXES and not starts_like_an_image(path):
            return None
        if (found := _examined(io.BytesIO(content := read_file(path)), path)) and copy:
            with explained(f"write {copy}"):
                Path(copy).write_bytes(content)
        return found
    return GONE


def starts_like_an_image(path: str) -> bool:
    """Return whether the file's first bytes are those of an image."""
    from tensorprep.tasks.codecs.images.formats import sniff

    return sniff(read_file(path, 64)) is not None


def _guess(file: File) -> Examined:
    key = content_key(f"unread {file.id}".encode())
    return (key, key, 0, 0, ()) if file.suffix in IMAGE_SUFFIXES else None


def image_payload_key(file: IO[bytes]) -> bytes | None:
    """Return the key of an image file without its metadata, if its format has any."""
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
