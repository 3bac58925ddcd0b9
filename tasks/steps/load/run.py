"""Decode samples and bring pictures to their size. A sample that cannot be decoded is rejected."""

import io
import math
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from tensorprep.errors import Reject, UsageError
from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.class_names import joined
from tensorprep.storage.images.coding import encoded
from tensorprep.storage.keys import Array
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import to_array, to_tensor
from tensorprep.tasks.codecs.images.formats import sniff
from tensorprep.tasks.codecs.images.headers import outline
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.geometry.resize import Resize, Span, buckets
from tensorprep.tasks.core.geometry.view import UPRIGHT, View
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.samples import Samples
from tensorprep.tasks.core.step import ImageBytes, Step

if TYPE_CHECKING:
    from tensorprep.tasks.models.processors import Processor

_JPEG_HEADROOM = 3  # decoding at only twice the size needed moved embeddings to cosine 0.999
_FULL_SIZE = 2**16  # no JPEG has a longer side
_MAX_ASPECT = 100  # a processor scales a thin strip whole, which could take gigabytes
_BYTES_WEIGHED = 2**25
_building = threading.Lock()  # transformers imports lazily, which is not safe across threads


class Decoder:
    def __init__(self, step: Step, codec: Codec) -> None:
        self._codec, self._form, self._sizer = codec, step.form, Sizer(step)
        self._field, self._follows = step.needs.field, step.settings().get("follows")
        self._keeps_files = "encoded" in step.settings()

    def __call__(self, batch: Batch, rows: RowInfo) -> Batch:
        samples, codec, sizer = cast(Samples, batch.values), self._codec, self._sizer
        if not codec.form.has_any_size:
            return Batch(sizer.batch(codec.decode(samples), rows.ids))

        def picture(row: int, name: str) -> Array:
            return sizer.picture(*codec.picture(samples[row], name, sizer.enough), name)

        def file(row: int, name: str) -> bytes:
            return encoded(picture(row, name), cast(bytes, samples[row]))

        if self._keeps_files:
            return Batch(_each(file, rows))
        return Batch(sizer.joined(images) if (images := _each(picture, rows)) else [])

    def row_by_row(self, batch: Batch, rows: RowInfo) -> Batch:
        samples, *images = cast(
            Any, batch.values if isinstance(batch.values, tuple) else [batch.values]
        )

        def decoded(row: int, name: str) -> Any:
            is_laid = images and self._codec.follows_samples
            view = None if is_laid else self._view(images[0][row] if images else None, name)
            try:
                if is_laid:
                    return self._codec.decode_on(samples[row], images[0][row])
                return self._codec.decode_row(samples[row], view, lambda text: rows.notice(text, 1))
            except Reject as reason:
                raise Reject(f"in its {self._field}, {reason}" if self._field else reason) from None

        if not (found := _each(decoded, rows)):
            return Batch([])
        if not (outputs := self._form.outputs):
            return Batch(_joined(found, self._form))
        return Batch({n: _joined([row[n] for row in found], form) for n, form in outputs.items()})

    def _view(self, image: bytes | None, name: str) -> View | None:
        if image is not None:
            return self._sizer.view(*outline(io.BytesIO(image), name))
        return self._follows and self._sizer.view((self._follows[2], self._follows[1]), UPRIGHT)


def _each(decode: Callable[[int, str], Any], rows: RowInfo) -> list[Any]:
    found = []
    for row, name in enumerate(rows.ids()):
        try:
            found.append(decode(row, name))
        except Reject as reason:
            rows.reject(row, str(reason))
    return found


def _joined(rows: list[Any], form: Form) -> Values:
    if form.content == "classes":
        return [*map(joined, rows)]
    arrays = [np.asarray(row, form.dtype) for row in rows]
    return Ragged.of(arrays) if VARIES in (form.shape or ()) else np.stack(arrays)


def weighed(files: Iterable[bytes], *, is_encoded: bool) -> ImageBytes | None:
    """Estimate what such images take in the store, from their headers."""
    sizes, read = [], 0
    for file in files:
        with suppress(Reject):
            pixels = 3 * math.prod(outline(io.BytesIO(file), "")[0])
            is_kept = sniff(file[:64]) in ("JPEG", "PNG")
            sizes.append((pixels, len(file) if is_kept else pixels // 2))  # as a PNG
        if (read := read + len(file)) > _BYTES_WEIGHED:
            break
    if not sizes:
        return None
    as_pixels, as_files = np.mean(sizes, 0).astype(int).tolist()
    return ImageBytes(as_pixels, as_files, is_encoded)


class Sizer:
    """Brings pictures to the size that a step has settled on."""

    def __init__(self, step: Step) -> None:
        self._step, self._form, settings = step, step.form, step.settings()
        self._has_processor = "processor" in settings
        self._resize = Resize.of(settings) if "filter" in settings else None
        self._buckets = settings.get("buckets") and buckets(settings["size"], settings["buckets"])
        # A picture may come reduced, as long as its sides have so many pixels.
        self.enough = _JPEG_HEADROOM * max(self._resize.before_crop) if self._resize else _FULL_SIZE

    def picture(self, image: Image.Image, full_size: tuple[int, int], name: str) -> Array:
        if resize := self._resize_for(full_size):
            return resize.picture(image, full_size)
        if not self._has_processor:
            return np.asarray(image).transpose(2, 0, 1)
        if max(image.size) > _MAX_ASPECT * min(image.size):
            raise Reject(f"one side is over {_MAX_ASPECT} times the other")
        return self._processed(image, name)

    def joined(self, pictures: list[Array]) -> Array | Ragged:
        if VARIES in (self._form.shape or ()):
            return Ragged.of(pictures)
        return np.array(pictures, self._form.dtype)

    def batch(self, values: Any, names: Callable[[], list[str]]) -> Any:
        """Resize a batch of arrays that all have one shape."""
        if self._has_processor:
            pixels = to_tensor(values).expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
            return np.stack([*map(self._processed, map(Image.fromarray, pixels), names())])
        return self._resize.batch(values) if self._resize else values

    def view(self, size: tuple[int, int], turn: int) -> View:
        if resize := self._resize_for(size):
            return View(size, turn, *resize.spans(size))
        across, down = (Span(0, side, side, 0, side) for side in size)
        return View(size, turn, across, down)

    def _resize_for(self, size: tuple[int, int]) -> Resize | None:
        if not (self._resize and self._buckets):
            return self._resize
        aspect = size[0] / size[1]
        height, width = min(self._buckets, key=lambda b: abs(math.log(aspect * b[0] / b[1])))
        return replace(self._resize, height=height, width=width)

    def _processed(self, image: Image.Image, name: str) -> Array:
        with _building:
            from tensorprep.tasks.models.processors import pack

            processor, shape = _processor(self._step), self._form.shape
        try:
            outputs = processor(image)
        except (ValueError, RuntimeError) as error:
            raise UsageError(
                f"The model's own processor fails on {name}: {str(error).rstrip('.')}. Exclude it."
            ) from error
        row = processor.picture(outputs) if self._form.resized else pack(outputs)
        if list(row.shape) != shape:
            raise UsageError(
                f"The model's own processor gives {name} the shape {list(row.shape)}, but the rows "
                f"of a column need one shape, here {shape}. Set `size:` on '{self._step.name}'."
            )
        return to_array(row)


@lru_cache(maxsize=4)
def _processor(step: Step) -> "Processor":
    from tensorprep.tasks.models.processors import Processor

    settings = step.settings()
    return Processor(settings["processor"], settings.get("size", 0))
