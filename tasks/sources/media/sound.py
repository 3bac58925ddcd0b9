"""Decode a file's sound as a stream, into one channel at a given rate."""

import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import chain, pairwise
from typing import IO, Any, TypeAlias

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.sources.media.containers import (
    CUT_SHORT,
    decoded,
    open_container,
    stated_seconds,
)
from tensorprep.tasks.sources.media.formats import SOUNDFILE, format_of, library

MAX_VALUES = 2**29  # 2 GiB, or nine hours at 16 kHz
_NO_SOUND = "the file holds no sound"
_BLOCK = 2**17
_UNKNOWN_LENGTH = 0x7FFF0000  # from there on, as a program states it that writes to a pipe
_MAX_OGG_PAGE = 2**16
_MP3_SLACK = 2 * 1152  # two frames
_LACKING = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)

# The rate, the seconds that the header states or 0, and blocks of [time, channels].
_Sound: TypeAlias = tuple[int, float, Generator[Array, None, None]]


def decode_sound(file: IO[bytes], rate: int, length: int | None) -> Array:
    """Cut or padded to `length`, if there is one."""
    pieces, count = [], 0
    with _opened(file) as (own_rate, seconds, blocks), closing(blocks):
        _require_short(length or seconds * rate)
        for piece in _resampled(map(_mono, blocks), own_rate, rate):
            pieces.append(piece)
            _require_short(count := count + len(piece))
            if length and count >= length:
                break
    if not count:
        raise Reject(_NO_SOUND)
    wave = np.concatenate([*pieces, np.zeros(max((length or 0) - count, 0), np.float32)])[:length]
    if not np.isfinite(wave.sum()):
        raise Reject("the sound has values that are NaN or infinite")
    return wave


def sound_seconds(file: IO[bytes]) -> float:
    """As the header has it; 0 if that is unknown."""
    try:
        with _opened(file) as (_, seconds, _):
            return seconds
    except Reject:
        return 0


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[_Sound]:
    if (format_name := format_of(file)) != SOUNDFILE:
        with open_container(file, format_name) as container:
            if not (stream := container.streams.best("audio")) or not stream.codec_context:
                raise Reject(_NO_SOUND)
            frames = decoded(container, stream)
            if not (first := next(frames, None)):  # it has the true rate, which a header may not
                raise Reject(_NO_SOUND)
            yield first.rate, stated_seconds(container) or 0, _gathered(chain([first], frames))
        return
    soundfile = library("soundfile", "Reading audio")
    if _ends_within_an_ogg_page(file):
        raise Reject(CUT_SHORT)
    try:
        with soundfile.SoundFile(_descriptor(file)) as sound:
            # Else soundfile seeks after each block, which garbles what follows in an MP3.
            sound.seekable = lambda: False
            seconds = sound.frames / sound.samplerate if sound.frames < 2**62 else 0
            yield sound.samplerate, seconds, _blocks(sound)
    except soundfile.LibsndfileError as error:
        raise Reject(f"the file cannot be decoded: {error.error_string.rstrip('.')}") from error


def _ends_within_an_ogg_page(file: IO[bytes]) -> bool:
    """A page's header ends with the number of its segments, and the size of each."""
    page = b""
    if file.read(4) == b"OggS":
        file.seek(max(file.seek(0, os.SEEK_END) - _MAX_OGG_PAGE, 0))
        page = (end := file.read())[end.rfind(b"OggS") :]
    file.seek(0)
    return bool(page) and (
        len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    )


def _descriptor(file: IO[bytes]) -> Any:
    """With one, libsndfile reads without calling back into Python."""
    try:
        os.lseek(file.fileno(), 0, os.SEEK_SET)
    except io.UnsupportedOperation:
        return file
    return os.dup(file.fileno())


def _blocks(sound: Any) -> Generator[Array, None, None]:
    """libsndfile reads what there is of a file that is cut short, and only makes a note of it."""
    count = 0
    sizes = ((int(stated), int(held)) for stated, held in _LACKING.findall(sound.extra_info))
    if any(held + 1 < stated < _UNKNOWN_LENGTH for stated, held in sizes):
        raise Reject(CUT_SHORT)
    dtype = "int16" if sound.subtype == "PCM_16" else "float32"
    while len(block := sound.read(min(_BLOCK, sound.frames - count), dtype, always_2d=True)):
        count += len(block)
        yield block
        if count == sound.frames:
            return
    if count + _MP3_SLACK * (sound.format == "MP3") < sound.frames < 2**62:
        raise Reject(f"{CUT_SHORT} or damaged")


def _gathered(frames: Iterator[Any]) -> Generator[Array, None, None]:
    av = library("av", "")
    waiting, as_floats = av.AudioFifo(), av.AudioResampler("flt")
    for frame in chain(frames, [None]):
        try:
            if frame:
                frame.pts = None  # or a gap would be an error
                waiting.write(frame)
        except ValueError:
            raise Reject("the sound changes its rate or its channels on the way") from None
        if waiting.samples >= (_BLOCK if frame else 1):
            for block in as_floats.resample(waiting.read()):
                yield block.to_ndarray().reshape(block.samples, -1)


def _mono(block: Array) -> Array:
    """Several times faster than `mean`, which is slow over a short last axis."""
    first, *others = block.T
    total = first.astype(np.float32)
    for channel in others:
        total += channel
    total *= 1 / block.shape[1] / (2**15 if block.dtype == np.int16 else 1)
    return np.asarray(total)


def _resampled(blocks: Iterator[Array], old: int, new: int) -> Iterator[Array]:
    if old == new:
        yield from blocks
        return
    if old < 100:
        raise Reject(f"the file states a rate of {old} Hz")
    stream = library("soxr", "Resampling audio").ResampleStream(old, new, 1)
    for block, following in pairwise(chain(blocks, [None])):
        yield stream.resample_chunk(block, last=following is None)


def _require_short(values: float) -> None:
    if values > MAX_VALUES:
        raise Reject(
            f"the sound would take over {MAX_VALUES >> 28} GiB; cut the file, or set `seconds` or "
            "a lower `rate`"
        )
