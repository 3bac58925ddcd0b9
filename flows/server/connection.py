"""Point Prefect at a server for the length of a run."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import TERMINAL_STATES
from prefect.context import (
    SettingsContext,
    get_settings_context,
    refresh_global_settings_context,
)
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler
from prefect.settings import get_current_settings
from pydantic import SecretStr

from tensorprep.errors import TensorprepError
from tensorprep.flows.server.busy import BUSY
from tensorprep.flows.server.discovery import Server
from tensorprep.flows.server.patience import waiting_when_busy

_RECORDING_SECONDS = 15


@contextmanager
def connected(server: Server) -> Iterator[None]:
    server.wait_until_ready()
    with pointed_at(server):
        _require_answer(server)
        yield


@contextmanager
def pointed_at(server: Server) -> Iterator[None]:
    """Point Prefect at the server within this context. The address and password are not saved."""
    api: dict[str, object] = {"url": server.api_url}
    if server.auth_string:
        api["auth_string"] = SecretStr(server.auth_string)
    with _with_settings("api", api, ui_url=server.ui_url), waiting_when_busy():
        yield


@contextmanager
def in_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a block, and leave all others alone."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def shared_with_process() -> Iterator[None]:
    """Put the current server into the environment for the length of a block.

    A task runner's threads and children look only there, and would otherwise start a server.
    """
    settings = get_current_settings()
    shared = {"PREFECT_API_URL": str(settings.api.url)}
    if settings.api.auth_string:
        shared["PREFECT_API_AUTH_STRING"] = settings.api.auth_string.get_secret_value()
    try:
        with in_environment(shared):
            refresh_global_settings_context()
            yield
    finally:
        refresh_global_settings_context()


@contextmanager
def console_logs_hidden() -> Iterator[None]:
    """Keep Prefect's lines about each task off the terminal. They still go to the UI."""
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
    """Wait until the server has the run's ended tasks, which it would lose if it stopped first."""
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
    """Let a request fail at once if the server is down. A busy one is still waited for."""
    return _with_settings("client", {"max_retries": 0})


def impatient_client() -> SyncPrefectClient:
    return get_client(httpx_settings={"timeout": httpx.Timeout(10, connect=3)}, sync_client=True)


def unusable(server: Server, error: httpx.HTTPError) -> TensorprepError:
    """Turn a failed request into an error that gives the cause and the remedy."""
    status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
    if status in BUSY:
        problem = f"has been busy for minutes (status {status}). Run again later."
    elif status not in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        problem = (
            f"does not answer ({cause_of(error)}). Start it, or unset PREFECT_API_URL to run "
            "without it."
        )
    elif server.password_file:
        problem = f"was started with another password than {server.password_file} has. Restart it."
    else:
        problem = (
            f"wants other credentials ({status}). Set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY "
            "for Prefect Cloud."
        )
    return TensorprepError(f"The Prefect server at {server.api_url} {problem}")


def cause_of(error: httpx.HTTPError) -> str:
    """Name the cause of a failed request, without the URL, which may hold a password."""
    if isinstance(error, httpx.HTTPStatusError):
        return f"status {error.response.status_code}"
    return str(error) or "timed out"


def _require_answer(server: Server) -> None:
    """Raise if the server refuses a request. Prefect would retry at length, then crash."""
    with without_retries(), impatient_client() as client:
        try:
            client.request("POST", "/flows/count", json={})  # the health check takes no credentials
        except httpx.HTTPError as error:
            raise unusable(server, error) from None


def _with_settings(
    group: str, values: dict[str, object], **ungrouped: object
) -> AbstractContextManager[object]:
    """Change some of Prefect's settings for a block, faster than `temporary_settings` does."""
    now = get_settings_context()
    changed = getattr(now.settings, group).model_copy(update=values)
    settings = now.settings.model_copy(update={group: changed, **ungrouped})
    return SettingsContext(profile=now.profile, settings=settings)
