"""Small operations on tensors, and on the NumPy arrays that stand in for them.

Importing torch takes longer than a small run, so values stay arrays until a step needs a tensor.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, Union, overload

import numpy as np

from tensorprep.storage.keys import Array, offsets_of

if TYPE_CHECKING:
    from torch import Tensor

Dense: TypeAlias = Union["Tensor", Array]
STORABLE = (
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "bfloat16",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip


def has_torch() -> bool:
    """Whether torch is imported. Until then there is no tensor, and no setting of torch's."""
    return "torch" in sys.modules


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dense(value: object) -> TypeGuard[Dense]:
    return isinstance(value, np.ndarray) or is_tensor(value)


def dtype_name(values: Dense) -> str:
    if isinstance(values, np.ndarray):
        return str(values.dtype.name)
    return str(values.dtype).removeprefix("torch.")


def to_array(values: Dense) -> Array:
    """View a CPU tensor's memory as an array. bfloat16, which NumPy lacks, comes as int16."""
    if isinstance(values, np.ndarray):
        return values
    import torch

    return (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).numpy()


def to_numbers(values: Dense) -> Array:
    """Return the values as an array, from any device. bfloat16 becomes float32."""
    if isinstance(values, np.ndarray):
        return values
    return (values.float() if dtype_name(values) == "bfloat16" else values).numpy(force=True)


def to_tensor(values: Dense) -> Tensor:
    if not isinstance(values, np.ndarray):
        return values
    import torch

    if values.flags.carray and values.dtype.isbuiltin and values.dtype.char not in "qQ":
        return torch.from_numpy(values)
    return torch.from_numpy(np.require(values, np.dtype(values.dtype.name), ["C", "W"]))


def as_dtype(stored: Array, dtype: str) -> Dense:
    """Return the values that an array holds for a dtype. bfloat16's bits become a tensor."""
    if dtype != "bfloat16":
        return stored.astype(stored.dtype.name, copy=False)  # in this machine's byte order
    import torch

    return to_tensor(stored).view(torch.bfloat16)


def concatenated(parts: Sequence[Dense]) -> Dense:
    """Join rows end to end. The result is a tensor if any part is one."""
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    import torch

    return torch.cat([*map(to_tensor, parts)])


@overload
def compact(values: Tensor) -> Tensor: ...
@overload
def compact(values: Array) -> Array: ...
def compact(values: Dense) -> Dense:
    """Return plain CPU values that own just their memory. Saving a view saves all of its base."""
    if isinstance(values, np.ndarray):
        return np.require(values, values.dtype.name, "C")
    import torch

    values = values.detach().resolve_conj().resolve_neg().cpu().as_subclass(torch.Tensor)
    if values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes:
        return values
    return values.clone(memory_format=torch.contiguous_format)


def pack_texts(texts: Sequence[str | bytes]) -> dict[str, Array]:
    name = "bytes" if texts and isinstance(texts[0], bytes) else "utf8"
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    content, offsets = np.frombuffer(b"".join(encoded), np.uint8), offsets_of([*map(len, encoded)])
    return {name: content, "offsets": offsets}


def given_statistics(mean: list[float], std: list[float], *, images: bool) -> dict[str, Array]:
    shape = (-1, 1, 1) if images else (-1,)
    values = {"mean": mean, "std": std}
    return {name: np.array(v, np.float64).reshape(shape) for name, v in values.items()}


@overload
def standardise(values: Tensor, mean: Dense, std: Dense) -> Tensor: ...
@overload
def standardise(values: Array, mean: Dense, std: Dense) -> Array: ...
def standardise(values: Any, mean: Dense, std: Dense) -> Any:
    """Return (values - mean) / std in float32, on the values' device. uint8 counts as 0..1."""
    mean, std, dtype = to_array(mean), to_array(std), dtype_name(values)
    if dtype == "uint8":
        scale, shift = (_beside(values, t, "float32") for t in (1 / (255 * std), -mean / std))
        return _scaled(_cast(values, "float32"), scale, shift)
    # Wider types stay in float64 until the mean is off: float32 would flatten a timestamp.
    wide = "float32" if dtype in ("float32", "float16", "bfloat16") else dtype_name(mean)
    if wide == "float64" and is_tensor(values) and values.device.type == "mps":  # it has none
        return standardise(values.cpu(), mean, std).to(values.device)
    with np.errstate(all="ignore"):
        centred = _cast(values, wide) - _beside(values, mean, wide)
        return _cast(centred / _beside(values, std, wide), "float32")


def _scaled(pixels: Any, scale: Any, shift: Any) -> Any:
    if scale.ndim >= 3 and pixels.shape[-scale.ndim] < len(scale):  # grey widens to three channels
        pixels = pixels * scale
    else:
        pixels *= scale
    pixels += shift
    return pixels


def _cast(values: Dense, dtype: str) -> Any:
    if isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    return values.to(getattr(sys.modules["torch"], dtype))


def _beside(values: Dense, statistic: Array, dtype: str) -> Any:
    """Return a statistic as the kind that `values` are, on their device."""
    statistic = np.asarray(statistic, dtype)
    return statistic if isinstance(values, np.ndarray) else to_tensor(statistic).to(values.device)
