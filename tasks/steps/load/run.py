"""Decode samples. One that cannot be decoded is rejected."""

import io
from collections.abc import Callable
from typing import Any, cast

import torch

from tensorprep.errors import Reject
from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.class_names import joined
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import to_tensor
from tensorprep.tasks.codecs.images.headers import outline
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.samples import Samples
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.core.view import UPRIGHT, View
from tensorprep.tasks.steps.load.sizer import Sizer


class Decoder:
    def __init__(self, step: Step, codec: Codec) -> None:
        self._codec, self._form, self._sizer = codec, step.form, Sizer(step)
        self._field, self._follows = step.needs.field, step.settings().get("follows")

    def __call__(self, batch: Batch, rows: RowInfo) -> Batch:
        samples, codec, sizer = cast(Samples, batch.values), self._codec, self._sizer
        if not codec.form.has_any_size:
            return Batch(sizer.batch(codec.decode(samples), rows.ids))

        def picture(row: int, name: str) -> torch.Tensor:
            return sizer.picture(*codec.picture(samples[row], name, sizer.enough), name)

        return Batch(sizer.joined(images) if (images := _each(picture, rows)) else [])

    def row_by_row(self, batch: Batch, rows: RowInfo) -> Batch:
        samples, *images = cast(
            Any, batch.values if isinstance(batch.values, tuple) else [batch.values]
        )

        def decoded(row: int, name: str) -> Any:
            view = self._view(images[0][row] if images else None, name)
            try:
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
    tensors = [to_tensor(row).to(getattr(torch, str(form.dtype))) for row in rows]
    return Ragged.of(tensors) if VARIES in (form.shape or ()) else torch.stack(tensors)
