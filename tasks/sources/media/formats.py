"""Tell audio and video files by their first bytes, and which library reads them."""

import os
import re
from importlib import import_module
from typing import IO, Any

from tensorprep.errors import Reject, missing_extra

AUDIO_SUFFIXES = {
    ".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".m4b", ".aac", ".aif",
    ".aiff", ".aifc", ".au", ".caf", ".sph", ".wma", ".mka",
}  # fmt: skip
VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts",
    ".flv", ".wmv", ".ogv", ".3gp",
}  # fmt: skip
SOUNDFILE = "soundfile"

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
    "gif": rb"GIF8[79]a",
    "mpeg": rb"\0\0\x01\xba",
    "mpegts": rb"G.{187}G|....G.{191}G",
}
_SIGNATURES = {name: re.compile(pattern, re.DOTALL) for name, pattern in _FORMATS.items()}
_LIBRARIES = {"soundfile": "audio", "soxr": "audio", "av": "video"}
_PEEK = 4096


def format_of(file: IO[bytes]) -> str:
    if not (start := file.read(_PEEK)):
        raise Reject("the file is empty")
    while start.startswith(b"ID3"):  # a tag, with its size in four times seven bits
        size = sum(byte << shift for byte, shift in zip(start[6:10], (21, 14, 7, 0), strict=False))
        file.seek(10 + size - len(start), os.SEEK_CUR)
        start = file.read(_PEEK)
    file.seek(0)
    for begun in (start, start.lstrip(b"\0")):  # an MP3's tag may be padded beyond its size
        if name := next(
            (n for n, signature in _SIGNATURES.items() if signature.match(begun)), None
        ):
            return name
    raise Reject("the file is not audio or video in a supported format")


def library(name: str, purpose: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        extra = _LIBRARIES[name]
        packages = " ".join(package for package, own in _LIBRARIES.items() if own == extra)
        raise missing_extra(purpose, packages, extra) from None
