"""Read a WAV file to its end, if its recorder never wrote the final length into the header."""

import io
import os
import re
import struct
from typing import IO, Any

_CHUNK = re.compile(rb"\0{0,3}[ -~\xa9]{4}(....)", re.DOTALL)
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_MOST_CHUNKS, _PADDING = 64, 1024


def finished(file: IO[bytes]) -> IO[bytes]:
    """Return the file, or a view of it whose header says that the samples go on to its end."""
    place = _unfinished_length(file)
    file.seek(0)
    return file if place is None else io.BufferedReader(_Patched(file, [4, place]))


def _unfinished_length(file: IO[bytes]) -> int | None:
    """Return the place of the samples' length, if more samples follow than it states."""
    end, start = file.seek(0, os.SEEK_END), 12
    file.seek(0)
    if not re.match(rb"RIFF....WAVE", file.read(12), re.DOTALL):
        return None
    for _ in range(_MOST_CHUNKS):
        if file.seek(start) + 8 > end:
            break
        kind, size = struct.unpack("<4sI", file.read(8))
        if kind != b"data":
            start += 8 + size + size % 2
            continue
        left = end - file.seek(min(start + 8 + size, end))
        chunk = _CHUNK.match(head := file.read(12))
        file.seek(max(end - _PADDING, 0))
        is_tag = head.startswith(_TAGS) or (chunk and int.from_bytes(chunk[1], "little") <= left)
        # After a stated length, a shorter or an even rest is likelier junk than sound.
        is_junk = left <= size or (size and len({*file.read()}) == 1)
        return None if is_tag or is_junk else start + 4
    return None


class _Patched(io.RawIOBase):
    """A file with the mark for an unknown length, four bytes of 255, at some places."""

    def __init__(self, file: IO[bytes], places: list[int]) -> None:
        self._file, self._patched = file, [place + at for place in places for at in range(4)]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, content = self._file.tell(), bytearray(self._file.read(len(buffer)))
        for place in self._patched:
            if start <= place < start + len(content):
                content[place - start] = 255
        buffer[: len(content)] = content
        return len(content)
