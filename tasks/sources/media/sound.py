"""Decode a file's sound as a stream, into one channel at a given rate."""

import io
import os
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice, pairwise
from typing import IO, Any, TypeAlias

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.sources.media.containers import decoded, open_container, stated_seconds
from tensorprep.tasks.sources.media.formats import CUT_SHORT, SOUNDFILE, format_of, library

MAX_VALUES = 2**29  # 2 GiB, or nine hours at 16 kHz
_NO_SOUND = "the file holds no sound"
_BLOCK = 2**17
_UNKNOWN_LENGTH = 0x7FFF0000  # from there on, as a program states it that writes to a pipe
_turn, _FRAMES_IN_A_TURN = threading.Lock(), 256
_LEAST_GAP = 0.1  # seconds; a shorter one is a clock's rounding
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
    try:
        with soundfile.SoundFile(_descriptor(file)) as sound:
            # Else soundfile seeks after each block, which garbles what follows in an MP3.
            sound.seekable = lambda: False
            seconds = sound.frames / sound.samplerate if sound.frames < 2**62 else 0
            yield sound.samplerate, seconds, _blocks(sound)
    except soundfile.LibsndfileError as error:
        raise Reject(f"the file cannot be decoded: {error.error_string.rstrip('.')}") from error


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
    """In large blocks, and with silence where the file has a gap in time."""
    av = library("av", "")
    waiting, as_floats, due = av.AudioFifo(), av.AudioResampler("flt"), None

    def blocks() -> Iterator[Array]:
        for block in as_floats.resample(waiting.read()) if waiting.samples else ():
            yield block.to_ndarray().reshape(block.samples, -1)

    for frame in chain.from_iterable(iter(partial(_some_of, frames), [])):
        time = frame.time
        gap = time - due if time is not None and due is not None else 0
        if gap > _LEAST_GAP or waiting.samples >= _BLOCK:
            yield from blocks()
        for left in range(round(gap * frame.rate) * (gap > _LEAST_GAP), 0, -_BLOCK):
            yield np.zeros((min(left, _BLOCK), 1), np.float32)
        due, frame.pts = None if time is None else time + frame.samples / frame.rate, None
        try:
            waiting.write(frame)
        except ValueError:
            raise Reject("the sound changes its rate or its channels on the way") from None
    yield from blocks()


def _some_of(frames: Iterator[Any]) -> list[Any]:
    """Threads take turns. PyAV frees the GIL for each tiny frame, and they would fight over it."""
    with _turn:
        return list(islice(frames, _FRAMES_IN_A_TURN))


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
