"""What follows for a row from its image's traits: a rejection, a remark, or another key."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from tensorprep.errors import counted
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import as_keys, content_key
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.pictures.traits import (
    ALPHA_BAND,
    DEEP,
    MANY_BANDS,
    NOT_COLOURS,
    PLAIN_BANDS,
    PROFILE,
    SPARE_BAND,
    ImageHeader,
)

# The first release gave other pixels for these, and so they have other keys.
_REVISED = (PROFILE, PLAIN_BANDS)
_BAND_NOTES = {
    PLAIN_BANDS: "The first three bands are taken for red, green and blue in {}. "
    "The source's `bands:` chooses others.",
    SPARE_BAND: "Only the three colour bands are used of {}. `type: arrays` keeps all bands.",
}
_DEEP_SAMPLES = 8


def problem_of(header: ImageHeader, source: SourceSpec) -> str | None:
    if header.pixels > source.max_pixels:
        return (
            f"it has {header.pixels:,} pixels, over the limit of {source.max_pixels:,} "
            "(the source's `max_pixels`)"
        )
    if source.bands and 1 < header.bands < max(source.bands):
        return f"it has {header.bands} bands, too few for the source's `bands:`"
    if MANY_BANDS in header.traits and not source.bands:
        return f"it has {header.bands} {NOT_COLOURS}"
    return None


def apply_traits(
    scan: Scan, traits: Sequence[tuple[str, ...]], source: SourceSpec, index: Index
) -> None:
    """Revise the keys of the rows that need it, and say what decoding will do to them."""
    rows: dict[str, list[int]] = {}
    for row, own in enumerate(traits):
        for trait in own:
            rows.setdefault(trait, []).append(row)
    if not source.profiles:
        rows.pop(PROFILE, None)
    for trait, having in rows.items():
        images = f"{counted(len(having), 'image')}, such as {scan.ids[having[0]]}"
        if trait == PROFILE:
            scan.notes.append(
                f"Converted to sRGB from another colour profile: {images}. The source's "
                "`profiles: false` leaves them as torchvision reads them."
            )
        elif trait in _BAND_NOTES and not source.bands:
            scan.notes.append(_BAND_NOTES[trait].format(images))
        elif trait == ALPHA_BAND and not source.bands:
            scan.warnings.append(
                f"The fourth band is taken for transparency in {images}. If it is a measurement, "
                "such as near infrared, set the source's `bands: [1, 2, 3]` or `type: arrays`."
            )
        elif trait == DEEP and not source.bits and 0 < (bits := _bits(scan, having, index)) < 15:
            scan.warnings.append(
                f"The 16-bit files ({images}) seem to use only {bits} bits, so that they come out "
                f"dark and lose detail. Set the source's `bits: {max(bits, 8)}`, or `bits: 16`."
            )
    scan.schema, scan.profiles = source.decoding(), source.profiles
    if revised := sorted({row for trait in _REVISED for row in rows.get(trait, ())}):
        scan.contents, scan.keys = scan.keys, scan.keys.copy()
        scan.keys[revised] = as_keys(content_key(b"2" + k) for k in scan.keys[revised].tolist())


def _bits(scan: Scan, rows: list[int], index: Index) -> int:
    """How many the brightest of a few images needs. A header cannot tell."""
    known, found = index.all("bits in use"), {}
    for row in rows[:: len(rows) // _DEEP_SAMPLES + 1]:
        if (key := scan.keys[row].tobytes().hex()) not in known:
            from tensorprep.tasks.sources.pictures.depth import bits_in_use

            (content,) = scan.read(np.array([row]))
            known[key] = bits_in_use(cast(bytes, content))
            index.put("bits in use", {key: known[key]})
        found[key] = known[key]
    return int(max(found.values()))
