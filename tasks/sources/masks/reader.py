"""Look at all masks of a field, to tell their dtype and what their colours stand for."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from tensorprep.errors import Reject, UsageError, counted, explained, some
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.keys import as_keys, content_key
from tensorprep.tasks.sources.archives.opening import read_file
from tensorprep.tasks.sources.base.remarks import Doubt
from tensorprep.tasks.sources.base.scan import Scan, mean_size
from tensorprep.tasks.sources.base.spec import FieldSpec, SourceSpec
from tensorprep.tasks.sources.doubts import UnclearError
from tensorprep.tasks.sources.images.reader import FileBytes
from tensorprep.tasks.sources.masks.codec import MaskCodec, fits_a_byte
from tensorprep.tasks.sources.paths.files import File

_MAX_COLOURS = 256


class _Traits(NamedTuple):
    key: bytes
    problem: str | None = None
    colours: tuple[int, ...] = ()  # one more than the most, if it has too many
    is_in_colour: bool = False
    is_grey: bool = False  # saved as colours, so that it may belong with either sort
    is_deep: bool = False
    is_jpeg: bool = False


def read_masks(files: list[File], source: SourceSpec, index: Index) -> Scan:
    topic, examine = f"masks up to {source.max_pixels}", partial(_examine_file, source.max_pixels)
    with (
        explained(f"read {source.path}"),
        FileMemo(index, topic, source.memo_name, examine) as memo,
    ):
        found = {file: _Traits(*memo(file.path, file.status)) for file in files}
    sound = {file: own for file, own in found.items() if not own.problem}
    scan = Scan(
        MaskCodec.name,
        [file.id for file in sound],
        as_keys(own.key for own in sound.values()),
        FileBytes([file.path for file in sound]),
        typical_bytes=20 * mean_size(sound),  # they pack well
        rejected=[(file.id, own.problem) for file, own in found.items() if own.problem],
    )
    return _described(scan, [*sound.values()], source)


def held_masks(scan: Scan, source: SourceSpec) -> Scan:
    """From a scan of the files' contents."""
    contents = (cast(bytes, scan.read(np.array([row]))[0]) for row in range(len(scan.ids)))
    traits = [_examine(source.max_pixels, content) for content in contents]
    return _described(replace(scan, modality=MaskCodec.name), traits, source)


def _described(scan: Scan, traits: Sequence[_Traits], source: SourceSpec) -> Scan:
    ((name, spec),) = source.fields.items()
    pairs = zip(scan.ids, traits, strict=True)
    blurred = [row for row, mask in pairs if mask.is_jpeg and len(mask.colours) > 2]
    if blurred and not spec.colours:  # with them, such a mask is rejected
        raise UnclearError(_jpeg_doubt(name, spec, blurred))
    numbered = sum(not (own.is_in_colour or own.is_grey or own.problem) for own in traits)
    if not (table := spec.colours) and sum(own.is_in_colour for own in traits) > numbered:
        table = _colour_table(name, traits)
        listed = some((f"{colour} is {value}" for colour, value in table.items()), _MAX_COLOURS)
        scan.notes.append(
            f"The colours of '{name}' are numbered in their order: {listed}. A new colour may "
            "shift those numbers, unless the field's `colours:` pins them."
        )
    is_deep = max(table.values()) > 255 if table else any(own.is_deep for own in traits)
    scan.schema = {"dtype": "int32" if is_deep else "uint8"} | ({"colours": table} if table else {})
    return scan


def _jpeg_doubt(field: str, spec: FieldSpec, rows: list[str]) -> Doubt:
    given = spec.model_dump(by_alias=True, exclude_defaults=True)
    return (
        f"JPEG has blurred {counted(len(rows), 'mask')}, such as {rows[0]}, into classes that no "
        "one drew. Save them as PNG with the right values, or round them in a step of your own.",
        {
            "That step gets them as images.": {"fields": {field: given | {"as": "image"}}},
            "That step gets their bytes.": {"fields": {field: given | {"as": "bytes"}}},
        },
    )


def _colour_table(field: str, traits: Sequence[_Traits]) -> dict[str, int]:
    colours = sorted({0}.union(*(own.colours for own in traits)))  # black is the background
    if len(colours) > _MAX_COLOURS:
        raise UsageError(
            f"The masks of '{field}' have over {_MAX_COLOURS} colours, as JPEG or smoothing gives. "
            "List the right ones in the field's `colours:`, or read it `as: image`."
        )
    return {f"#{colour:06x}": value for value, colour in enumerate(colours)}


def _examine_file(max_pixels: int, path: str) -> tuple[Any, ...]:
    return tuple(_examine(max_pixels, read_file(path)))


def _examine(max_pixels: int, content: bytes) -> _Traits:
    from tensorprep.tasks.sources.masks.values import read_mask  # a rerun needs no Pillow
    from tensorprep.tasks.sources.pictures.headers import read_header

    key, header = content_key(content), read_header(io.BytesIO(content), "a mask")
    if header and header.pixels > max_pixels:
        return _Traits(key, f"it has over {max_pixels:,} pixels (the source's `max_pixels`)")
    try:
        mask = read_mask(content)
    except Reject as reason:
        return _Traits(key, str(reason))
    if mask.image is None:
        return _Traits(key, is_deep=not fits_a_byte(cast(Any, mask.numbers)))
    is_in_colour, is_jpeg = mask.numbers is None, mask.image.format == "JPEG"
    is_grey = not is_in_colour and mask.image.mode.startswith("RGB")
    return _Traits(key, None, mask.palette(_MAX_COLOURS), is_in_colour, is_grey, is_jpeg=is_jpeg)
