"""The tiles step: an image is cut into pieces of one size, which become its children."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import Field

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import Operation, RowInfo, as_tensors, require_few_children
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Needs, Scope, Step
from tensorprep.tasks.steps.load.sizing import Side

if TYPE_CHECKING:
    import torch


class TilesSpec(StepSpec):
    size: Side | tuple[Side, Side] = Field(description="A side, or [height, width].")


class Tiles(Step):
    kind = "tiles"
    spec = TilesSpec

    size: list[int]

    @classmethod
    def from_spec(cls, name: str, spec: TilesSpec, scope: Scope) -> Self:
        return cls(name=name, size=[spec.size] * 2 if isinstance(spec.size, int) else [*spec.size])

    def settle(self, wishes: Wishes) -> Self:
        if (shape := self.given.shape) is not None and len(shape) < 2:
            raise self._no_images()
        return self

    @property
    def form(self) -> Form:
        given = self.given
        shape = given.shape and [*given.shape[:-2], *self.size]
        return Form(given.dtype, shape, placement=given.placement).moved_by(self.name)

    @property
    def needs(self) -> Needs:
        return Needs(rows="expand")

    def open(self, device: Device, state: State | None) -> Operation:
        import torch

        from tensorprep.storage.batch import Batch, as_lists

        def tiles(batch: Batch, rows: RowInfo) -> Batch:
            each = [self._cut(image) for image in as_lists(as_tensors(self.name, batch.values))]
            return batch.expanded(torch.cat(each), [*map(len, each)])

        return Operation(tiles)

    def _cut(self, image: torch.Tensor) -> torch.Tensor:
        """Cut an image into tiles, row by row.

        The last ones end at the edge, so only an image smaller than a tile is padded.
        """
        import torch

        if image.ndim < 2:
            raise self._no_images()
        height, width = self.size
        lacking = max(width - image.shape[-1], 0), max(height - image.shape[-2], 0)
        image = torch.nn.functional.pad(image, (0, lacking[0], 0, lacking[1]))
        tops, lefts = (
            [*range(0, side - size, size), side - size]
            for side, size in zip(image.shape[-2:], self.size, strict=True)
        )
        require_few_children(self.name, len(tops) * len(lefts))
        return torch.stack([image[..., y : y + height, x : x + width] for y in tops for x in lefts])

    def _no_images(self) -> UsageError:
        return UsageError(f"The step '{self.name}' cuts images. Check its `input:`.")
