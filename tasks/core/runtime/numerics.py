"""Keep the caller's torch settings, which no key covers, out of computed values."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorprep.storage.tensors import has_torch

# Held by all that draws from torch's one global generator, or counts on it.
generator_lock = threading.RLock()
# A loader's worker may be forked while another thread holds it.
os.register_at_fork(after_in_child=generator_lock._at_fork_reinit)  # type: ignore[attr-defined]

_lock = threading.Lock()
_restore = ExitStack()
_users = 0
_takes_turns = ContextVar("takes_turns", default=True)


def own_turn() -> AbstractContextManager[object]:
    """Return the context to call the user's code in, which keeps other such code waiting."""
    return generator_lock if _takes_turns.get() else nullcontext()


@contextmanager
def without_turns() -> Iterator[None]:
    """Let the block's code run beside any other. The caller has made sure that this is safe."""
    token = _takes_turns.set(False)
    try:
        yield
    finally:
        _takes_turns.reset(token)


@contextmanager
def standard_numerics() -> Iterator[None]:
    """Run a block with torch's defaults: float32, no TF32, the CPU, and no autocast.

    The first two belong to the whole process, so the last thread to leave restores them.
    """
    global _users
    if not has_torch():
        yield
        return
    import torch

    with ExitStack() as stack:
        with _lock:
            if not _users:
                _restore.enter_context(_full_float32())
            _users += 1
            stack.callback(_leave)
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":  # entering it slows every operation
            stack.enter_context(torch.device("cpu"))
        yield


def _leave() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _restore.close()


@contextmanager
def _full_float32() -> Iterator[None]:
    import torch

    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    kernels = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        for kernel in kernels:
            undo.callback(_put_back, kernel, kernel.fp32_precision)
        # torch's older switches must agree with those above, and cannot be read unless they do.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        torch.set_default_dtype(torch.float32)
        yield


def _put_back(kernel: Any, precision: str) -> None:
    kernel.fp32_precision = "none"  # it may only have followed its backend's setting
    if kernel.fp32_precision != precision:
        kernel.fp32_precision = precision


@contextmanager
def own_generators() -> Iterator[None]:
    """Let a block draw from the global random generators, and restore their states afterwards."""
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with generator_lock, torch.random.fork_rng(devices=gpus):
        states = np.random.get_state(), random.getstate()
        try:
            yield
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])


def seed_generators(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python with a number of up to 32 bits."""
    import torch

    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # a user's transform may move its row there
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed)
    random.seed(seed)
