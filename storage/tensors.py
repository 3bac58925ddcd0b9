"""Small tensor operations that writing and reading share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tensorprep.storage.format.artifact import Layout
from tensorprep.storage.keys import Array, Positions

Values: TypeAlias = Tensor | list[str]

STORABLE = (
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "bfloat16",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip


@dataclass(frozen=True)
class Batch:
    values: Values
    targets: Tensor | None = None  # set once a step has replaced the labels

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.values[rows], None if self.targets is None else self.targets[rows])

    def take(self, rows: Positions) -> "Batch":
        """A copy of some rows."""
        values = self.values
        values = values[rows] if isinstance(values, Tensor) else [values[row] for row in rows]
        return Batch(values, None if self.targets is None else self.targets[rows])

    def on_cpu(self) -> "Batch":
        values = self.values.cpu() if isinstance(self.values, Tensor) else self.values
        return Batch(values, None if self.targets is None else self.targets.cpu())

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        tensors = [b.values for b in batches if isinstance(b.values, Tensor)]
        texts = [text for b in batches if isinstance(b.values, list) for text in b.values]
        targets = [b.targets for b in batches if b.targets is not None]
        return cls(
            torch.cat(tensors) if tensors else texts, torch.cat(targets) if targets else None
        )

    @property
    def nbytes(self) -> int:
        values = self.values
        return values.nbytes if isinstance(values, Tensor) else sum(map(len, values))


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_array(tensor: Tensor) -> Array:
    """A CPU tensor's memory as an array. bfloat16, which NumPy lacks, comes as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensor(array: Array) -> Tensor:
    if array.flags.carray and array.dtype.isbuiltin and array.dtype.char not in "qQ":
        return torch.from_numpy(array)
    return torch.from_numpy(np.require(array, np.dtype(array.dtype.name), ["C", "W"]))


def compact(tensor: Tensor) -> Tensor:
    """A plain CPU tensor that owns just its values: saving a view saves all that it looks into."""
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu().as_subclass(Tensor)
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def pack_texts(texts: list[str]) -> dict[str, Tensor]:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    utf8 = np.frombuffer(b"".join(encoded), np.uint8)
    return {"utf8": to_tensor(utf8), "offsets": to_tensor(offsets)}


def unpack_texts(utf8: Array, offsets: Array) -> list[str]:
    content = utf8.tobytes()
    return [content[start:end].decode() for start, end in pairwise(offsets.tolist())]


def as_batch(arrays: Mapping[str, Array], layout: Layout) -> Batch:
    """From an artifact's "data" and "targets", whose dtypes its layout has."""

    def tensor(name: str) -> Tensor:
        plain = to_tensor(arrays[name])
        return plain.view(torch.bfloat16) if layout[name][0] == "bfloat16" else plain

    values = tensor("data") if "data" in layout else arrays["data"].tolist()
    return Batch(values, tensor("targets") if "targets" in layout else None)


def given_statistics(mean: list[float], std: list[float], *, images: bool) -> dict[str, Tensor]:
    shape = (-1, 1, 1) if images else (-1,)
    values = {"mean": mean, "std": std}
    return {name: torch.tensor(v, dtype=torch.float64).view(shape) for name, v in values.items()}


def standardise(values: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """(values - mean) / std in float32, on the values' device. uint8 counts as 0..1."""
    if values.dtype == torch.uint8:
        scale, shift = (t.float().to(values.device) for t in (1 / (255 * std), -mean / std))
        return _scaled(values, scale, shift)
    if values.dtype in (torch.float32, torch.float16, torch.bfloat16):
        mean, std = mean.float(), std.float()
    # Wider types stay in float64 until the mean is off: float32 would flatten a timestamp.
    return ((values.to(mean.dtype) - mean.to(values.device)) / std.to(values.device)).float()


def _scaled(pixels: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    # In place, unless grey has to widen to the statistics' three channels.
    widens = scale.ndim >= 3 and pixels.shape[-scale.ndim] < len(scale)
    values = pixels.float()
    return (values * scale if widens else values.mul_(scale)).add_(shift)
