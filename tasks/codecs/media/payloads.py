"""Hash an audio or video file without its tags, and without decoding it."""

import os
import struct
from collections.abc import Iterator
from typing import IO

from tensorprep.tasks.codecs.images.payloads import boxes, pieces, riff_chunks

_ID3V1_BYTES, _APE_FOOTER_BYTES = 128, 32
_SEGMENT, _CLUSTER, _BLOCKS = 0x18538067, 0x1F43B675, (0xA0, 0xA3)  # Matroska's element ids


def media_payload(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the coded samples and frames piece by piece, or nothing for an unknown format."""
    start = 0
    while (head := file.read(12)).startswith(b"ID3"):  # its size has four times seven bits
        start += 10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(head[6:10]))
        file.seek(start := start + 10 * bool(head[5] & 0x10))
    file.seek(start)
    if head[:4] in (b"RIFF", b"RF64"):
        yield from riff_chunks(file, (b"fmt ", b"data", b"movi"))
    elif head[:4] in (b"RIFX", b"FORM"):
        yield from riff_chunks(file, (b"fmt ", b"data", b"COMM", b"SSND"), "big")
    elif head[:4] == b"fLaC":
        yield from _flac(file)
    elif head[:4] == b"OggS":
        yield from _ogg(file)
    elif head[:4] == b"\x1a\x45\xdf\xa3":
        yield from _matroska(file)
    elif head[4:8] in (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip"):
        for kind, size in boxes(file):
            yield from pieces(file, size if kind == b"mdat" else 0)
    elif start or head[:1] == b"\xff":
        yield from _frames(file)


def _flac(file: IO[bytes]) -> Iterator[bytes]:
    file.read(4)
    is_last = False
    while not is_last:
        head = file.read(4)
        is_last = bool(head[0] & 0x80)
        file.seek(int.from_bytes(head[1:]), os.SEEK_CUR)
    yield from _frames(file)


def _frames(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the rest of an MP3, AAC or FLAC file, up to the ID3v1 and APE tags at its end."""
    start, end = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(max(end - _ID3V1_BYTES, 0))
    end -= _ID3V1_BYTES * (file.read(3) == b"TAG")
    file.seek(max(end - _APE_FOOTER_BYTES, 0))
    if (footer := file.read(_APE_FOOTER_BYTES)).startswith(b"APETAGEX"):
        size, _, flags = struct.unpack_from("<III", footer, 12)
        end -= size + _APE_FOOTER_BYTES * (flags >> 31)  # it may have a header too
    file.seek(start)
    rest = pieces(file, end - start)
    yield next(rest, b"").lstrip(b"\0")  # a tag may be padded beyond its size
    yield from rest


def _ogg(file: IO[bytes]) -> Iterator[bytes]:
    """Yield an Ogg file's packets, however they are cut into pages, less that of the comments."""
    packet = bytearray()
    while (head := file.read(27)).startswith(b"OggS"):
        for size in file.read(head[26]):
            packet += file.read(size)
            if size < 255:
                if not packet.startswith((b"\x03vorbis", b"OpusTags", b"\x81theora")):
                    yield bytes(packet)
                packet.clear()


def _matroska(file: IO[bytes]) -> Iterator[bytes]:
    def number() -> tuple[int, int]:
        """Read a number, and return it with and without the bit that marks its width."""
        first = file.read(1)
        width = 9 - first[0].bit_length()
        marked = int.from_bytes(first + file.read(width - 1))
        return marked, marked & ((1 << 7 * width) - 1)

    end = file.seek(0, os.SEEK_END)
    file.seek(0)
    while file.tell() < end:
        element, size = number()[0], number()[1]
        if element in _BLOCKS:
            yield from pieces(file, size)
        elif element not in (_SEGMENT, _CLUSTER):  # those are entered
            file.seek(min(file.tell() + size, end))
