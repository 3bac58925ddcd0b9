"""Tell whether masks and boxes were drawn on a photo's stored pixels, or on the upright photo.

A size tells that only for a photo that lies on its side. The others go with those.
"""

import io
from dataclasses import replace
from typing import IO, cast

import numpy as np

from tensorprep.errors import Reject, counted, explained
from tensorprep.storage.keys import Array
from tensorprep.tasks.core.files.opening import open_file
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.geometry.view import TURNS, UPRIGHT
from tensorprep.tasks.core.remarks import UnclearError
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import AnnotationSpec

_OVERSHOOT = 1.05
_LEAST_SHARE = 0.1  # of the photos on their side, whose boxes overrule the sizes that are stated
_FEWEST_MISFITS = 3
_READINGS = {
    "On the upright photos, as most tools show them.": {"upright": True},
    "On the stored pixels, as PIL and torchvision give them.": {"upright": False},
}


def laid_on_photos(scan: Scan, source: AnnotationSpec, listing: Listing, cache: PartCache) -> Scan:
    """Amend the annotations that need it, and reject rows whose boxes all miss their photo."""
    photos = next((field for field in scan.fields.values() if field.codec.is_photo), None)
    drawn = {n: f for n, f in scan.fields.items() if f.extents is not None and len(f.extents)}
    if not (photos and drawn) or all(
        np.isnan(cast(Array, f.extents)).all() for f in drawn.values()
    ):
        return scan
    outlines, is_missed = _outlines(photos, listing, cache), np.zeros(len(scan.ids), bool)
    for name, field in drawn.items():
        extents = cast(Array, field.extents)
        is_upright, by_default = _are_upright(scan, name, extents, outlines, source.upright)
        differing = np.flatnonzero(is_upright != by_default).tolist()
        field.amend({row: {"upright": bool(is_upright[row])} for row in differing})
        size = np.where(is_upright[:, None], outlines[:, :2], _stored(outlines))
        is_for_photo = (extents[:, 0] == 0) | (np.sort(extents[:, :2]) == np.sort(size)).all(1)
        is_missed |= is_for_photo & (extents[:, 2:4] >= size).any(1)
        if not source.boxes:
            _require_inside(name, extents, size)
    if not is_missed.any():
        return scan
    rows = np.flatnonzero(is_missed).tolist()
    missed = [(scan.ids[row], "its boxes all lie outside it") for row in rows]
    return replace(scan.take(np.flatnonzero(~is_missed)), rejected=scan.rejected + missed)


def _are_upright(
    scan: Scan, name: str, extents: Array, outlines: Array, given: bool | None
) -> tuple[Array, Array]:
    """Return whether each row was drawn upright: by the whole set, and by its size alone."""
    stated, reach, shown, stored = (
        extents[:, :2],
        extents[:, 4:],
        outlines[:, :2],
        _stored(outlines),
    )
    is_turned = (outlines[:, 2] > UPRIGHT) & ~np.isnan(stated[:, 0])
    is_sideways = is_turned & (shown != stored).any(1)
    by_size = [is_sideways & (stated == size).all(1) for size in (stored, shown)]
    overshoots = [(reach > _OVERSHOOT * size).any(1) for size in (stored, shown)]
    by_boxes = [is_sideways & overshoots[1 - at] & ~overshoots[at] for at in (0, 1)]
    is_upright, is_open = by_size[1].copy(), is_turned & ~(by_size[0] | by_size[1])
    for at in (0, 1):
        # A converter may take the sizes from the files, whatever the annotator saw.
        if by_boxes[at].sum() > _LEAST_SHARE * is_sideways.sum() and not by_boxes[1 - at].any():
            is_upright[is_turned], is_open[:] = at, False
    if is_open.any():
        votes = [(by_size[at] | (is_open & by_boxes[at])).any() for at in (0, 1)]
        if given is None and sum(votes) != 1:
            photos = f"{counted(is_open.sum(), 'photo')}, such as {scan.ids[is_open.argmax()]}"
            evidence = f"An EXIF orientation turns {photos}, and the files do not tell which way"
            raise UnclearError((f"{evidence} up '{name}' was drawn.", _READINGS))
        is_upright[is_open] = votes[1] if given is None else given
    by_default = is_sideways & (stated == shown).all(1)
    if is_turned.any():
        ways = {"upright": is_upright.sum(), "as stored": (is_turned & ~is_upright).sum()}
        told = " and ".join(
            f"{counted(count, 'photo')} {way}" for way, count in ways.items() if count
        )
        scan.notes.append(f"Of the photos with an EXIF orientation, '{name}' was drawn on {told}.")
    return is_upright, by_default


def _require_inside(name: str, extents: Array, size: Array) -> None:
    """Stop if many boxes run beyond their photos. Those with a stated size are checked by now."""
    is_unsized = extents[:, 0] == 0
    count = (is_unsized & (extents[:, 4:] > _OVERSHOOT * size).any(1)).sum()
    if count >= max(_FEWEST_MISFITS, is_unsized.sum() / 2):
        readings = {
            "Their numbers are two corners, as in Pascal VOC.": {"boxes": "xyxy"},
            "Their numbers are a corner and a size, as in COCO.": {"boxes": "xywh"},
            "Their numbers are a centre and a size.": {"boxes": "cxcywh"},
        }
        evidence = f"The boxes of '{name}' run beyond {counted(count, 'photo')}."
        raise UnclearError((f"{evidence} If those were resized, resize the boxes too.", readings))


def _stored(outlines: Array) -> Array:
    """Return each photo's width and height as its pixels are stored."""
    is_swapped = np.isin(outlines[:, 2], [turn for turn, (swaps, *_) in TURNS.items() if swaps])
    return np.where(is_swapped[:, None], outlines[:, 1::-1], outlines[:, :2])


def _outlines(photos: Scan, listing: Listing, cache: PartCache) -> Array:
    """Return each photo's upright width and height, and its orientation. A broken one has NaN."""
    if (paths := getattr(photos.read, "paths", None)) is None:
        return np.array([_outline(io.BytesIO(content)) for content in photos.samples()])
    with explained(f"read {cache.spec.place}"):
        files = [listing.at(path) for path in dict.fromkeys(paths)]
    found = dict(zip(dict.fromkeys(paths), cache.read(_outline_at, files), strict=True))
    return np.array([found[path] for path in paths])


def _outline_at(path: str) -> list[float]:
    with open_file(path) as file:
        return _outline(file)


def _outline(file: IO[bytes]) -> list[float]:
    from tensorprep.tasks.codecs.images.headers import outline  # a rerun needs no Pillow

    try:
        size, turn = outline(file, "an image")
    except Reject:
        return [np.nan] * 3
    return [*size, turn]
