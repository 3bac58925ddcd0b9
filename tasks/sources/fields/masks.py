"""Look at all masks of a field, to tell their dtype and what their colours stand for."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.keys import as_keys
from tensorprep.tasks.codecs.masks.blur import blurred, drawn_colours
from tensorprep.tasks.codecs.masks.codec import MaskCodec
from tensorprep.tasks.codecs.masks.traits import MAX_COLOURS, Traits, are_grey, listed_in, traits_of
from tensorprep.tasks.core.files.listing import File, mean_size
from tensorprep.tasks.core.files.opening import read_file
from tensorprep.tasks.core.remarks import Doubt, UnclearError
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import FieldSpec, PixelSpec

_FEW_COLOURS = 16


def read_masks(files: list[File], source: PixelSpec, cache: PartCache) -> Scan:
    """Return a row for each mask that can be read."""
    facts = cache.read(partial(_examine, source.max_pixels), files)
    found = {file: Traits(*values) for file, values in zip(files, facts, strict=True)}
    sound = {file: mask for file, mask in found.items() if not mask.problem}
    scan = Scan(
        MaskCodec.name,
        [file.id for file in sound],
        as_keys(mask.key for mask in sound.values()),
        FileBytes([file.path for file in sound]),
        typical_bytes=20 * mean_size(sound),  # they pack well
        rejected=[(file.id, mask.problem) for file, mask in found.items() if mask.problem],
    )
    return with_classes(scan, [*sound.values()], source)


def _examine(max_pixels: int, path: str) -> tuple[Any, ...]:
    return tuple(traits_of(read_file(path), max_pixels))


def with_classes(scan: Scan, masks: Sequence[Traits], source: PixelSpec) -> Scan:
    ((name, spec),) = source.fields.items()
    sizes = [mask.size or (np.nan, np.nan) for mask in masks]
    scan.extents = np.pad(
        np.reshape(sizes, (-1, 2)) * 1.0, [(0, 0), (0, 4)], constant_values=np.nan
    )
    masks = _sharpened(scan, masks, name, spec)
    numbered = sum(not (mask.is_in_colour or mask.is_grey or mask.problem) for mask in masks)
    are_in_colour = sum(mask.is_in_colour for mask in masks) > numbered
    if not (table := spec.colours) and (are_in_colour or _disagree(masks, name, spec)):
        table = _colour_table(name, masks)
        listed = some((f"{colour} is {value}" for colour, value in table.items()), MAX_COLOURS)
        why = "" if are_in_colour else f"The files of '{name}' number their colours differently. "
        scan.notes.append(
            f"{why}The colours of '{name}' are numbered in their order: {listed}. A new colour may "
            "shift those numbers, unless the field's `colours:` pins them."
        )
    is_deep = max(table.values()) > 255 if table else any(mask.is_deep for mask in masks)
    scan.schema = {"dtype": "int32" if is_deep else "uint8"} | ({"colours": table} if table else {})
    return scan


def _sharpened(scan: Scan, masks: Sequence[Traits], name: str, spec: FieldSpec) -> Sequence[Traits]:
    """Amend the rows that are blurred, and return the traits that all masks then have."""
    if not (rows := blurred(masks, listed := listed_in(spec.colours))):
        return masks
    example = f"{counted(len(rows), 'mask')}, such as {scan.ids[rows[0]]}"
    if (drawn := drawn_colours(masks, listed)) is None:
        if listed:  # such a mask is then rejected
            return masks
        raise UnclearError(_blur_doubt(masks, example, name, spec))
    is_grey = are_grey(drawn)
    scan.notes.append(
        f"JPEG or smoothing has blurred {example}. Each pixel gets the nearest of "
        f"{some((str(c & 255) if is_grey else _hex(c) for c in drawn), len(drawn))}."
    )
    shifted = (
        row for row, mask in enumerate(masks) if mask.is_lossy and {*mask.colours} - {*drawn}
    )
    rows = sorted({*rows, *shifted})
    scan.amend({row: {"drawn": drawn, "are_listed": bool(listed)} for row in rows})
    sharp = dict.fromkeys(rows, Traits(b"", None, tuple(drawn), not is_grey))
    return [sharp.get(row, mask) for row, mask in enumerate(masks)]


def _blur_doubt(masks: Sequence[Traits], example: str, name: str, spec: FieldSpec) -> Doubt:
    readings = {
        "That step gets them as images.": _with(name, spec, {"as": "image"}),
        "That step gets their bytes.": _with(name, spec, {"as": "bytes"}),
    }
    if likely := drawn_colours(masks, is_a_guess=True):
        colours = {"colours": _numbered(likely)}
        readings["Or these are all the classes: take the nearest."] = _with(name, spec, colours)
    every = sorted(set().union(*(mask.colours for mask in masks)))
    if len(every) <= _FEW_COLOURS and not any(mask.is_lossy for mask in masks):
        readings["Or each is a class, and some are thin."] = _with(
            name, spec, {"colours": _numbered(every)}
        )
    return (
        f"JPEG or smoothing has blurred {example}, into classes that no one drew. Save them as PNG "
        "with the right values, or round them in a step of your own.",
        readings,
    )


def _disagree(masks: Sequence[Traits], name: str, spec: FieldSpec) -> bool:
    """Return whether the files' numbers would make one colour two classes, or two colours one."""
    with_palette = [mask for mask in masks if mask.palette]
    if not all(are_grey(mask.colours) for mask in with_palette):
        masks = with_palette  # the others' greys are no colours, but numbers
    if len({mask.palette for mask in masks}) == 1 and with_palette:
        return False
    values_of, colours_of = (defaultdict[int, set[int]](set) for _ in range(2))
    for mask in masks:
        for value, colour in mask.values:
            if len(mask.values) == len(mask.colours):  # else its numbers say more than its colours
                values_of[colour].add(value)
            colours_of[value] |= {colour} if mask.palette else set()
    if any(len(values) > 1 for values in values_of.values()):
        return True
    shared = [value for value, colours in colours_of.items() if len(colours) > 1]
    # An editor gives a file just the colours that it shows. A fuller palette is a way to paint.
    are_random = len(values_of) > 2 * len(colours_of) + 2
    if shared and (are_random or any(mask.has_spare_colours for mask in with_palette)):
        by_number = {_hex(colour): min(values) for colour, values in sorted(values_of.items())}
        raise UnclearError(
            (
                f"The palettes of '{name}' differ: {shared[0]} is "
                f"{some(map(_hex, sorted(colours_of[shared[0]])), 3)}.",
                {
                    "The numbers are the classes.": _with(name, spec, {"colours": by_number}),
                    "The colours are.": _with(name, spec, {"colours": _colour_table(name, masks)}),
                },
            )
        )
    return bool(shared)


def _colour_table(field: str, masks: Sequence[Traits]) -> dict[str, int]:
    colours = sorted({0}.union(*(mask.colours for mask in masks)))  # black is the background
    if len(colours) > MAX_COLOURS:
        raise UsageError(
            f"The masks of '{field}' have over {MAX_COLOURS} colours, as JPEG or smoothing gives. "
            "List the right ones in the field's `colours:`, or read it `as: image`."
        )
    return _numbered(colours)


def _numbered(colours: list[int]) -> dict[str, int]:
    is_grey = are_grey(colours)  # then as in a file without a palette
    return {_hex(colour): colour & 255 if is_grey else at for at, colour in enumerate(colours)}


def _with(name: str, spec: FieldSpec, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the source's `fields:`, with some settings added to one field."""
    return {"fields": {name: spec.model_dump(by_alias=True, exclude_defaults=True) | settings}}


def _hex(colour: int) -> str:
    return f"#{colour:06x}"
