"""A run's pool of processes, for steps that Python's lock would keep on one core."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import Any, TypeVar

from tensorprep.errors import TensorprepError

Value = TypeVar("Value")
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # or it would take a model for a leak, and start again
}


class Processes:
    """Starts `count` processes at the first call. They need no `__main__` guard, and no files."""

    def __init__(self, count: int) -> None:
        self.count, self._lock = count, threading.Lock()
        self._pool: Any = None

    def call(self, step: str, function: Callable[..., Value], *arguments: Any) -> Value:
        with self._lock:
            if self._pool is None:
                import loky

                self._pool = loky.ProcessPoolExecutor(
                    self.count, initializer=_serve, initargs=[os.getpid()], env=_ENVIRONMENT
                )
        try:
            found: Value = self._pool.submit(function, *arguments).result()
        except BrokenExecutor as error:
            raise TensorprepError(
                f"A process of the step '{step}' has died, as when memory runs out or a library "
                "crashes. Try fewer --workers, or --debug. Finished work is kept."
            ) from error
        return found

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.shutdown(kill_workers=True)


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the run, which stores the rows in hand, and end if that run is killed."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
