"""A small picture of a row: an image or a slice with its annotations, a spectrogram or a frame."""

import base64
import colorsys
import io
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from tensorprep.storage.format.table import ROOT
from tensorprep.tasks.data.opened import Opened
from tensorprep.tasks.steps.sound.spectrogram import log_mel

Painter: TypeAlias = Callable[[int, int], Image.Image]  # a row, within a square of that side

_SECONDS_SHOWN, _DECIBELS_SHOWN = 10, 70
_TINT = 0.5
_LEAST_SIDE = 4


def painter(data: Opened) -> Painter | None:
    """Return a function that draws a row, from the first column that can be shown, or None."""
    if not data.columns:
        return None
    first = data.columns[0]
    if data._form(first.partition(".")[0]).content == "video":
        return _frames(data)
    if data._form(first).content == "volume":
        return partial(_slice, data, first, _annotations(data, first))
    pictures = [name for name in data.columns if _holds_pictures(data, name)]
    is_annotated = any(data._form(name).is_annotation for name in _groups(data))
    if pictures and (is_annotated or pictures[0] == first):
        return partial(_image, data, pictures[0], _annotations(data, pictures[0]))
    if data._form(first).content == "sound":  # a stored spectrogram is what the model will see
        first = next((n for n in data.columns if data._form(n).content == "spectrogram"), first)
    is_heard = data._form(first).content in ("sound", "spectrogram")
    return partial(_spectrogram, data, first) if is_heard else None


def column_painters(data: Opened) -> dict[str, Painter]:
    """Return a painter for each column that can be shown. Masks and boxes go on their image."""
    found: dict[str, Painter] = {}
    for name in data.columns:
        if data._form(name).content in ("sound", "spectrogram"):
            found[name] = partial(_spectrogram, data, name)
        elif data._form(name).content == "volume":
            found[name] = partial(_slice, data, name, [])
            found |= {
                mask: partial(_slice, data, name, [mask]) for mask in _annotations(data, name)
            }
        elif _holds_pictures(data, name):
            found[name] = partial(_image, data, name, [])
            for marks in _annotations(data, name):
                shown = marks if marks in data.columns else f"{marks}.boxes"
                found[shown] = partial(_image, data, name, [marks])
    return found


def data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=75, optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def are_pictures(column: Any) -> bool:
    shape = column.shape
    return len(shape) == 4 and shape[1] in (1, 3) and min(column[0].shape[1:]) >= _LEAST_SIDE


def as_pixels(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    images = images.float().nan_to_num(0, 0, 0)
    low, high = (f(images, (1, 2, 3), keepdim=True) for f in (torch.amin, torch.amax))
    return ((images - low) / (high - low).clamp(min=1e-12) * 255).byte()


def _holds_pictures(data: Opened, name: str) -> bool:
    is_of_objects = data._form(name.rpartition(".")[0] or name).is_annotation
    return not is_of_objects and are_pictures(data[name])


def _groups(data: Opened) -> list[str]:
    """Return the names of the columns, and of the steps or groups whose outputs they are."""
    names = (part for name in data.columns for part in (name.rpartition(".")[0], name))
    return list(dict.fromkeys(filter(None, names)))


def _annotations(data: Opened, images: str) -> list[str]:
    """Return the names of the masks and objects that belong to a column of images."""
    steps = {
        name: name.partition(".")[0] for name in _groups(data) if data._form(name).is_annotation
    }
    image_step = images.partition(".")[0]
    return [name for name, step in steps.items() if image_step in (step, data._step(step).leader)]


def _frames(data: Opened) -> Painter | None:
    """Return a painter that shows the middle frame of each video, or None without frames."""
    for name, children in data._version.children.items():
        parents, table = children.parentage, data._view(Opened, name)
        if parents and parents.table == ROOT and _holds_pictures(table, table.columns[0]):
            ends = np.searchsorted(parents.rows, np.arange(len(data) + 1))
            middles = ((ends[:-1] + ends[1:]) // 2).clip(max=len(table) - 1)
            return partial(_child, partial(_image, table, table.columns[0], []), middles)
    return None


def _child(paint: Painter, children: Any, row: int, side: int) -> Image.Image:
    return paint(int(children[row]), side)


def _image(data: Opened, column: str, annotations: list[str], row: int, side: int) -> Image.Image:
    pixels = as_pixels(data[column][row][None])[0].expand(3, -1, -1).permute(1, 2, 0)
    image = Image.fromarray(pixels.numpy())
    width, height = image.size
    image.thumbnail((side, side))
    for marks in (data[name][row] for name in annotations):
        if isinstance(marks, Tensor):
            image = _tinted(image, marks)
            continue
        labels = marks["labels"].tolist()
        for label, mask in zip(labels, marks.get("masks", ()), strict=False):
            image = _tinted(image, mask.long() * (label + 1))
        scale = torch.tensor([image.width / width, image.height / height] * 2)
        for label, box in zip(labels, (marks["boxes"] * scale).tolist(), strict=True):
            ImageDraw.Draw(image).rectangle(box, outline=_colour(label + 1))
    return image


def _slice(data: Opened, column: str, masks: list[str], row: int, side: int) -> Image.Image:
    """Draw the axial slice that has most of the mask, or else the middle one, with the front up."""
    volume, marks = data[column]._view(row, 0)[0], [data[name]._view(row, 0) for name in masks]
    counts = np.count_nonzero(marks[0], axis=(0, 1)) if marks else np.zeros(1)
    at = int(counts.argmax()) if counts.any() else volume.shape[-1] // 2
    grey, *tints = (torch.tensor(np.rot90(each[..., at]).copy()) for each in (volume, *marks))
    image = Image.fromarray(as_pixels(grey[None, None])[0, 0].numpy()).convert("RGB")
    return reduce(_tinted, tints, ImageOps.contain(image, (side, side)))


def _tinted(image: Image.Image, mask: Tensor) -> Image.Image:
    """Tint an image with a colour for each number in a mask, except where that is 0."""
    small = Image.fromarray(mask.int().numpy()).resize(image.size, Image.Resampling.NEAREST)
    values, at = np.unique(numbers := np.asarray(small), return_inverse=True)
    colours = np.array([*map(_colour, values.tolist())])[at.reshape(numbers.shape)]
    share = _TINT * (numbers != 0)[..., None]
    return Image.fromarray((np.asarray(image) * (1 - share) + colours * share).astype(np.uint8))


def _colour(number: int) -> tuple[int, ...]:
    """Return a colour for a number. Steps of the golden ratio keep near numbers' hues apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 1, 1))


def _spectrogram(data: Opened, column: str, row: int, side: int) -> Image.Image:
    values, rate = data[column][row].float(), data._form(column).rate
    if rate:
        window = max(rate // 40, 2)
        values = log_mel(values[: _SECONDS_SHOWN * rate], rate, window, window // 2, 64)
    values = values[:, : 100 * _SECONDS_SHOWN]
    values = values.clamp(min=float(values.max()) - _DECIBELS_SHOWN)
    grey = Image.fromarray(as_pixels(values.flip(0)[None, None])[0, 0].numpy())
    return ImageOps.colorize(grey.resize((side, side)), "black", "lightyellow", "crimson")
