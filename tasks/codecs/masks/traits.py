"""What one mask's file holds, as far as the others must be compared with it."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from tensorprep.errors import Reject
from tensorprep.storage.keys import Array, content_key

MAX_COLOURS = 256
WHITE, GREY_STEP = 0xFFFFFF, 0x010101


class Traits(NamedTuple):
    """What one mask holds. Colours are numbers, as 0xRRGGBB."""

    key: bytes
    problem: str | None = None
    colours: tuple[int, ...] = ()  # one more than the most, if it has too many
    is_in_colour: bool = False
    is_grey: bool = False  # saved as colours, so that it may belong with either sort
    is_deep: bool = False
    is_lossy: bool = False
    values: tuple[tuple[int, int], ...] = ()  # each that it holds, with its colour
    palette: bytes | None = None  # the key of the whole one
    has_spare_colours: bool = False  # in that palette
    areas: tuple[tuple[int, int], ...] = ()  # each colour that fills 3 x 3 pixels, and how often
    blends: tuple[int, ...] = ()  # other colours that mostly lie between a darker and a lighter one
    size: tuple[int, ...] | None = None  # width and height, unless it says which way is up


def traits_of(content: bytes, max_pixels: int | None = None) -> Traits:
    """Decode a mask's file and return its traits, or its problem."""
    from tensorprep.tasks.codecs.images.headers import read_header
    from tensorprep.tasks.codecs.masks.values import read_mask  # a rerun needs no Pillow

    key, header = content_key(content), read_header(io.BytesIO(content), "a mask")
    if header and max_pixels and header.pixels > max_pixels:
        return Traits(key, f"it has over {max_pixels:,} pixels (the source's `max_pixels`)")
    try:
        mask = read_mask(content)
    except Reject as reason:
        return Traits(key, str(reason))
    if (image := mask.image) is None:
        numbers = cast(Array, mask.numbers)
        size = None if mask.is_oriented else numbers.shape[::-1]
        return Traits(key, is_deep=not fits_a_byte(numbers), size=size)
    is_in_colour, colours = mask.numbers is None, mask.palette(MAX_COLOURS)
    is_grey = not is_in_colour and image.mode.startswith("RGB")
    traits = Traits(key, None, colours, is_in_colour, is_grey, is_lossy=_is_lossy(image, content))
    traits, pixels = traits._replace(size=None if mask.is_oriented else image.size), mask.colours
    if mask.numbers is not None:
        traits = traits._replace(values=tuple(_values(mask.numbers, pixels)))
    if image.mode == "P":
        entries = np.reshape(image.getpalette() or (), (-1, 3))
        spare = np.delete(entries, [value for value, _ in traits.values if value < len(entries)], 0)
        traits = traits._replace(
            palette=content_key(entries.tobytes()), has_spare_colours=bool(spare.any())
        )
    # Colours of a palette were chosen, and not blended.
    if len(colours) <= 2 - traits.is_lossy or (traits.palette and not are_grey(colours)):
        return traits._replace(
            areas=tuple((colour, image.width * image.height) for colour in colours)
        )
    areas, blends = _texture(pixels)
    return traits._replace(areas=areas, blends=blends)


def fits_a_byte(numbers: Array) -> bool:
    return bool(numbers.min() >= 0 and numbers.max() <= 255)


def listed_in(table: dict[str, int] | None) -> list[int]:
    """Return the colours of a field's `colours:`."""
    return [int(colour[1:], 16) for colour in table or ()]


def are_grey(colours: Any) -> bool:
    return all(colour % GREY_STEP == 0 for colour in colours)


def channels(colours: Any) -> Array:
    """Return the red, green and blue of colours, on a last axis."""
    return (np.asarray(colours, np.int32)[..., None] >> np.array([16, 8, 0], np.int32)) & 255


def windows(values: Array) -> list[Array]:
    """Return the nine views that give each pixel's neighbours. Beyond an edge, that repeats."""
    height, width = values.shape
    padded = np.pad(values, 1, "edge")
    return [padded[y : y + height, x : x + width] for y in range(3) for x in range(3)]


def is_flat(values: Array) -> Array:
    """Return whether each pixel equals all its neighbours."""
    return np.asarray(np.all([near == values for near in windows(values)], axis=0))


def _is_lossy(image: Any, content: bytes) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in content[:4096]
    return image.format in ("JPEG", "AVIF", "HEIF") or "jpeg" in str(image.info.get("compression"))


def _values(numbers: Array, colours: Array) -> Iterator[tuple[int, int]]:
    by_value = np.full(256, -1)
    by_value[numbers] = colours
    return ((value, colour) for value, colour in enumerate(by_value.tolist()) if colour >= 0)


def _texture(colours: Array) -> tuple[tuple[tuple[int, int], ...], tuple[int, ...]]:
    """Return the `areas` and `blends` of a picture."""
    flat = is_flat(colours)
    filling, counts = np.unique(colours[flat], return_counts=True)
    most = np.argsort(-counts)[:MAX_COLOURS]
    areas = tuple(zip(filling[most].tolist(), counts[most].tolist(), strict=True))
    is_edge = ~flat
    is_edge[is_edge] = ~np.isin(colours[is_edge], [*filling, 0, WHITE])
    if not 0 < is_edge.sum() < colours.size / 2:
        return areas, ()
    near = channels([view[is_edge] for view in windows(colours)])
    least, most, middle = near.min(0), near.max(0), near[4]
    is_between = ((least < middle) & (middle < most)).any(1)
    thin, places = np.unique(colours[is_edge], return_inverse=True)
    is_blend = 2 * np.bincount(places, is_between) > np.bincount(places)
    return areas, tuple(thin[is_blend][: MAX_COLOURS + 1].tolist())
