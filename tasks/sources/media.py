"""Audio and video files, of which each is one row."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np

from tensorprep.errors import Reject, counted, explained
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.keys import Array, as_keys
from tensorprep.tasks.codecs.images.payloads import payload_key
from tensorprep.tasks.codecs.media.codecs import USUAL_RATE, AudioCodec, VideoCodec
from tensorprep.tasks.codecs.media.formats import (
    AUDIO_SUFFIXES,
    RARE_SOUNDS,
    SOUNDFILE,
    VIDEO_SUFFIXES,
    format_of,
)
from tensorprep.tasks.codecs.media.payloads import media_payload
from tensorprep.tasks.codecs.media.sound import MAX_VALUES, sound_traits
from tensorprep.tasks.codecs.raw import BytesCodec
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import file_key, open_file, status_of
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.samples import Clip, Clips, FileBytes
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.scan import Scan, mean_size
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.layouts import read_layout

# Without PyAV a rare codec is rejected, and so its file needs another key once that is installed.
_TRAITS = "traits of sounds" + " without PyAV" * (not find_spec("av"))


def read_audio(files: list[File], source: SourceSpec, index: Index) -> Scan:
    scan = _read(AudioCodec.name, files, source, index)
    with (
        explained(f"read {source.path}"),
        FileMemo(index, _TRAITS, source.memo_name, _traits) as memo,
    ):
        traits = [memo(file.path, file.status) for file in files]
    seconds = sum(seconds for seconds, _ in traits) / max(len(traits), 1)
    scan.typical_bytes = 4 * int(min(USUAL_RATE * seconds, MAX_VALUES))
    return _with_mends(scan, [mend for _, mend in traits])


def held_audio(scan: Scan, source: SourceSpec) -> Scan:
    """Make a scan of audio from one of the files' contents."""
    mends = [sound_traits(io.BytesIO(content))[1] for content in scan.samples()]
    return _with_mends(replace(scan, modality=AudioCodec.name), mends)


def seconds_of(clips: list[Clip], source: SourceSpec, index: Index) -> Array:
    """The length of each clip of `read_audio`, or 0 if its header has none."""
    with (
        explained(f"read {source.path}"),
        FileMemo(index, _TRAITS, source.memo_name, _traits, adds=True) as memo,
    ):
        known = {path: memo(path, status_of(path))[0] for path in {clip.path for clip in clips}}
    return np.array([known[clip.path] for clip in clips], float)


def _with_mends(scan: Scan, mends: list[str]) -> Scan:
    """Say what decoding mends. Earlier releases did not, and so those rows have other keys."""
    for mend in dict.fromkeys(filter(None, mends)):
        example = scan.ids[mends.index(mend)]
        scan.notes.append(f"{mend}: {counted(mends.count(mend), 'sound')}, such as {example}.")
    scan.revise([row for row, mend in enumerate(mends) if mend])
    return scan


def read_video(files: list[File], source: SourceSpec, index: Index) -> Scan:
    return _read(VideoCodec.name, files, source, index)


def kind_of_content(content: bytes) -> str | None:
    with suppress(Reject):
        is_audio = format_of(io.BytesIO(content)) in (SOUNDFILE, "aac", "mp3", *RARE_SOUNDS)
        return "audio" if is_audio or content[8:11] in (b"M4A", b"M4B") else "video"
    return None


def _read(modality: str, files: list[File], source: SourceSpec, index: Index) -> Scan:
    scan = read_bytes(files, source, index)
    pairs = zip(files, scan.keys.tolist(), strict=True)
    clips = [Clip(file.path, key, file.status.st_size) for file, key in pairs]
    with (
        explained(f"read {source.path}"),
        FileMemo(index, "payloads", source.memo_name, _payload_key) as memo,
    ):
        pairs = zip(files, scan.keys.tolist(), strict=True)
        payloads = as_keys(memo(file.path, file.status) or key for file, key in pairs)
    return Scan(modality, scan.ids, scan.keys, Clips(clips), payloads=payloads)


def _payload_key(path: str) -> bytes | None:
    with open_file(path) as file:
        return payload_key(file, media_payload)


def _traits(path: str) -> tuple[float, str]:
    with open_file(path) as file:
        return sound_traits(file)


def _scan(
    read: Callable[[list[File], SourceSpec, Index], Scan],
    source: SourceSpec,
    listing: Listing,
    index: Index,
) -> Scan:
    layout = read_layout([file.id for file in listing.files], source, listing.others)
    listing.others = []  # the layout has told what they are
    return layout.describe(read([listing.files[at] for at in layout.used], source, index))


AUDIO = Reader(
    lambda file: file.suffix in AUDIO_SUFFIXES,
    partial(_scan, read_audio),
    AudioCodec,
    {"pattern"},
    tuple(sorted(VIDEO_SUFFIXES)),
    field="audio",
)
VIDEO = Reader(
    lambda file: file.suffix in VIDEO_SUFFIXES,
    partial(_scan, read_video),
    VideoCodec,
    {"pattern"},
    (".gif",),
    field="video",
)


def read_bytes(files: list[File], source: SourceSpec, index: Index) -> Scan:
    with (
        explained(f"read {source.path}"),
        FileMemo(index, "file hashes", source.memo_name, file_key) as memo,
    ):
        keys = as_keys(memo(file.path, file.status) for file in files)
    ids, read = [file.id for file in files], FileBytes([file.path for file in files])
    return Scan(BytesCodec.name, ids, keys, read, typical_bytes=mean_size(files))
