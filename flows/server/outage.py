"""Let a run finish, and its process end, when the Prefect server has gone.

Prefect would retry each request for a minute, and its workers would hold the process open until
they had tried each queued event and log. It has no public way to stop either.
"""

import logging
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any, Self

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from tensorprep.flows.server.connection import impatient_client, without_retries
from tensorprep.flows.server.patience import pause_asked, refusing_when, waiting_when_busy

_SECONDS_TO_COME_BACK = 2
_WORKERS = (EventsWorker, APILogWorker)
_last_api_url: str | None = None


class ServerWatch:
    """Tracks whether the server is up during a run, and quiets Prefect while it is down."""

    def __init__(self) -> None:
        self.is_down = False  # when it was last asked
        self._has_given_up = False
        self._undo = ExitStack()

    def answers(self) -> bool:
        """Whether the server is up. One that is busy or restarting is given time."""
        was_down = self.is_down
        with without_retries():
            error = self._client.api_healthcheck()
            if error and not was_down and pause_asked(error) is None:
                time.sleep(_SECONDS_TO_COME_BACK)
                error = self._client.api_healthcheck()
        self.is_down = error is not None
        return not self.is_down

    def glance(self) -> None:
        """Ask once, without waiting, and raise the error unless the server can take requests."""
        with without_retries(), waiting_when_busy(False):
            error = self._client.api_healthcheck()
        self.is_down = error is not None and pause_asked(error) is None
        if error:
            raise error

    def give_up(self) -> None:
        """Let each request that Prefect's engine still makes for this run fail at once."""
        self._has_given_up = True

    def __enter__(self) -> Self:
        self._undo.enter_context(refusing_when(lambda: self._has_given_up))
        self._undo.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
        # Else each lost batch of logs is printed, and one may be lost before we hear of the outage.
        logging.raiseExceptions = False
        for logger in ("", "prefect._internal"):
            for handler in logging.getLogger(logger).handlers:
                handler.addFilter(self._is_news)
                self._undo.callback(handler.removeFilter, self._is_news)
        return self

    def __exit__(self, *_: object) -> None:
        with self._undo:
            if self.is_down:
                _drop_what_is_queued()

    @cached_property
    def _client(self) -> SyncPrefectClient:
        return self._undo.enter_context(impatient_client())

    def _is_news(self, record: logging.LogRecord) -> bool:
        is_prefects = record.name.startswith(("prefect", *(kind.__name__ for kind in _WORKERS)))
        return not (self.is_down and is_prefects)


def leave_other_server(api_url: str) -> None:
    """Stop Prefect's worker for events if it serves another server, which it would stay with."""
    global _last_api_url
    if _last_api_url not in (None, api_url):
        with suppress(httpx.TransportError):
            httpx.get(f"{_last_api_url}/health", timeout=_SECONDS_TO_COME_BACK)
            EventsWorker.instance().drain()
        _drop_what_is_queued()
    _last_api_url = api_url


def _drop_what_is_queued() -> None:
    services: Any = EventsWorker  # it shares its instances with all of Prefect's services
    tasks = [w._task for w in list(services._instances.values()) if isinstance(w, _WORKERS)]
    deadline = time.monotonic() + _SECONDS_TO_COME_BACK
    for task in filter(None, tasks):
        while not task.done() and time.monotonic() < deadline:  # closing waits for the server too
            task.get_loop().call_soon_threadsafe(task.cancel)
            time.sleep(0.02)
