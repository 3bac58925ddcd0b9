"""Choose where to compute. A machine that has no accelerator needs no torch to tell."""

from __future__ import annotations

import glob
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from tensorprep.errors import UsageError
from tensorprep.storage.backend.libraries import installed_version
from tensorprep.storage.tensors import has_torch

if TYPE_CHECKING:
    from torch import Tensor

# The files through which Linux offers a GPU: NVIDIA's and Jetson's, AMD's, and any under WSL.
_DRIVERS = ("/dev/nvidia*", "/dev/nvmap", "/dev/kfd", "/dev/dxg")
_mps_turn = threading.RLock()


class Device(str):
    """A device's name, such as `cuda:0`, which torch takes wherever it takes a device."""

    @property
    def type(self) -> str:
        return self.partition(":")[0]


CPU = Device("cpu")


def choose_device(name: str) -> Device:
    """Return the device to compute on. Choosing a GPU starts CUDA, which no later fork can use.

    `cuda` becomes the calling thread's current GPU, since other threads would take the first.
    """
    if name == CPU or (name == "auto" and not (has_torch() or _may_have_accelerator())):
        return CPU
    import torch

    counts = _device_counts(_usable_gpus)
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count())
    else:
        _require_among(counts, name)
    return Device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)


def require_device(name: str) -> None:
    """Refuse a device that this machine lacks, without starting CUDA."""
    import torch

    _require_among(_device_counts(torch.cuda.device_count), name)


def _may_have_accelerator() -> bool:
    if sys.platform != "linux" or any(map(glob.glob, _DRIVERS)):
        return True
    return "xpu" in installed_version("torch")  # Intel's files are those of any laptop's GPU


def _device_counts(gpus: Callable[[], int]) -> dict[str, Callable[[], int]]:
    import torch

    others = {"mps": torch.mps.device_count, "xpu": torch.xpu.device_count, "cpu": lambda: 1}
    return {"cuda": gpus, **others}


def _require_among(counts: dict[str, Callable[[], int]], name: str) -> None:
    kind, _, number = name.partition(":")
    if int(number or 0) >= counts[kind]():
        present = ", ".join(f"{n} {kind}" for kind, count in counts.items() if (n := count()))
        raise UsageError(
            f"The device '{name}' is not available; torch finds {present}. Use --device auto."
        )


def _usable_gpus() -> int:
    """Count the GPUs after starting CUDA. NVML also lists those that this process cannot start."""
    import torch

    if not torch.cuda.is_available():
        return 0
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        warnings.warn(f"CUDA does not start, and is not used: {error}", stacklevel=1)
        return 0
    return torch.cuda.device_count()


def upload(values: Tensor, device: Device) -> Tensor:
    """Move a tensor to a device. A copy to a GPU is queued from pinned memory, and not awaited."""
    import torch

    if device.type == "cuda" and values.device.type == "cpu":
        return values.pin_memory().to(device, non_blocking=True)
    if device.type == "mps" and values.dtype == torch.float64:  # which it lacks
        values = values.float()
    return values.to(device)


def own_stream(device: Device) -> AbstractContextManager[Any]:
    """Make the device current, with the one stream on which all threads compute there."""
    if device.type == "mps":  # only one thread may use it at a time
        return _mps_turn
    if device.type != "cuda":
        return nullcontext()
    import torch

    # torch caches memory for each stream, so more streams would multiply what a run holds.
    return torch.cuda.stream(torch.cuda.default_stream(torch.device(device)))
