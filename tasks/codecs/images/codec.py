"""Image files as a field."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorprep.errors import UsageError, explained
from tensorprep.tasks.core.codec import Codec, require_batch
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.samples import Samples

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageCodec(Codec):
    """Decodes a sample that is an image file's content."""

    name = description = "images"
    default_steps = ("load", "normalise", "embed")
    is_slow = is_photo = True

    @property
    def settings(self) -> dict[str, Any] | None:
        return self.schema or None  # the first release had none

    @property
    def form(self) -> Form:
        return Form("uint8", [3, 0, 0])

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        return [self._as_file(image) for image in given]

    def picture(self, sample: Any, name: str, min_side: int) -> tuple["Image", tuple[int, int]]:
        from tensorprep.tasks.codecs.images.decode import decode

        return decode(sample, name, min_side, **self.schema, profiles=self.profiles)

    def _as_file(self, image: Any) -> bytes:
        from PIL import Image, ImageOps

        from tensorprep.tasks.codecs.images.decode import as_shown

        if isinstance(image, bytes):
            return image
        if isinstance(image, Image.Image):
            upright = ImageOps.exif_transpose(image)
            shown = as_shown(upright, self.schema.get("bits"), profiles=self.profiles)
            shown.convert("RGB").save(file := io.BytesIO(), "PPM")
            return file.getvalue()
        if not isinstance(image, str | os.PathLike):
            raise UsageError(
                f"An image is a path, a file's bytes or a PIL image, not a {type(image).__name__}."
            )
        with explained(f"read {image}"):
            return Path(image).read_bytes()
