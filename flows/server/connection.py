"""Point Prefect at a server for the length of a run."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import TERMINAL_STATES
from prefect.context import SettingsContext, get_settings_context, refresh_global_settings_context
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler
from prefect.settings import get_current_settings

from tensorprep.errors import TensorprepError
from tensorprep.flows.server.discovery import Server

_RECORDING_SECONDS = 15
_API_URL = "PREFECT_API_URL"


@contextmanager
def connected(server: Server) -> Iterator[None]:
    server.wait_until_ready()
    with ExitStack() as stack:
        if get_current_settings().api.url != server.api_url:
            stack.enter_context(_with_setting("api", url=server.api_url))
        _require_answer(server)
        yield


@contextmanager
def shared_with_process() -> Iterator[None]:
    """A task runner's own threads and children see only the environment's server, or start one."""
    before = os.environ.get(_API_URL)
    os.environ[_API_URL] = str(get_current_settings().api.url)
    refresh_global_settings_context()
    try:
        yield
    finally:
        del os.environ[_API_URL]
        os.environ.update({} if before is None else {_API_URL: before})
        refresh_global_settings_context()


@contextmanager
def console_logs_hidden() -> Iterator[None]:
    """Prefect's lines about each task go to the UI, and would bury our own on the terminal."""
    loggers = [logging.getLogger(name) for name in ("", "prefect.flow_runs", "prefect.task_runs")]
    handlers = [h for log in loggers for h in log.handlers if isinstance(h, PrefectConsoleHandler)]

    def is_shown(record: logging.LogRecord) -> bool:
        return not record.name.startswith(("prefect.flow_runs", "prefect.task_runs", "prefect.eng"))

    for handler in handlers:
        handler.addFilter(is_shown)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_shown)


def wait_until_recorded(flow_run_id: UUID | None, tasks: int) -> None:
    """Task runs reach the database late, as events; a server that stops first loses them."""
    EventsWorker.instance().wait_until_empty()
    APILogWorker.drain_all()
    ended = {"type": {"any_": sorted(TERMINAL_STATES)}, "name": {"any_": ["NotReady"]}}
    query = {
        "flow_runs": {"id": {"any_": [str(flow_run_id)]}},
        "task_runs": {"state": {"operator": "or_", **ended}},
    }
    deadline = time.monotonic() + _RECORDING_SECONDS
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            if client.request("POST", "/task_runs/count", json=query).json() >= tasks:
                return
            time.sleep(0.05)


def without_retries() -> AbstractContextManager[object]:
    return _with_setting("client", max_retries=0)


def impatient_client() -> SyncPrefectClient:
    return get_client(httpx_settings={"timeout": httpx.Timeout(10, connect=3)}, sync_client=True)


def unusable(server: Server, error: httpx.HTTPError) -> TensorprepError:
    status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
    if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        return TensorprepError(
            f"The Prefect server at {server.api_url} wants other credentials ({status}). Set "
            "PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Prefect Cloud."
        )
    cause = f"status {status}" if status else str(error) or "timed out"
    return TensorprepError(
        f"The Prefect server at {server.api_url} does not answer ({cause}). "
        "Start it, or unset PREFECT_API_URL to run without it."
    )


def _with_setting(group: str, **values: object) -> AbstractContextManager[object]:
    """`temporary_settings` would read all of the environment again, for a tenth of a second."""
    now = get_settings_context()
    changed = getattr(now.settings, group).model_copy(update=values)
    settings = now.settings.model_copy(update={group: changed})
    return SettingsContext(profile=now.profile, settings=settings)


def _require_answer(server: Server) -> None:
    """Prefect's own client would retry for a long time, and end in a traceback."""
    with without_retries(), impatient_client() as client:
        try:
            client.request("POST", "/flows/count", json={})  # the health check takes no credentials
        except httpx.HTTPError as error:
            raise unusable(server, error) from None
