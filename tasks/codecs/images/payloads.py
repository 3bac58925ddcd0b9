"""Hash an image file without its metadata, and without decoding it.

A file's payload is its coded pixels or samples. Files with one payload share a split.
"""

import os
import struct
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import IO, Literal, TypeAlias

from blake3 import blake3

from tensorprep.storage.keys import KEY_BYTES, content_key

Payload: TypeAlias = Callable[[IO[bytes]], Iterator[bytes]]  # gives it piece by piece

_PIECE_BYTES = 2**20
_JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE}  # the APPn and comment segments
_JPEG_SCAN, _JPEG_END = 0xDA, b"\xff\xd9"
_GIF_METADATA = (b"\xfe", b"\xff")  # the comment and application extensions


def payload_key(file: IO[bytes], payload: Payload | None) -> bytes | None:
    """Return the hash of a file's payload, or None if its format has none or is not followed."""
    hasher = blake3()
    file.seek(0)
    with suppress(struct.error, LookupError, ValueError, OverflowError):
        for piece in payload(file) if payload else ():
            hasher.update(piece)
        if (key := hasher.digest(KEY_BYTES)) != content_key(b""):
            return key
    return None


def pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield the next `size` bytes, or as many as there are."""
    while size > 0 and (piece := file.read(min(size, _PIECE_BYTES))):
        size -= len(piece)
        yield piece


def riff_chunks(
    file: IO[bytes], kinds: Container[bytes], order: Literal["little", "big"] = "little"
) -> Iterator[bytes]:
    """Yield the content of a RIFF or AIFF file's chunks, or lists, of some kinds."""
    start = 12
    while file.seek(start) and len(head := file.read(8)) == 8:
        size = int.from_bytes(head[4:], order)
        if not size and head[:4] in (b"data", b"LIST", b"SSND"):
            size = 2**32  # it was written as a stream, and goes on to the end
        start += 8 + size + size % 2
        kind, size = (file.read(4), size - 4) if head[:4] == b"LIST" else (head[:4], size)
        if kind in kinds:
            yield from pieces(file, size)


def boxes(file: IO[bytes], end: int | None = None) -> Iterator[tuple[bytes, int]]:
    """Yield the type and size of each further MP4 or HEIF box, with the file at its content."""
    start, end = file.tell(), end or file.seek(0, os.SEEK_END)
    while start + 8 <= end:
        file.seek(start)
        size, kind = struct.unpack(">I4s", file.read(8))
        size = struct.unpack(">Q", file.read(8))[0] if size == 1 else size or end - start
        start += max(size, 8)
        yield kind, min(start, end) - file.tell()


def _jpeg(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(2)
    while True:
        while (marker := file.read(1)[0]) == 0xFF:
            pass
        if marker == _JPEG_SCAN:
            break
        segment = file.read(max(int.from_bytes(file.read(2)) - 2, 0))
        if marker not in _JPEG_METADATA:
            yield segment
    yield file.read().partition(_JPEG_END)[0]  # phones put thumbnails and videos after the end


def _png(file: IO[bytes]) -> Iterator[bytes]:
    start, kind = 8, b""
    while kind != b"IEND" and file.seek(start) and len(head := file.read(8)) == 8:
        size, kind = struct.unpack(">I4s", head)
        start += size + 12
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"fdAT"):
            yield from pieces(file, size)


def _gif(file: IO[bytes]) -> Iterator[bytes]:
    def palette(flags: int) -> bytes:
        return file.read(6 << (flags & 7) if flags & 0x80 else 0)

    def blocks() -> bytes:
        return b"".join(iter(lambda: file.read(file.read(1)[0]), b""))

    screen = file.read(13)[6:]
    yield screen + palette(screen[4])
    while (kind := file.read(1)) in (b"!", b","):
        if kind == b",":
            yield (frame := file.read(9)) + palette(frame[8]) + file.read(1) + blocks()
        elif file.read(1) in _GIF_METADATA:
            blocks()
        else:
            yield blocks()


def _tiff(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the coded pixels of a TIFF's first page, which is the one that is loaded."""
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        yield repr((page.shape, page.dtype)).encode()
        yield b"" if page.colormap is None else page.colormap.tobytes()
        for start, size in zip(page.dataoffsets, page.databytecounts, strict=True):
            file.seek(start)
            yield from pieces(file, size)


def _heif(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a HEIF file's coded pictures. Two tables tell them from the metadata among them."""
    content = file.read()
    file.seek(0)
    meta = {kind: (file.tell(), size) for kind, size in boxes(file)}[b"meta"]
    file.seek(meta[0] + 4)
    tables = {kind: (file.tell(), size) for kind, size in boxes(file, sum(meta))}

    def number(width: int) -> int:
        if len(digits := file.read(width)) < width:
            raise ValueError("the table is cut short")
        return int.from_bytes(digits)

    file.seek(tables[b"iinf"][0])
    number(4 if number(4) >> 24 else 2)
    pictures = set()
    for _ in boxes(file, sum(tables[b"iinf"])):
        item, _protection = number(2 if number(4) >> 24 == 2 else 4), number(2)
        if file.read(4) in (b"av01", b"hvc1"):
            pictures.add(item)
    file.seek(tables[b"iloc"][0])
    version, widths = number(4) >> 24, number(2)
    offset, length, base, index = (widths >> shift & 15 for shift in (12, 8, 4, 0))
    for _ in range(number(2 if version < 2 else 4)):
        item, _method = number(2 if version < 2 else 4), number(4 if version else 2)
        origin = number(base)
        for _ in range(number(2) if length else 0):
            number(index if version else 0)
            start, count = origin + number(offset), number(length)
            if item in pictures:
                yield content[start : start + count]


# By Pillow's names for the formats.
IMAGE_PAYLOADS: dict[str | None, Payload] = {
    "JPEG": _jpeg,
    "PNG": _png,
    "GIF": _gif,
    "TIFF": _tiff,
    "WEBP": lambda file: riff_chunks(file, (b"VP8 ", b"VP8L", b"ALPH", b"ANMF")),
    "AVIF": _heif,
    "HEIF": _heif,
}
