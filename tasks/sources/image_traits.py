"""What follows for a row from its image's traits: a rejection, a remark, or another key."""

from collections.abc import Sequence

import numpy as np

from tensorprep.errors import counted
from tensorprep.storage.index.database import Index
from tensorprep.tasks.codecs.images.traits import (
    ALPHA_BAND,
    DEEP,
    MANY_BANDS,
    NOT_COLOURS,
    PLAIN_BANDS,
    PNG_ALPHA,
    PROFILE,
    SPARE_BAND,
    ImageHeader,
)
from tensorprep.tasks.core.remarks import Doubt
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import PixelSpec

# The first release gave other pixels for these, and so they have other keys.
_REVISED = (PROFILE, PLAIN_BANDS)
_BAND_NOTES = {
    PLAIN_BANDS: "The first three bands are taken for red, green and blue in {}. "
    "The source's `bands:` chooses others.",
    SPARE_BAND: "Only the three colour bands are used of {}. `type: arrays` keeps all bands.",
}
_SAMPLES = 8
_CRISP = 0.5  # transparency leaves most pixels opaque or clear, and a measurement hardly any


def problem_of(header: ImageHeader, source: PixelSpec) -> str | None:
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
    scan: Scan, traits: Sequence[tuple[str, ...]], source: PixelSpec, index: Index
) -> None:
    """Revise the keys of the rows that need it, and say what decoding will do to them."""
    rows: dict[str, list[int]] = {}
    for row, of_image in enumerate(traits):
        for trait in of_image:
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
            scan.notes.append(f"The fourth band is taken for transparency in {images}.")
            if not source.alpha and _most("crisp_alpha", scan, having, index) < _CRISP:
                scan.doubts.append(_fourth_band(images, can_keep=True))
        elif trait == PNG_ALPHA and not (source.bands or source.alpha):
            if not _most("looks_like_alpha", scan, having, index):
                scan.doubts.append(_fourth_band(images, can_keep=False))
        elif trait == DEEP and not source.bits:
            bits = int(_most("bits_in_use", scan, having, index))
            scan.doubts += doubts_about_bits(images, bits)
    scan.schema, scan.profiles = source.decoding(), source.profiles
    revised = (*_REVISED, PNG_ALPHA) if source.bands else _REVISED
    scan.revise(sorted({row for trait in revised for row in rows.get(trait, ())}))


def _fourth_band(images: str, *, can_keep: bool) -> Doubt:
    arrays = {"It is a measurement: keep all four bands.": {"type": "arrays"}}
    return (
        f"The fourth band of {images}, is marked as transparency, but most of its pixels are "
        "neither opaque nor clear.",
        {
            "It is a measurement, such as near infrared: use the colours.": {"bands": [1, 2, 3]},
            **(arrays if can_keep else {}),
            "It is transparency: put the images on white.": {"alpha": True},
        },
    )


def doubts_about_bits(images: str, bits: int) -> list[Doubt]:
    """Return the doubt about 16-bit images whose brightest value has so many bits, if any."""
    likely = max(bits + bits % 2, 8)  # sensors have 10, 12 or 14
    readings = {
        f"They have {likely} bits, and {2**likely - 1:,} is white.": {"bits": likely},
        "They have 16 bits, and are dark.": {"bits": 16},
    }
    evidence = f"The 16-bit files ({images}) seem to use only {bits} bits."
    return [(evidence, readings)] if 0 < bits < 15 else []


def _most(measure: str, scan: Scan, rows: list[int], index: Index) -> float:
    """Return the highest value that a function of `depth` gives for a few of the images."""
    known, found = index.all(measure), []
    for row in rows[:: len(rows) // _SAMPLES + 1]:
        if (key := scan.keys[row].tobytes().hex()) not in known:
            from tensorprep.tasks.codecs.images import depth  # a rerun needs no Pillow

            (content,) = scan.read(np.array([row]))
            known[key] = getattr(depth, measure)(content)
            index.put(measure, {key: known[key]})
        found.append(known[key])
    return float(max(found))
