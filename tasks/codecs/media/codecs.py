"""Audio and video files as fields."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.arrays import as_array
from tensorprep.tasks.codecs.library import library
from tensorprep.tasks.codecs.media.sound import decode_sound
from tensorprep.tasks.codecs.raw import content_of
from tensorprep.tasks.core.codec import Codec, require_batch
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.geometry.view import View
from tensorprep.tasks.core.samples import Clip, Samples, opened, unwrapped

USUAL_RATE = 16_000


class AudioCodec(Codec):
    """Decodes a sound, or a part of one, into a waveform of one channel."""

    name = description = "audio"
    default_steps = ("load", "embed")
    is_slow = is_row_wise = can_be_cut = True
    options: ClassVar[dict[str, Any]] = {"rate": USUAL_RATE, "seconds": None}

    @property
    def form(self) -> Form:
        return Form("float32", [self._length or VARIES], content="sound", rate=self._rate)

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        return _as_clips(given, sound_file)

    def decode_row(self, sample: Any, view: View | None, notice: Callable[[str], None]) -> Array:
        clip, part = unwrapped(sample)
        with opened(clip) as file:
            return decode_sound(file, self._rate, self._length, **part)

    @property
    def _rate(self) -> int:
        return int(self.schema.get("rate", USUAL_RATE))

    @property
    def _length(self) -> int | None:
        return round(self.schema.get("seconds", 0) * self._rate) or None


class VideoCodec(Codec):
    """Gives a video's length, rate and size. The step `frames` decodes the pictures."""

    name = description = "video"
    default_steps = ("load", "frames", "normalise", "embed", "pool")
    is_slow = is_row_wise = True

    @property
    def form(self) -> Form:
        number = Form("float32", [])
        outputs = {"seconds": number, "rate": number, "size": Form("int64", [2])}
        return Form(content="video", outputs=outputs)

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        return _as_clips(given, content_of)

    def decode_row(
        self, sample: Any, view: View | None, notice: Callable[[str], None]
    ) -> dict[str, Array]:
        from tensorprep.tasks.codecs.media.video import open_video

        with opened(sample) as file, open_video(file) as video:
            facts = {"seconds": video.seconds(), "rate": video.rate, "size": video.size[::-1]}
        return {name: np.array(value) for name, value in facts.items()}


def sound_file(sound: Any) -> bytes:
    """Return a sound file's content, given a file, or values and a rate. The long axis is time."""
    if isinstance(sound, Mapping) and "array" in sound:
        sound = sound["array"], sound["sampling_rate"]
    if hasattr(sound, "ndim"):
        raise UsageError("A sound needs its rate. Give a pair, as in (values, 16000).")
    if not isinstance(sound, tuple):
        return content_of(sound)
    values, rate = np.atleast_2d(as_array(sound[0])), sound[-1]
    is_scaled = values.dtype.kind == "f" or values.dtype in (np.int16, np.int32)
    if len(sound) != 2 or np.ndim(rate) or rate < 1 or values.ndim > 2 or not is_scaled:
        raise UsageError("Give a sound as (values, rate), in floats from -1 to 1, int16 or int32.")
    values = values.T if values.shape[0] < values.shape[1] else values
    # Unlike a WAV file of floats, this holds no time of writing.
    options = {"format": "AU", "subtype": "FLOAT" if values.dtype.kind == "f" else "PCM_32"}
    values = values.astype(np.float32) if values.dtype.kind == "f" else values
    library("soundfile", "Reading audio").write(
        file := io.BytesIO(), values, round(rate), **options
    )
    return file.getvalue()


def _as_clips(given: Any, as_file: Callable[[Any], bytes]) -> list[Any]:
    return [
        Clip.at(os.fspath(f)) if isinstance(f, str | os.PathLike) else as_file(f) for f in given
    ]
