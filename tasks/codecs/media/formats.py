"""Tell audio and video files by their first bytes, and read their streams through PyAV."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tensorprep.errors import Reject
from tensorprep.tasks.codecs.library import library

AUDIO_SUFFIXES = {
    ".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".m4b", ".aac", ".aif",
    ".aiff", ".aifc", ".au", ".caf", ".sph", ".wma", ".mka", ".amr", ".ac3", ".wv", ".ape", ".tta",
    ".w64",
}  # fmt: skip
VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts",
    ".flv", ".wmv", ".ogv", ".3gp",
}  # fmt: skip
SOUNDFILE = "soundfile"
CUT_SHORT = "the file is cut short"

# By FFmpeg's names. It is never left to guess: some of its formats name other files to open.
_FORMATS = {
    SOUNDFILE: rb"(RIFF|RIFX|RF64)....WAVE|fLaC|FORM....AIF|\.snd|caff|NIST_1A|riff"
    rb"|OggS.{24}(\x01vorbis|OpusHead)|\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{11,36}(Xing|Info)",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "mp3": rb"\xff[\xe2-\xff]",  # it does not state its length, which libsndfile would misjudge
    "mov": rb"....(ftyp|moov|mdat|free|wide|skip)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI",
    "ogg": rb"OggS",
    "flv": rb"FLV",
    "asf": rb"\x30\x26\xb2\x75",
    "amr": rb"#!AMR",
    "ac3": rb"\x0b\x77",
    "wv": rb"wvpk",
    "ape": rb"MAC ",
    "tta": rb"TTA1",
    "gif": rb"GIF8[79]a",
    "mpeg": rb"\0\0\x01\xba",
    "mpegts": rb"G.{187}G|....G.{191}G",
}
RARE_SOUNDS = ("amr", "ac3", "wv", "ape", "tta")
# libsndfile knows these containers, but not every codec in them.
_ALSO_FFMPEGS = {b"RIFF": "wav", b"RF64": "wav", b"FORM": "aiff", b"caff": "caf", b".snd": "au"}

_STATE_THEIR_LENGTH = ("mov", "matroska", "avi", "flv")
_ALSO_FFMPEGS |= {b"NIST": "nistsphere", b"riff": "w64", b"OggS": "ogg"}
_SIGNATURES = {name: re.compile(pattern, re.DOTALL) for name, pattern in _FORMATS.items()}
_XING = re.compile(rb"\xff.{12,37}(?:Xing|Info)...[\x03\x07\x0b\x0f]....(....)", re.DOTALL)
_PEEK, _MAX_OGG_PAGE, _MOST_TAG_BYTES = 4096, 2**16, 512


def format_of(file: IO[bytes]) -> str:
    """Return FFmpeg's name for a file's format, or `SOUNDFILE` if that library reads it."""
    if not (start := file.read(_PEEK)):
        raise Reject("the file is empty")
    while start.startswith(b"ID3"):  # a tag, with its size in four times seven bits
        size = sum(byte << shift for byte, shift in zip(start[6:10], (21, 14, 7, 0), strict=False))
        file.seek(10 + size - len(start), os.SEEK_CUR)
        start = file.read(_PEEK)
    # An MP3's tag may be padded beyond its size.
    if not (name := _signed(start) or _signed(start := start.lstrip(b"\0"))):
        raise Reject("the file is not audio or video in a supported format")
    # Of files that were joined end to end, libsndfile would read only the first.
    if name == SOUNDFILE and start.startswith(b"OggS"):
        name = name if _last_page(file)[14:18] == start[14:18] else "ogg"  # the stream's number
    elif name == SOUNDFILE and (stated := _XING.match(start)):
        rest = -file.tell() + file.seek(0, os.SEEK_END)
        name = name if rest + len(start) < int.from_bytes(stated[1]) + _MOST_TAG_BYTES else "mp3"
    file.seek(0)
    return name


def ffmpeg_format_of(file: IO[bytes]) -> str | None:
    """Return FFmpeg's name for the container of a file that libsndfile cannot open."""
    file.seek(0)
    name = _ALSO_FFMPEGS.get(file.read(4))
    file.seek(0)
    return name


def _signed(start: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(start)), None)


def _last_page(ogg: IO[bytes]) -> bytes:
    """Return an Ogg file's last page, and reject the file if that is shorter than it states."""
    ogg.seek(max(ogg.seek(0, os.SEEK_END) - _MAX_OGG_PAGE, 0))
    page = (end := ogg.read())[end.rfind(b"OggS") :]
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise Reject(CUT_SHORT)
    return page


@contextmanager
def open_container(file: IO[bytes], format_name: str) -> Iterator[Any]:
    av = library("av", "Reading video, M4A, a rare codec, or an MP3 that states no length")
    try:
        with av.open(file, "r", format=format_name, metadata_errors="ignore") as container:
            yield container
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise Reject(f"the file cannot be decoded: {error.strerror}") from error


def stated_seconds(container: Any) -> float | None:
    return container.duration / 1e6 if (container.duration or 0) > 0 else None


def decoded(container: Any, stream: Any) -> Iterator[Any]:
    """Yield a stream's frames, and reject damage or a cut, which FFmpeg itself would pass over."""
    end = 0.0
    for packet in container.demux():
        end = max(end, packet_end(packet))
        if packet.stream is not stream:
            continue
        if packet.is_corrupt:
            raise Reject(f"{CUT_SHORT} or damaged at {end:.1f} s")
        for frame in packet.decode():
            if frame.is_corrupt:
                raise Reject(f"the file is damaged at {end:.1f} s")
            yield frame
    is_stated = container.format.name.startswith(_STATE_THEIR_LENGTH)
    if (
        is_stated
        and (stated := stated_seconds(container))
        and end < min(stated - 0.5, 0.99 * stated)
    ):
        raise Reject(f"{CUT_SHORT}: it ends after {end:.1f} of {stated:.1f} s")


def packet_end(packet: Any) -> float:
    if (start := packet.dts if packet.pts is None else packet.pts) is None:
        return 0.0
    base = packet.time_base
    return float((start + (packet.duration or 0)) * base.numerator / base.denominator)
