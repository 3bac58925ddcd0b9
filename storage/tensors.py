"""Small tensor operations that writing and reading share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tensorprep.storage.keys import Array, offsets_of

STORABLE = (
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "bfloat16",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_array(tensor: Tensor) -> Array:
    """View a CPU tensor's memory as an array. bfloat16, which NumPy lacks, comes as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensor(array: Array) -> Tensor:
    if array.flags.carray and array.dtype.isbuiltin and array.dtype.char not in "qQ":
        return torch.from_numpy(array)
    return torch.from_numpy(np.require(array, np.dtype(array.dtype.name), ["C", "W"]))


def compact(tensor: Tensor) -> Tensor:
    """Return a plain CPU tensor that owns just its values. Saving a view saves all of its base."""
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu().as_subclass(Tensor)
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def pack_texts(texts: Sequence[str | bytes]) -> dict[str, Tensor]:
    name = "bytes" if texts and isinstance(texts[0], bytes) else "utf8"
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    content, offsets = np.frombuffer(b"".join(encoded), np.uint8), offsets_of([*map(len, encoded)])
    return {name: to_tensor(content), "offsets": to_tensor(offsets)}


def given_statistics(mean: list[float], std: list[float], *, images: bool) -> dict[str, Tensor]:
    shape = (-1, 1, 1) if images else (-1,)
    values = {"mean": mean, "std": std}
    return {name: torch.tensor(v, dtype=torch.float64).view(shape) for name, v in values.items()}


def standardise(values: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return (values - mean) / std in float32, on the values' device. uint8 counts as 0..1."""
    if values.dtype == torch.uint8:
        scale, shift = (t.float().to(values.device) for t in (1 / (255 * std), -mean / std))
        return _scaled(values, scale, shift)
    if values.dtype in (torch.float32, torch.float16, torch.bfloat16):
        mean, std = mean.float(), std.float()
    elif values.device.type == "mps":  # it has no float64
        return standardise(values.cpu(), mean, std).to(values.device)
    # Wider types stay in float64 until the mean is off: float32 would flatten a timestamp.
    return ((values.to(mean.dtype) - mean.to(values.device)) / std.to(values.device)).float()


def _scaled(pixels: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    # In place, unless grey has to widen to the statistics' three channels.
    widens = scale.ndim >= 3 and pixels.shape[-scale.ndim] < len(scale)
    values = pixels.float()
    return (values * scale if widens else values.mul_(scale)).add_(shift)
