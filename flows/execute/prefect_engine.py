"""Carry a run's tasks out as Prefect tasks, and keep the UI up to date."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any
from uuid import UUID

import httpx
from prefect import artifacts, get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.events.related import related_resources_from_run_context
from prefect.runtime import flow_run
from prefect.utilities.asyncutils import run_coro_as_sync

from tensorprep.errors import CancelledError
from tensorprep.flows.execute.engine import Engine
from tensorprep.flows.execute.executor import Errand, Executor, TaskRun
from tensorprep.flows.execute.failures import told
from tensorprep.flows.execute.retelling.sending import retell_before
from tensorprep.flows.execute.runners import prefect_task, start_runner, task_run_of
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.markdown import all_warnings, log_lines, summary_key, summary_markdown
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.thumbnails import thumbnails
from tensorprep.flows.server.connection import cause_of, without_retries
from tensorprep.flows.server.events import (
    Send,
    announce_failure,
    announce_versions,
    announce_warnings,
)
from tensorprep.flows.server.outage import ServerWatch
from tensorprep.flows.server.patience import pause_asked, waiting_when_busy
from tensorprep.flows.server.rest import RestError, flow_run_name
from tensorprep.flows.spec.runner import DaskSpec
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version

_SECONDS_BETWEEN_BEATS = 1.5
_SECONDS_WHILE_DOWN = 30
_SECONDS_BETWEEN_FIGURES = 15  # of calls


class PrefectEngine(Engine):
    """The engine inside a flow run. It shows progress in the UI, and hears Cancel from there."""

    def __init__(self, run: RunState, server: ServerWatch) -> None:
        super().__init__(run)
        self._server = server
        self._bar: Any = None
        self._next_percent = self._next_figures = 0.0
        self._next_beat = time.monotonic() + _SECONDS_BETWEEN_BEATS

    def introduce(self, parameters: dict[str, str] | None = None) -> None:
        """Name and tag the flow run after its dataset, which only the pipeline file may know.

        The server then hears of the earlier runs that it has missed.
        """
        job, self.run.flow_run_id = self.run.job, flow_run.id
        name = flow_run_name(job.name, flow_run.scheduled_start_time)
        tags = sorted({*flow_run.tags, *job.tags})
        with _harmless(), get_client(sync_client=True) as client:
            client.update_flow_run(UUID(flow_run.id), name=name, tags=tags, parameters=parameters)
            with without_retries():
                retell_before(job, partial(_post, client))

    def call(self, errand: Errand) -> TaskRun:
        above = [task_run.state for task_run in errand.above]
        state = prefect_task(errand)(errand.work, wait_for=above, return_state=True)
        return task_run_of(errand, state)

    def start_executor(self) -> AbstractContextManager[Executor]:
        given, lease = self.run.job.runner, self.run.lease
        if given is None:
            return super().start_executor()
        assert lease
        lease.hold(["workers"])  # they look for its file, and may start before any plan
        if isinstance(given, DaskSpec) or type(given).__name__ == "DaskTaskRunner":
            from tensorprep.flows.execute.dask import start_dask

            return start_dask(given, lease.path)
        return start_runner(given, lease.path)

    def beat(self, progress: Progress) -> None:
        # The caller hands out the tasks, so a busy server must only put off the next beat.
        if time.monotonic() < self._next_beat:
            return
        pause = _SECONDS_BETWEEN_BEATS
        try:
            self._server.glance()
            with without_retries(), waiting_when_busy(False):
                self._exchange_news(progress)
        except httpx.HTTPError as error:
            asked = _SECONDS_WHILE_DOWN if self._server.is_down else pause_asked(error)
            pause = max(pause, asked or 0)
        self._next_beat = time.monotonic() + pause

    def _exchange_news(self, progress: Progress) -> None:
        percent = 100 * progress.share_done
        is_old = progress.is_calling and time.monotonic() > self._next_figures
        if percent >= self._next_percent or is_old:  # each update is also a dot in the run's graph
            self._next_percent, self._next_figures = (
                percent + 2,
                time.monotonic() + _SECONDS_BETWEEN_FIGURES,
            )
            self._show_progress(percent, progress.lines())
            if progress.is_calling:  # the progress's card has no room for the calls
                get_run_logger().info("%s", "; ".join(progress.lines()))
        # Only a worker passes Cancel on to its process, and a plain run has no worker.
        with get_client(sync_client=True) as client:
            state = client.read_flow_run(UUID(flow_run.id)).state
        if state and (state.is_cancelling() or state.is_cancelled()):
            self.run.stop.set()

    def warn(self, warning: str) -> None:
        get_run_logger().warning("%s", warning)

    def announce(self, record: RunRecord, version: Version, progress: Progress) -> None:
        job, summary = self.run.job, record.summary
        for level, line in log_lines(summary):
            get_run_logger().log(level, "%s", line)
        if not self._server.answers():
            return
        with _harmless():
            announce_versions(job.store, job.name, send := _event_sender())
            announce_warnings(summary, all_warnings(summary), send)
        with _harmless():
            if progress.lines():
                self._show_progress(100, progress.lines())
            page = summary_markdown(summary, thumbnails(job.store, job.name, record, version))
            artifacts.create_markdown_artifact(page, key=summary_key(summary))

    def _show_progress(self, percent: float, lines: list[str]) -> None:
        description = "; ".join(lines)
        if self._bar is None:
            self._bar = artifacts.create_progress_artifact(percent, description=description)
        else:
            artifacts.update_progress_artifact(self._bar, percent, description=description)


@contextmanager
def failure_announced(name: str) -> Iterator[None]:
    """Send the block's error to the server as an event, and raise it again."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, CancelledError):
            with _harmless(), without_retries():
                announce_failure(name, told(error), _event_sender())
        raise


def _post(client: SyncPrefectClient, path: Any, body: object) -> Any:
    try:
        answer = client.request("POST", path, json=body)
    except httpx.HTTPError as error:
        raise RestError(cause_of(error)) from error
    return answer.json() if answer.content else None


def _event_sender() -> Send:
    """Return a function that posts events. Unlike `emit_event`, it raises if one is lost."""
    related: Any = cache(lambda: run_coro_as_sync(_this_run()))

    def send(event: dict[str, Any]) -> None:
        whole = event | {"related": [*event["related"], *related()]}
        with get_client(sync_client=True) as client:
            client.request("POST", "/events", json=[whole])

    return send


async def _this_run() -> list[dict[str, str]]:
    async with get_client() as client:
        return [each.root for each in await related_resources_from_run_context(client)]


@contextmanager
def _harmless() -> Iterator[None]:
    """Log a failed request and go on. A progress bar must not fail hours of work."""
    try:
        yield
    except httpx.HTTPError as error:
        get_run_logger().warning("Cannot update the Prefect UI: %s", cause_of(error))
