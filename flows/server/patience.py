"""Make Prefect's clients wait out a busy server, and give up on one that has gone.

By themselves they try a request six times, however short the pauses are, and try the websocket
that carries the task runs only once. Prefect makes these clients in many places and has no hook
for them, so their methods are wrapped. Outside of `waiting_when_busy` and `refusing_when`, the
wrappers change nothing.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import httpx
from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient
from prefect.events.clients import PrefectEventsClient
from websockets.exceptions import InvalidStatus

from tensorprep.flows.server.busy import BUSY, Backoff, seconds_asked

_may_wait = ContextVar("may_wait", default=False)
_is_hopeless: ContextVar[Callable[[], bool]] = ContextVar("is_hopeless", default=lambda: False)


@contextmanager
def waiting_when_busy(may_wait: bool = True) -> Iterator[None]:
    _wrap_clients()
    token = _may_wait.set(may_wait)
    try:
        yield
    finally:
        _may_wait.reset(token)


@contextmanager
def refusing_when(is_hopeless: Callable[[], bool]) -> Iterator[None]:
    """Within the block, a synchronous request fails at once whenever `is_hopeless` says so."""
    _wrap_clients()
    token = _is_hopeless.set(is_hopeless)
    try:
        yield
    finally:
        _is_hopeless.reset(token)


def pause_asked(error: BaseException | None) -> float | None:
    """Return the seconds that a busy server has asked for, or None for any other outcome."""
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in BUSY:
        return seconds_asked(error.response.headers.get("Retry-After"))
    return None


@cache
def _wrap_clients() -> None:
    for client, method, wrap in (
        (PrefectHttpxSyncClient, "send", _patient),
        (PrefectHttpxAsyncClient, "send", _patient_async),
        (PrefectEventsClient, "_reconnect", _patient_async),
    ):
        setattr(client, method, wrap(getattr(client, method)))


def _patient(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def repeated(client: httpx.Client, request: httpx.Request, **options: Any) -> Any:
        if _is_hopeless.get()():
            raise httpx.RequestError("the server is down", request=request)
        backoff = Backoff()
        while True:
            try:
                return method(client, request, **options)
            except httpx.HTTPStatusError as refusal:
                time.sleep(_pause_or_raise(backoff, refusal))

    return repeated


def _patient_async(method: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    @wraps(method)
    async def repeated(*arguments: Any, **options: Any) -> Any:
        backoff = Backoff()
        while True:
            try:
                return await method(*arguments, **options)
            except (httpx.HTTPStatusError, InvalidStatus) as refusal:
                await asyncio.sleep(_pause_or_raise(backoff, refusal))

    return repeated


def _pause_or_raise(backoff: Backoff, refusal: httpx.HTTPStatusError | InvalidStatus) -> float:
    status, retry_after = refusal.response.status_code, refusal.response.headers.get("Retry-After")
    if _may_wait.get() and (pause := backoff.pause_after(status, retry_after)):
        return pause
    raise refusal
