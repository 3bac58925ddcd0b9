"""Rows as a person can look at them: pictures, texts or a few values."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array, Positions
from tensorprep.tasks.loaders.data import Data

_MAX_TEXT, _MAX_VALUES = 240, 8
_BYTES_AT_ONCE = 2**24


class Samples:
    """Of the first stored column, which is the nearest to the source."""

    def __init__(self, data: Data) -> None:
        if not data.columns:
            raise UsageError(
                "A report is about the source's rows, and no column of theirs is stored."
            )
        self._data, self._column = data, data[data.columns[0]]
        shape = self._column.shape
        self.are_texts = self._column.dtype is str
        self.are_pictures = (
            len(shape) == 4 and shape[1] in (1, 3) and min(self._column[0].shape[1:]) >= 4
        )
        self._columns = data._step(self._column.name.partition(".")[0]).form.columns

    def texts(self, rows: Positions) -> list[str]:
        return list(self._column[rows])

    def small_pictures(self, side: int) -> Array:
        """Every row in grey, at most `side` pixels wide and high."""
        shape = self._column.shape
        if self._column._reads_as_list:
            each = (_as_pixels(image[None]).float().mean(1) for image in self._column)
            return (
                torch.cat([adaptive_avg_pool2d(grey, (side, side)) for grey in each])
                .round()
                .byte()
                .numpy()
            )
        size, step = (
            (min(side, shape[2]), min(side, shape[3])),
            max(_BYTES_AT_ONCE // shape[1:].numel(), 1),
        )
        small = np.empty((shape[0], *size), np.uint8)
        for start in range(0, len(small), step):
            grey = _as_pixels(self._column[start : start + step]).float().mean(1)
            small[start : start + step] = adaptive_avg_pool2d(grey, size).round().byte().numpy()
        return small

    def shown(self, row: int, side: int) -> dict[str, str]:
        value = self._column[row]
        if self.are_pictures:
            image = Image.fromarray(
                _as_pixels(value[None])[0].expand(3, -1, -1).permute(1, 2, 0).numpy()
            )
            image.thumbnail((side, side))
            image.save(file := io.BytesIO(), "JPEG", quality=70, optimize=True)
            return {
                "picture": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
            }
        if self._columns:  # a category is stored as a hash
            cells = zip(self._columns, value.tolist(), strict=True)
            numbers = [f"{name} {cell:g}" for (name, kind), cell in cells if kind == "number"]
            value = ", ".join(numbers[:_MAX_VALUES])
        return {"text": clipped(value)} if isinstance(value, str) else {}


def clipped(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}…"


def _as_pixels(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    images = images.float().nan_to_num(0, 0, 0)
    low, high = (f(images, (1, 2, 3), keepdim=True) for f in (torch.amin, torch.amax))
    return ((images - low) / (high - low).clamp(min=1e-12) * 255).byte()
