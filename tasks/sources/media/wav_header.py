"""Read a WAV file to its end, if its recorder never wrote the final length into the header."""

import io
import os
import re
import struct
from typing import IO, Any

_FOLLOWS_DATA = re.compile(rb"\0?(?:[ -~]{4}(....)|ID3|TAG|APETAGEX|\0{64})", re.DOTALL)
_LEAST_LEFT = 1024  # bytes; fewer after a stated length are padding
_MOST_CHUNKS = 64


def finished(file: IO[bytes]) -> IO[bytes]:
    """The file itself, or a view of it whose header says that the samples go on to its end."""
    place = _unfinished_length(file)
    file.seek(0)
    return file if place is None else io.BufferedReader(_Patched(file, [4, place]))


def _unfinished_length(file: IO[bytes]) -> int | None:
    """The place of the samples' length, if more samples follow than it states."""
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
        if (left := end - file.seek(min(start + 8 + size, end))) <= _LEAST_LEFT * bool(size):
            break
        follower = _FOLLOWS_DATA.match(file.read(65))
        is_chunk = follower and follower[1] and int.from_bytes(follower[1], "little") <= left
        return None if is_chunk or (size and follower and not follower[1]) else start + 4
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
