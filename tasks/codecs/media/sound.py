"""Decode a file's sound as a stream, into one channel at a given rate."""

import io
import os
import re
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice, pairwise
from typing import IO, Any, NamedTuple

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.library import library
from tensorprep.tasks.codecs.media.channels import inverted_channels, mono
from tensorprep.tasks.codecs.media.formats import (
    CUT_SHORT,
    RARE_SOUNDS,
    SOUNDFILE,
    decoded,
    ffmpeg_format_of,
    format_of,
    open_container,
    stated_seconds,
)
from tensorprep.tasks.codecs.media.wav_header import finished

MAX_VALUES = 2**29  # 2 GiB, or nine hours at 16 kHz
_NO_SOUND = "the file holds no sound"
_BY_FFMPEG = "Decoded by FFmpeg, since libsndfile lacks the codec"
_BLOCK = 2**17
_UNKNOWN_LENGTH = 0x7FFF0000  # from there on, as a program states it that writes to a pipe
_turn, _FRAMES_IN_A_TURN = threading.Lock(), 256
_LEAST_GAP = 0.1  # seconds; a shorter one is a clock's rounding
_MP3_SLACK = 2 * 1152  # two frames
_LACKING = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)

_LEAST_DELAY = 0.04  # seconds between the starts of a video and of its sound: about a frame
_RUN_UP = 0.5  # seconds; after a jump, a decoder needs some frames to be right
_SEEK_EXACTLY = ("mov", "matroska")


class _Sound(NamedTuple):
    rate: int
    seconds: float  # that the header states, or 0
    is_mono: bool
    blocks: Generator[Array, None, None]  # of [time, channels]
    start: float = 0  # the time of the first block, by the video's clock if there is one
    mend: str = ""  # what is done about a flaw of the file


def decode_sound(
    file: IO[bytes], rate: int, length: int | None, start: float = 0, seconds: float | None = None
) -> Array:
    """Return the `seconds` from `start` on, or all from there, cut or padded to any `length`."""
    pieces, count = [], 0
    with _opened(file, max(start - _RUN_UP, 0)) as sound, closing(sound.blocks):
        _require_short(length or (seconds or sound.seconds - start) * rate)
        first = round((start - sound.start) * sound.rate)
        part = _cut(mono(sound.blocks), first, seconds and round(seconds * sound.rate))
        for piece in _resampled(part, sound.rate, rate):
            pieces.append(piece)
            _require_short(count := count + len(piece))
            if length and count >= length:
                break
    if not count:
        raise Reject(f"{_NO_SOUND} after {start:g} s" if start else _NO_SOUND)
    wave = np.concatenate([*pieces, np.zeros(max((length or 0) - count, 0), np.float32)])[:length]
    if not np.isfinite(wave.sum()):
        raise Reject("the sound has values that are NaN or infinite")
    return wave


def sound_traits(file: IO[bytes]) -> tuple[float, str]:
    """Return the seconds that a file's header states, or 0, and what decoding mends in it."""
    with suppress(Reject), _opened(file, 0) as sound, closing(sound.blocks):
        if sound.mend or sound.is_mono:
            return sound.seconds, sound.mend
        cancels = any(map(inverted_channels, sound.blocks))  # of the very blocks that are mixed
        return sound.seconds, "A channel that would cancel another is inverted" * cancels
    return 0, ""


@contextmanager
def _opened(file: IO[bytes], start: float) -> Iterator[_Sound]:
    """Open a file's sound, whose blocks then begin at `start` or earlier."""
    mend = ""
    if (format_name := format_of(file)) == SOUNDFILE:
        soundfile, whole = library("soundfile", "Reading audio"), finished(file)
        sound = None
        try:
            with soundfile.SoundFile(_descriptor(whole)) as sound:
                mend = "Read past the length in an unfinished header" * (whole is not file)
                yield _of_soundfile(sound, start)._replace(mend=mend)
                return
        except soundfile.LibsndfileError as error:
            if sound is not None or not (other := ffmpeg_format_of(file)) or not find_spec("av"):
                raise Reject(
                    f"the file cannot be decoded: {error.error_string.rstrip('.')}"
                ) from error
        format_name, mend = other, _BY_FFMPEG
    with open_container(file, format_name) as container:
        found = _of_container(container, start)
        yield found._replace(mend=found.mend or mend or _BY_FFMPEG * (format_name in RARE_SOUNDS))


def _of_soundfile(sound: Any, start: float) -> _Sound:
    rate, is_stated = sound.samplerate, sound.frames < 2**62
    # In Vorbis, libsndfile may land on another sample than it says.
    can_seek = start and is_stated and sound.seekable() and sound.subtype != "VORBIS"
    first = sound.seek(min(int(start * rate), sound.frames)) if can_seek else 0
    # Else soundfile seeks after each block, which garbles what follows in an MP3.
    sound.seekable = lambda: False
    seconds = sound.frames / rate * is_stated
    return _Sound(rate, seconds, sound.channels == 1, _blocks(sound, first), first / rate)


def _of_container(container: Any, start: float) -> _Sound:
    if not (stream := container.streams.best("audio")) or not stream.codec_context:
        raise Reject(_NO_SOUND)
    frames = decoded(container, stream)
    if not (first := next(frames, None)):  # it has the true rate, which a header may not
        raise Reject(_NO_SOUND)
    origin, shown = first.time or 0, _start_of_video(container)
    is_apart = shown is not None and first.time is not None and abs(origin - shown) > _LEAST_DELAY
    origin = shown if is_apart else origin
    if start and first.time is not None and container.format.name.startswith(_SEEK_EXACTLY):
        container.seek(int((origin + start) / stream.time_base), stream=stream)
        if not (first := next(frames := decoded(container, stream), None)):
            raise Reject(f"{_NO_SOUND} after {start:g} s")
    return _Sound(
        first.rate,
        stated_seconds(container) or 0,
        first.layout.nb_channels == 1,
        _gathered(chain([first], frames)),
        (first.time or 0) - origin,
        "Moved to start with the video's first frame" * is_apart,
    )


def _start_of_video(container: Any) -> Any:
    """Return the second of the first frame, or None if there is no video or no such time."""
    video = container.streams.best("video")
    if not video or video.start_time is None or video.disposition & video.disposition.attached_pic:
        return None
    return None if container.format.name == "avi" else float(video.start_time * video.time_base)


def _cut(blocks: Iterator[Array], first: int, count: float | None) -> Iterator[Array]:
    """Yield so many values from the `first` on. There is silence before the blocks start."""
    silence = (np.zeros(min(left, _BLOCK), np.float32) for left in range(-first, 0, -_BLOCK))
    skipped, left = max(first, 0), sys.maxsize if count is None else int(count)
    for block in chain(silence, blocks):
        if len(part := block[skipped:][:left]):
            yield part
        skipped, left = max(skipped - len(block), 0), left - len(part)
        if not left:
            return


def _descriptor(file: IO[bytes]) -> Any:
    """Return the file's descriptor if it has one, so that libsndfile need not call Python."""
    try:
        os.lseek(file.fileno(), 0, os.SEEK_SET)
    except io.UnsupportedOperation:
        return file
    return os.dup(file.fileno())


def _blocks(sound: Any, count: int) -> Generator[Array, None, None]:
    """Yield a sound's blocks, and reject a file that is cut short, which libsndfile only notes."""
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
    """Yield the frames' samples in large blocks, with silence where the file has a gap in time."""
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
    """Return the next frames, one thread at a time: PyAV frees the GIL for each tiny frame."""
    with _turn:
        return list(islice(frames, _FRAMES_IN_A_TURN))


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
