"""Each kind of field whose rows are files, by its `as:`."""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Any

from tensorprep.tasks.codecs.masks.codec import mask_file
from tensorprep.tasks.codecs.media.codecs import sound_file
from tensorprep.tasks.codecs.media.formats import AUDIO_SUFFIXES, VIDEO_SUFFIXES
from tensorprep.tasks.codecs.raw import content_of
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.sources.arrays.npy import read_arrays
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import FieldsSpec
from tensorprep.tasks.sources.fields.masks import held_masks, read_masks
from tensorprep.tasks.sources.images.examining import IMAGE_SUFFIXES
from tensorprep.tasks.sources.images.reader import read_images
from tensorprep.tasks.sources.media import held_audio, read_audio, read_bytes, read_video
from tensorprep.tasks.sources.objects.reader import read_objects
from tensorprep.tasks.sources.texts import read_documents


@dataclass(frozen=True)
class FileKind:
    """Its functions get a source that has this field alone."""

    read: Callable[[list[File], FieldsSpec, PartCache], Scan]  # a row for each usable file
    suffixes: Set[str] = frozenset()
    # For a kind that a table may name or hold:
    adopt: Callable[[Scan, FieldsSpec], Scan] | None = None  # a scan of the files' contents
    as_file: Callable[[Any], bytes] | None = None  # a value in memory


def _as(modality: str) -> Callable[[Scan, FieldsSpec], Scan]:
    return lambda scan, _: replace(scan, modality=modality)


# A suffix stands for the first that has it.
KINDS = {
    "image": FileKind(read_images, IMAGE_SUFFIXES, _as("images")),
    "mask": FileKind(read_masks, IMAGE_SUFFIXES, held_masks, mask_file),
    "text": FileKind(read_documents, {".txt", ".text", ".caption", ".md"}),
    "objects": FileKind(read_objects, {".xml"}),
    "audio": FileKind(read_audio, AUDIO_SUFFIXES, held_audio, sound_file),
    "video": FileKind(read_video, VIDEO_SUFFIXES, _as("video"), content_of),
    "array": FileKind(read_arrays, {".npy"}),
    "bytes": FileKind(read_bytes),
}


def kind_of_suffix(suffix: str) -> str | None:
    return next((name for name, kind in KINDS.items() if suffix in kind.suffixes), None)
