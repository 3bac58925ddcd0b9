"""Masks as a field."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorprep.errors import Reject, UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.arrays import as_array, as_npy
from tensorprep.tasks.codecs.masks.blur import blurred, drawn_colours, sharpened
from tensorprep.tasks.codecs.masks.traits import fits_a_byte, listed_in, traits_of
from tensorprep.tasks.codecs.raw import content_of
from tensorprep.tasks.core.codec import Codec, require_batch
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.geometry.view import UPRIGHT, View
from tensorprep.tasks.core.samples import Amended, Samples, unwrapped

if TYPE_CHECKING:
    from tensorprep.tasks.codecs.masks.values import Mask


class MaskCodec(Codec):
    """Decodes masks. The schema has their `dtype`, and any `colours` with the value of each."""

    name = description = "masks"
    default_steps = ("load",)
    is_slow = is_row_wise = True

    @property
    def form(self) -> Form:
        return Form(self.schema["dtype"], [VARIES, VARIES], content="mask")

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        files: list[Any] = [*map(mask_file, given)]
        masks, listed = [*map(traits_of, files)], listed_in(self.schema.get("colours"))
        if not (rows := blurred(masks, listed)):
            return files
        if not (drawn := drawn_colours(masks, listed)):
            raise UsageError(
                f"The mask of sample {rows[0]} is blurred. Save it as PNG, unsmoothed."
            )
        for row in rows:
            files[row] = Amended(files[row], {"drawn": drawn, "are_listed": bool(listed)})
        return files

    def decode_row(self, sample: Any, view: View | None, notice: Callable[[str], None]) -> Array:
        from tensorprep.tasks.codecs.masks.values import read_mask

        content, amendment = unwrapped(sample)
        mask = read_mask(content)
        if drawn := amendment.get("drawn"):
            mask = mask.painted(sharpened(mask.colours, drawn, are_listed=amendment["are_listed"]))
        values = mask.upright(self._values(mask))
        if not view:
            return values
        size = values.shape[1], values.shape[0]
        turn = view.turn_for(size)
        if turn is None or (mask.is_oriented and size != view.size):
            raise Reject(
                f"the file has {size[0]} x {size[1]} pixels, but the image has "
                f"{view.size[0]} x {view.size[1]}"
            )
        return view.pixels(
            values, UPRIGHT if mask.is_oriented or amendment.get("upright") else turn
        )

    def _values(self, mask: Mask) -> Array:
        if table := self.schema.get("colours"):
            known = np.sort(listed_in(table))
            at = known.searchsorted(colours := mask.colours).clip(max=len(known) - 1)
            if (unknown := colours[known[at] != colours]).size:
                raise Reject(f"the colour #{unknown[0]:06x} is none of the field's `colours:`")
            return np.take([table[colour] for colour in sorted(table)], at)
        if mask.numbers is None:
            raise Reject("the file is in colour, unlike the others; give the field `colours:`")
        if self.schema["dtype"] == "uint8" and not fits_a_byte(mask.numbers):
            raise Reject("the file has values beyond 0 to 255, unlike the others")
        return mask.numbers


def mask_file(mask: Any) -> bytes:
    """Return a mask file's content, given a path, a file's bytes, a PIL image or an array."""
    from PIL import Image

    from tensorprep.tasks.codecs.images.decode import orientation

    if hasattr(mask, "ndim"):
        return as_npy(as_array(mask))
    if not isinstance(mask, Image.Image):
        return content_of(mask)
    if mask.mode in ("I", "F"):
        return as_npy(np.asarray(mask))
    mask.load()  # which turns a TIFF, and clears its orientation
    tags = {"exif": mask.getexif()} if orientation(mask) not in (None, UPRIGHT) else {}
    mask.save(file := io.BytesIO(), "PNG", compress_level=1, **tags)
    return file.getvalue()
