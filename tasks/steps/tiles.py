"""The tiles step: an image or a volume is cut into pieces of one size, which are its children."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import BYTES, TEXT, Form, require_aligned, require_one_grid
from tensorprep.tasks.core.operation import Operation, RowInfo, as_tensors, require_few_children
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import StepSpec, listed
from tensorprep.tasks.core.step import Needs, Scope, Step
from tensorprep.tasks.steps.load.sizing import Side

if TYPE_CHECKING:
    from torch import Tensor


class TilesSpec(StepSpec):
    size: Annotated[list[Side], listed, Field(min_length=1, max_length=3)] = Field(
        description="A side, [height, width], or three sides for volumes."
    )


class Tiles(Step):
    kind = "tiles"
    spec = TilesSpec
    takes_several = True

    size: list[int]
    outputs: list[str] | None = None  # one for each input, if there are several

    @classmethod
    def from_spec(cls, name: str, spec: TilesSpec, scope: Scope) -> Self:
        return cls(name=name, size=spec.size)

    def settle(self, wishes: Wishes) -> Self:
        forms = dict(zip(self.references, self.input_forms, strict=True))
        for name, form in forms.items():
            is_flat = form.shape is not None and len(form.shape) < 2
            if is_flat or form.outputs or form.dtype in (TEXT, BYTES):
                raise self._no_images(f"'{name}' gives {form}")
        outputs = self.outputs_named_by_inputs()
        require_aligned(forms)
        require_one_grid(forms)
        first, asker = self.input_forms[0], f"The `size` of '{self.name}'"
        size = first.sides_for(
            self.size, min(len(first.shape or "CHW"), 3), asker, self.references[0]
        )
        return replace(self, size=size, outputs=outputs)

    @property
    def form(self) -> Form:
        if not self.outputs:
            return self._tile_of(self.given)
        return Form(
            outputs=dict(zip(self.outputs, map(self._tile_of, self.input_forms), strict=True))
        )

    @property
    def needs(self) -> Needs:
        return Needs(rows="expand")

    def open(self, device: Device, state: State | None) -> Operation:
        import torch

        from tensorprep.storage.batch import Batch, as_lists

        def tiles(batch: Batch, rows: RowInfo) -> Batch:
            inputs: Any = batch.values if self.outputs else [batch.values]
            columns = [as_lists(as_tensors(self.name, values)) for values in inputs]
            each = [self._cut(row) for row in zip(*columns, strict=True)]
            joined = [torch.cat(column) for column in zip(*each, strict=True)]
            values: Any = (
                dict(zip(self.outputs, joined, strict=True)) if self.outputs else joined[0]
            )
            return batch.expanded(values, [len(row[0]) for row in each])

        return Operation(tiles)

    def _tile_of(self, given: Form) -> Form:
        shape = given.shape and [*given.shape[: -len(self.size)], *self.size]
        content = given.content if given.content in ("mask", "volume") else None
        return Form(given.dtype, shape, content=content, placement=given.placement).moved_by(
            self.name
        )

    def _cut(self, images: tuple[Tensor, ...]) -> list[Tensor]:
        """Cut an image, and all that lies on it, into tiles, row by row.

        The last ones end at the edge, so only an image smaller than a tile is padded.
        """
        import torch

        axes, shapes = len(self.size), [list(image.shape) for image in images]
        if any(len(shape) < axes or shape[-axes:] != shapes[0][-axes:] for shape in shapes):
            raise self._no_images(f"a row has {' and '.join(map(str, shapes))}")
        lacking = [
            max(size - side, 0) for side, size in zip(shapes[0][-axes:], self.size, strict=True)
        ]
        padding = [amount for missing in reversed(lacking) for amount in (0, missing)]
        padded = [torch.nn.functional.pad(image, padding) for image in images]
        spans = [
            [slice(start, start + size) for start in (*range(0, side - size, size), side - size)]
            for side, size in zip(padded[0].shape[-axes:], self.size, strict=True)
        ]
        require_few_children(self.name, math.prod(map(len, spans)))
        boxes: list[Any] = [(..., *box) for box in product(*spans)]
        return [torch.stack([image[box] for box in boxes]) for image in padded]

    def _no_images(self, found: str) -> UsageError:
        return UsageError(
            f"The step '{self.name}' cuts images or volumes, with masks of their size, but "
            f"{found}. Check its `input:`."
        )
