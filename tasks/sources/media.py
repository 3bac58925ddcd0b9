"""Audio and video files, of which each is one row."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

from tensorprep.errors import Reject, counted
from tensorprep.storage.index.memo import hash_content
from tensorprep.storage.keys import as_keys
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
from tensorprep.tasks.core.files.listing import File, Files, mean_size
from tensorprep.tasks.core.files.opening import file_key, open_file
from tensorprep.tasks.core.samples import Clip, Clips, FileBytes
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.layouts import read_layout
from tensorprep.tasks.sources.source import Claim, Source

# A file's key, its payload's key, its seconds, and what decoding mends in it.
_Facts: TypeAlias = tuple[bytes, bytes, float, str]


class _MediaSource(Source[SourceSpec]):
    holds_many_rows = False
    read_files: Callable[[Sequence[File], Any, PartCache], Scan]

    @property
    def field(self) -> str:
        return self.name

    def scan(self, claim: Claim) -> Scan:
        names, others = [file.id for file in claim.files], self.listing.without(claim.files)
        layout = read_layout(names, self.spec, others, self.cache)
        files = Files.of(claim.files).take(np.array(layout.used, np.int64))
        return layout.describe(self.read_files(files, self.spec, self.cache))


def read_bytes(files: Sequence[File], source: SourceSpec, cache: PartCache) -> Scan:
    """Return a row for each file, whose sample is its content."""
    keys, ids = as_keys(cache.read(file_key, files)), [file.id for file in files]
    read = FileBytes([file.path for file in files])
    return Scan(BytesCodec.name, ids, keys, read, typical_bytes=mean_size(files))


def read_audio(files: Sequence[File], source: SourceSpec, cache: PartCache) -> Scan:
    """Return a row for each sound."""
    # Without PyAV a rare codec is rejected, and so its file needs another key once that is there.
    found = [*cache.read(partial(_examine_sound, bool(find_spec("av"))), files)]
    scan = _clips(AudioCodec.name, files, found)
    seconds = sum(seconds for *_, seconds, _ in found) / max(len(found), 1)
    scan.typical_bytes = 4 * int(min(USUAL_RATE * seconds, MAX_VALUES))
    return with_mends(scan, [mend for *_, mend in found])


def read_video(files: Sequence[File], source: SourceSpec, cache: PartCache) -> Scan:
    """Return a row for each video."""
    return _clips(VideoCodec.name, files, [*cache.read(_examine, files)])


class AudioSource(_MediaSource):
    """A folder of sounds. If it is asked for, it also takes those of videos."""

    name, suffixes, read_files = "audio", AUDIO_SUFFIXES, staticmethod(read_audio)
    likely_suffixes = tuple(sorted(VIDEO_SUFFIXES))


class VideoSource(_MediaSource):
    """A folder of videos."""

    name, suffixes, read_files = "video", VIDEO_SUFFIXES, staticmethod(read_video)
    likely_suffixes = (".gif",)


def kind_of_content(content: bytes) -> str | None:
    """Return "audio" or "video" if the file is either."""
    with suppress(Reject):
        is_audio = format_of(io.BytesIO(content)) in (SOUNDFILE, "aac", "mp3", *RARE_SOUNDS)
        return "audio" if is_audio or content[8:11] in (b"M4A", b"M4B") else "video"
    return None


def with_mends(scan: Scan, mends: list[str]) -> Scan:
    """Say what decoding mends. Earlier releases did not, and so those rows have other keys."""
    for mend in dict.fromkeys(filter(None, mends)):
        example = scan.ids[mends.index(mend)]
        scan.notes.append(f"{mend}: {counted(mends.count(mend), 'sound')}, such as {example}.")
    scan.revise([row for row, mend in enumerate(mends) if mend])
    return scan


def _clips(modality: str, files: Sequence[File], found: list[_Facts]) -> Scan:
    pairs = zip(files, found, strict=True)
    clips = [Clip(f.path, key, f.status.st_size, seconds) for f, (key, _, seconds, _) in pairs]
    keys, payloads = as_keys(f[0] for f in found), as_keys(f[1] for f in found)
    return Scan(modality, [file.id for file in files], keys, Clips(clips), payloads=payloads)


def _examine(path: str) -> _Facts:
    with open_file(path) as file:
        key = hash_content(file)
        return key, payload_key(file, media_payload) or key, 0, ""


def _examine_sound(has_pyav: bool, path: str) -> _Facts:
    with open_file(path) as file:
        return *_examine(path)[:2], *sound_traits(file)
