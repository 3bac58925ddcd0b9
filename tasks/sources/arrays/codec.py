"""Arrays as a field. Images among them become channels first."""

from typing import TYPE_CHECKING, Any, cast

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.form import Form
from tensorprep.tasks.sources.arrays.rows import as_array, as_rows, dtype_of
from tensorprep.tasks.sources.base.codec import Codec, require_batch
from tensorprep.tasks.sources.base.scan import Samples

if TYPE_CHECKING:
    from torch import Tensor


class ArrayCodec(Codec):
    name = description = "arrays"
    default_steps = ("load", "normalise")
    hashes_samples = False  # its scan's `read` checks them, many at a time

    @property
    def form(self) -> Form:
        shape, layout = self.schema["shape"], self.schema["layout"]
        if layout == "hwc":
            shape = [shape[2], *shape[:2]]
        return Form(self.schema["dtype"], [1, *shape] if layout == "hw" or not shape else shape)

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        if isinstance(given, list | tuple) and not self.is_from_old_release:
            given = [*map(self._shown, given)]
        rows, dtype, shape = as_array(as_rows(given)[:]), self.schema["dtype"], self.schema["shape"]
        if list(rows.shape[1:]) != shape:
            raise UsageError(f"Rows must have the shape {shape}, not {list(rows.shape[1:])}.")
        if dtype_of(rows) == dtype:
            return rows
        # uint8 is scaled to 0..1 and nothing else is, so it cannot be converted without a guess.
        if dtype in ("float32", "float64") and dtype_of(rows) not in ("uint8", "bfloat16"):
            return rows.astype(dtype)
        raise UsageError(f"Rows must be {dtype}, as the source's are, not {dtype_of(rows)}.")

    def _shown(self, sample: Any) -> Any:
        """A PIL image as a run would have stored it, and any other sample as it is."""
        from PIL import Image, ImageOps

        from tensorprep.tasks.sources.pictures.decode import as_shown

        if not isinstance(sample, Image.Image):
            return sample
        if sample.mode != "L" and self.schema["shape"][-1:] != [3]:  # the source was no pictures
            return sample
        upright = ImageOps.exif_transpose(sample)
        return as_shown(upright, self.schema.get("bits"), profiles=self.profiles)

    def decode(self, samples: Samples) -> "Tensor":
        import torch

        from tensorprep.storage.tensors import to_tensor

        values, layout = to_tensor(cast(Array, samples)), self.schema["layout"]
        if self.schema["dtype"] == "bfloat16":
            values = values.view(torch.bfloat16)
        if layout == "hwc":
            return values.permute(0, 3, 1, 2)
        return values.unsqueeze(1) if layout == "hw" or values.ndim == 1 else values
