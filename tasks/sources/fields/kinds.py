"""Each kind of field whose rows are files, by its `as:`."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import starmap
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.codecs.masks.codec import MaskCodec, mask_file
from tensorprep.tasks.codecs.masks.traits import Traits, traits_of
from tensorprep.tasks.codecs.media.codecs import sound_file
from tensorprep.tasks.codecs.media.formats import AUDIO_SUFFIXES, VIDEO_SUFFIXES
from tensorprep.tasks.codecs.media.sound import sound_traits
from tensorprep.tasks.codecs.raw import content_of
from tensorprep.tasks.codecs.volumes.codecs import VolumeCodec
from tensorprep.tasks.codecs.volumes.nifti import NIFTI_SUFFIXES
from tensorprep.tasks.core.files.listing import File, full_suffix
from tensorprep.tasks.core.form import BYTES
from tensorprep.tasks.sources.arrays.formats import read_arrays
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import FieldsSpec
from tensorprep.tasks.sources.fields.masks import read_masks, with_classes
from tensorprep.tasks.sources.images import IMAGE_SUFFIXES, read_images
from tensorprep.tasks.sources.layouts import Layout
from tensorprep.tasks.sources.media import (
    read_audio,
    read_bytes,
    read_video,
    with_mends,
)
from tensorprep.tasks.sources.objects.reader import read_objects
from tensorprep.tasks.sources.texts import read_documents
from tensorprep.tasks.sources.volumes.cases import apply_conventions
from tensorprep.tasks.sources.volumes.reader import VOLUME_SUFFIXES, read_volume_masks, read_volumes


@dataclass(frozen=True)
class FileKind:
    """How to read files of one kind. Its functions get a source that has this field alone."""

    read: Callable[[list[File], FieldsSpec, PartCache], Scan]  # a row for each usable file
    suffixes: Set[str] = frozenset()
    # For files that a table or a program holds:
    modality: str | None = None
    as_file: Callable[[Any], bytes] | None = None  # from a value in memory
    examine: Callable[[bytes, int], Any] = lambda content, max_pixels: None  # gives plain values
    describe: Callable[[Scan, list[Any], FieldsSpec], Scan] = lambda scan, traits, source: scan
    # For the first field of files that pair up, whose paths give the labels and the splits:
    correct_layout: Callable[[Layout, Scan, FieldsSpec], None] = lambda layout, scan, source: None

    def adopt(self, scan: Scan, source: FieldsSpec, traits: Iterable[Any] | None = None) -> Scan:
        """Make a scan of this kind from one of bytes. `traits` are what `examine` has given."""
        if traits is None:
            traits = (self.examine(content, source.max_pixels) for content in scan.samples())
        return self.describe(replace(scan, modality=self.modality or BYTES), [*traits], source)


def _read_masks(files: list[File], source: FieldsSpec, cache: PartCache) -> Scan:
    are_volumes = any(full_suffix(file.id) in VOLUME_SUFFIXES for file in files)
    return (read_volume_masks if are_volumes else read_masks)(files, source, cache)


def _not_in_memory(scan: Scan, traits: list[Any], source: FieldsSpec) -> Scan:
    raise UsageError("Volumes are read from files. Give their paths, or arrays `as: array`.")


# A suffix stands for the first that has it.
KINDS = {
    "image": FileKind(read_images, IMAGE_SUFFIXES, "images"),
    "volume": FileKind(
        read_volumes,
        VOLUME_SUFFIXES,
        VolumeCodec.name,
        describe=_not_in_memory,
        correct_layout=apply_conventions,
    ),
    "mask": FileKind(
        _read_masks,
        IMAGE_SUFFIXES | NIFTI_SUFFIXES,
        MaskCodec.name,
        mask_file,
        lambda content, max_pixels: tuple(traits_of(content, max_pixels)),
        lambda scan, traits, source: with_classes(scan, [*starmap(Traits, traits)], source),
    ),
    "text": FileKind(read_documents, {".txt", ".text", ".caption", ".md"}),
    "objects": FileKind(read_objects, {".xml"}),
    "audio": FileKind(
        read_audio,
        AUDIO_SUFFIXES,
        "audio",
        sound_file,
        lambda content, _: sound_traits(BytesIO(content))[1],
        lambda scan, mends, _: with_mends(scan, mends),
    ),
    "video": FileKind(read_video, VIDEO_SUFFIXES, "video", content_of),
    "array": FileKind(read_arrays, {".npy"}),
    "bytes": FileKind(read_bytes),
}


def kind_of_suffix(suffix: str) -> str | None:
    """Return the kind of field that files with this suffix give, if any."""
    return next((name for name, kind in KINDS.items() if suffix in kind.suffixes), None)
