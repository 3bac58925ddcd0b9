"""Choose where to compute, and spread work over the CPU's cores."""

import platform
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from tensorprep.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

_mps_turn = threading.RLock()


def choose_device(name: str) -> torch.device:
    """Return the device to compute on. Choosing a GPU starts CUDA, which no later fork can use.

    `cuda` becomes the calling thread's current GPU, since other threads would take the first.
    """
    counts = _device_counts(_usable_gpus)
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count())
    else:
        _require_among(counts, name)
    if name == "cuda":
        return torch.device(name, torch.cuda.current_device())
    return torch.device(name)


def require_device(name: str) -> None:
    """Refuse a device that this machine lacks, without starting CUDA."""
    _require_among(_device_counts(torch.cuda.device_count), name)


def _device_counts(gpus: Callable[[], int]) -> dict[str, Callable[[], int]]:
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
    if not torch.cuda.is_available():
        return 0
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        warnings.warn(f"CUDA does not start, and is not used: {error}", stacklevel=1)
        return 0
    return torch.cuda.device_count()


def processor() -> str:
    """Name the CPU's architecture and instruction set, which decide how torch's kernels round."""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor to a device. A copy to a GPU is queued from pinned memory, and not awaited."""
    if device.type == "cuda" and values.device.type == "cpu":
        return values.pin_memory().to(device, non_blocking=True)
    if device.type == "mps" and values.dtype == torch.float64:  # which it lacks
        values = values.float()
    return values.to(device)


def own_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Make the device current, with the one stream on which all threads compute there."""
    if device.type == "mps":  # only one thread may use it at a time
        return _mps_turn
    if device.type != "cuda":
        return nullcontext()
    # torch caches memory for each stream, so more streams would multiply what a run holds.
    return torch.cuda.stream(torch.cuda.default_stream(device))


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Map lazily on several threads of one core each, and yield the results in order.

    That beats sharing all cores in every operation.
    """
    if threads == 1:
        yield from map(function, items)
        return
    torch_threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads, initializer=_use_one_core)
    pending: deque[Future[Result]] = deque()
    try:
        _use_one_core()  # idle threads of this one's operations would spin on the pool's cores
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)  # the pool also set the default for new threads


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first call takes the process-wide default
    torch.set_num_threads(1)
