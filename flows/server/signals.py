"""Stop a run on SIGTERM just as on Ctrl-C."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tensorprep.errors import CancelledError

STOPPED = "Stopped on request; finished work is kept."


class _Handler:
    def __init__(self) -> None:
        self.was_called, self._pid = False, os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a fork, such as a worker that its pool ends
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # A supervisor may signal both a group and its members, and must not cut the saving short.
        is_stopping = self.was_called or isinstance(sys.exception(), KeyboardInterrupt)
        self.was_called = True
        if not is_stopping:
            raise KeyboardInterrupt


_handlers: list[_Handler] = []


@contextmanager
def sigterm_as_interrupt() -> Iterator[_Handler]:
    """Within the block, the first SIGTERM raises KeyboardInterrupt."""
    handler, before = _Handler(), signal.getsignal(signal.SIGTERM)
    if not _is_main_thread() or before in (None, signal.SIG_IGN):
        yield handler
        return
    _handlers.append(handler)
    signal.signal(signal.SIGTERM, handler)
    try:
        yield handler
    finally:
        signal.signal(signal.SIGTERM, before)
        _handlers.pop()


@contextmanager
def sigterm_deferred() -> Iterator[None]:
    """Let SIGTERM interrupt the block, and only afterwards do what the calling program chose."""
    before, handler = signal.getsignal(signal.SIGTERM), _Handler()
    if isinstance(before, _Handler):  # the command's own
        yield
        return
    try:
        with sigterm_as_interrupt() as handler:
            yield
    finally:
        if handler.was_called:
            if not callable(before):
                raise SystemExit(128 + signal.SIGTERM) from None
            before(signal.SIGTERM, None)
            raise CancelledError(STOPPED) from None


def reclaim_sigterm() -> None:
    """Put our handler back inside a flow, since Prefect's would show the run as Crashed."""
    if _handlers and _is_main_thread():
        signal.signal(signal.SIGTERM, _handlers[-1])


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
