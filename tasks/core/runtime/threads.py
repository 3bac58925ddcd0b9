"""Spread work over the CPU's cores."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tensorprep.storage.tensors import has_torch
from tensorprep.tasks.core.runtime.machine import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread = threading.local()


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Map lazily on several threads of one core each, and yield the results in order.

    That beats sharing all cores in every operation.
    """
    if threads == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, initializer=_join_pool)
    pending: deque[Future[Result]] = deque()
    cores = cores_at_hand()
    try:
        _let_torch_use(1)  # idle threads of this one's operations would spin on the pool's cores
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        _let_torch_use(cores)  # the pool also set the default for new threads


def cores_at_hand() -> int:
    """Return the number of cores that one operation on this thread may use."""
    if getattr(_thread, "is_in_pool", False):
        return 1
    if not has_torch():
        return usable_cores()
    import torch

    return torch.get_num_threads()


def _join_pool() -> None:
    _thread.is_in_pool = True
    _let_torch_use(1)


def _let_torch_use(cores: int) -> None:
    if has_torch():
        import torch

        torch.get_num_threads()  # a thread's first call takes the process-wide default
        torch.set_num_threads(cores)
