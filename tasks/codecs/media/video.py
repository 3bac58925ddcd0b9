"""Decode a video as a stream, into the pictures that a player shows at given times."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.library import library
from tensorprep.tasks.codecs.media.formats import (
    SOUNDFILE,
    decoded,
    format_of,
    open_container,
    packet_end,
    stated_seconds,
)
from tensorprep.tasks.core.geometry.view import TURNS, UPRIGHT, turned, turned_size

_NO_VIDEO = "the file holds no video that can be decoded"
_ROUNDING = 0.0006  # seconds: Matroska keeps times to a millisecond
_USUAL_RATE = 25


class Video:
    """The video stream of an open container, whose frames can be read once."""

    def __init__(self, container: Any) -> None:
        stream = container.streams.best("video")
        is_cover = stream and stream.disposition & stream.disposition.attached_pic
        if is_cover or not (stream and stream.codec_context):
            raise Reject(_NO_VIDEO)
        stream.thread_type = "FRAME"  # with the usual threads, H.264 reports no damage
        self._container, self._stream, self._frames = container, stream, decoded(container, stream)
        self.rate = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
        if (first := next(self._frames, None)) is None:
            raise Reject(_NO_VIDEO)
        self._first, self._turn = first, _turn_of(first)
        self._size = max(round(first.width * (stream.sample_aspect_ratio or 1)), 1), first.height
        self._reformatter = library("av", "").video.reformatter.VideoReformatter()

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the upright picture, in square pixels."""
        return turned_size(self._size, self._turn)

    @property
    def stated_seconds(self) -> float | None:
        if (stream := self._stream).duration:
            return float(stream.duration * stream.time_base)
        stated, is_end = stated_seconds(self._container), "matroska" in self._container.format.name
        return stated and max(stated - is_end * (self._first.time or 0), 0)

    def seconds(self) -> float:
        """Return the length. A file that states none, as a browser's, is read to its end."""
        if stated := self.stated_seconds:
            return stated
        end = max(map(packet_end, self._container.demux(self._stream)), default=0)
        return float(max(end - (self._first.time or 0), 1 / self.rate))

    def pictures(self, per_second: float) -> Iterator[tuple[Array, int]]:
        """Yield each picture that shows at any of the times, in RGB, and at how many of them."""
        done = 0
        for frame, end in self._with_ends():
            due = max(math.ceil((end - _ROUNDING) * per_second), 1)
            if due > done:
                picture = self._reformatter.reformat(frame, *self._size, "rgb24").to_ndarray()
                yield turned(picture, self._turn), due - done
                done = due

    def _with_ends(self) -> Iterator[tuple[Any, float]]:
        """Yield each frame with the time at which the next one shows, counted from the first."""
        frame, start, now = self._first, self._time_of(self._first) or 0, 0.0
        for following in chain(self._frames, [None]):
            time = None if following is None else self._time_of(following)
            if time is not None and time - start >= now:
                now = time - start
            else:  # it is the last, or the times are missing or start anew
                now += float((frame.duration or 0) * (frame.time_base or 0)) or 1 / self.rate
                start = start if time is None else time - now
            yield frame, now
            frame = following

    def _time_of(self, frame: Any) -> float | None:
        """Return a frame's time. AVI has no times of display, and so those of decoding count."""
        stamp = frame.dts if self._container.format.name == "avi" else frame.pts
        return None if stamp is None else float(stamp * self._stream.time_base)


@contextmanager
def open_video(file: IO[bytes]) -> Iterator[Video]:
    if (format_name := format_of(file)) == SOUNDFILE:
        raise Reject(_NO_VIDEO)
    with open_container(file, format_name) as container:
        yield Video(container)


def _turn_of(frame: Any) -> int:
    """Return the EXIF orientation that does what a frame's display matrix says."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return UPRIGHT
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    turn = (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
    return next(number for number, steps in TURNS.items() if steps == turn)
