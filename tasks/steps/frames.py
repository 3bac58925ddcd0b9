"""The frames step: the pictures of a video at even times become its children."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import Field

from tensorprep.errors import Reject, UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import Operation, RowInfo, require_few_children
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.samples import opened
from tensorprep.tasks.core.step import Needs, Scope, detail
from tensorprep.tasks.steps.load.sizing import SizeSpec, Sizing

if TYPE_CHECKING:
    from tensorprep.storage.batch import Batch

_BYTES_HELD = 2**23


class FramesSpec(SizeSpec):
    per_second: float = Field(1, gt=0, le=1000)


class Frames(Sizing):
    kind = "frames"
    spec = FramesSpec

    per_second: float
    field: str = detail()

    @classmethod
    def from_spec(cls, name: str, spec: FramesSpec, scope: Scope) -> Self:
        given: dict[str, Any] = {"per_second": float(spec.per_second), "field": scope.field}
        return cls(name=name, dtype="uint8", shape=[3, 0, 0], **spec.geometry(), **given)

    @classmethod
    def template(cls, field: Form, model: str | None) -> list[str]:
        return ["frames:", "  per_second: 1       # their size is the model's unless set here"]

    def settle(self, wishes: Wishes) -> Self:
        if self.given.content != "video":
            raise UsageError(f"The step '{self.name}' needs the load of a video as its `input:`.")
        return super().settle(wishes)

    @property
    def needs(self) -> Needs:
        return Needs(rows="expand", rejects=True, samples=(self.field,))

    def open(self, device: Device, state: State | None) -> Operation:
        import numpy as np

        from tensorprep.storage.batch import Batch

        def frames(batch: Batch, rows: RowInfo) -> Batch:
            each = []
            for row, (sample, name) in enumerate(
                zip(cast(Any, batch.values)[1], rows.ids(), strict=True)
            ):
                try:
                    each.append(Batch.join([*map(rows.put_away, self._pieces(sample, name))]))
                except Reject as reason:
                    rows.reject(row, str(reason))
            counts = np.array([*map(len, each)], np.int64)
            return Batch(Batch.join(each).values if each else [], counts=counts)

        return Operation(frames, batch_size=1, streams=True)

    def _pieces(self, sample: Any, name: str) -> Iterator[Batch]:
        from PIL import Image

        from tensorprep.storage.batch import Batch
        from tensorprep.tasks.codecs.media.video import open_video
        from tensorprep.tasks.steps.load.run import Sizer

        sizer, held, count = Sizer(self), list[Array](), 0
        with opened(sample) as file, open_video(file) as video:
            require_few_children(self.name, int((video.stated_seconds or 0) * self.per_second))
            for pixels, times in video.pictures(self.per_second):
                require_few_children(self.name, count := count + times)
                picture = sizer.picture(Image.fromarray(pixels), video.size, name)
                for _ in range(times):
                    if len(held) * picture.nbytes >= _BYTES_HELD:
                        yield Batch(sizer.joined(held))
                        held = []
                    held.append(picture)
        yield Batch(sizer.joined(held))
