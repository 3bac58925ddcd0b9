"""The event loop on which all external steps of a process run."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

Value = TypeVar("Value")
_lock = threading.Lock()


def run_on_loop(coroutine: Coroutine[Any, Any, Value]) -> Future[Value]:
    """Start a coroutine from any thread, even one that runs a notebook's own loop."""
    with _lock:
        return asyncio.run_coroutine_threadsafe(coroutine, _loop(os.getpid()))


def on_own_thread(function: Callable[[], Value]) -> "asyncio.Future[Value]":
    """Call a function on a new thread, which does not keep Python from exiting if it stalls."""
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # asyncio would never deliver it
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[call], daemon=True).start()
    return asyncio.wrap_future(future)


class _ThreadsInContext(ThreadPoolExecutor):
    """Hands each call its caller's context, by which the files that it opens are traced."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(copy_context().run, fn, *args, **kwargs)


@cache  # it lasts, since a client's connections belong to the loop that opened them
def _loop(_process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ThreadsInContext(1024))  # the user's `concurrency` is the limit
    threading.Thread(target=loop.run_forever, name="external steps", daemon=True).start()
    return loop
