"""Decode samples, and bring images to their size."""

import math
import threading
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tensorprep.errors import SourceChangedError, UsageError
from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.ragged import Ragged
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.form import VARIES
from tensorprep.tasks.models.processors import Processor, pack
from tensorprep.tasks.resize import Resize, buckets
from tensorprep.tasks.sources.base.codec import Codec
from tensorprep.tasks.sources.base.scan import Samples, sample_keys
from tensorprep.tasks.sources.pictures.decode import BadImageError

_JPEG_HEADROOM = 3  # decoding at only twice the size needed moved embeddings to cosine 0.999
_FULL_SIZE = 2**16  # no JPEG has a longer side
_MAX_ASPECT = 100  # a processor scales a thin strip whole, which could take gigabytes
_building = threading.Lock()  # transformers imports lazily, which is not safe across threads


class Decoder:
    def __init__(self, step: Step, codec: Codec) -> None:
        self._step, self._codec, self._form, settings = step, codec, step.form, step.settings()
        self._has_processor = "processor" in settings
        self._resize = Resize.of(settings) if "filter" in settings else None
        self._buckets = settings.get("buckets") and buckets(settings["size"], settings["buckets"])

    def __call__(self, batch: Batch, rows: RowInfo) -> Batch:
        samples = cast(Samples, batch.values)
        # Hash the very bytes that are decoded: an edit must never be stored under the old key.
        if self._codec.hashes_samples and (edited := sample_keys(samples) != rows.contents).any():
            raise SourceChangedError(f"{rows.ids()[edited.argmax()]} was changed during the run.")
        if self._codec.form.has_any_size:
            return Batch(self._pictures(samples, rows))
        values: Any = self._codec.decode(samples)
        if self._has_processor:
            images = map(Image.fromarray, values.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy())
            return Batch(torch.stack(list(map(self._processed, images, rows.ids()))))
        return Batch(self._resize.batch(values) if self._resize else values)

    def _pictures(self, samples: Samples, rows: RowInfo) -> Values:
        images = []
        for position, (sample, name) in enumerate(zip(samples, rows.ids(), strict=True)):
            try:
                images.append(self._picture(sample, name))
            except BadImageError as error:
                rows.reject(position, str(error))
        if not images:
            return []
        if VARIES in (self._form.shape or ()):
            return Ragged.of(images)
        return torch.stack(images).to(getattr(torch, str(self._form.dtype)))

    def _picture(self, sample: Any, name: str) -> Tensor:
        if resize := self._resize:
            image, size = self._codec.picture(
                sample, name, _JPEG_HEADROOM * max(resize.before_crop)
            )
            if self._buckets:
                aspect = size[0] / size[1]
                height, width = min(
                    self._buckets, key=lambda b: abs(math.log(aspect * b[0] / b[1]))
                )
                resize = replace(resize, height=height, width=width)
            return resize.picture(image, size)
        image = self._codec.picture(sample, name, _FULL_SIZE)[0]
        if not self._has_processor:
            return torch.from_numpy(np.array(image)).permute(2, 0, 1)
        if max(image.size) > _MAX_ASPECT * min(image.size):
            raise BadImageError(f"one side is over {_MAX_ASPECT} times the other")
        return self._processed(image, name)

    def _processed(self, image: Image.Image, name: str) -> Tensor:
        with _building:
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
        return row


@lru_cache(maxsize=4)
def _processor(step: Step) -> Processor:
    settings = step.settings()
    return Processor(settings["processor"], settings.get("size", 0))
