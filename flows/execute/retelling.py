"""Show runs of the calling process on a server, now or later. It needs no Prefect or torch."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain

from tensorprep.errors import DamageError, TensorprepError
from tensorprep.flows.execute.engine import Engine
from tensorprep.flows.execute.executor import CACHED
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.execute.untold import TaskNote, UntoldRun, task_notes, untold_runs
from tensorprep.flows.explain.markdown import all_warnings, log_lines, summary_key, summary_markdown
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.thumbnails import earlier_thumbnails
from tensorprep.flows.server.discovery import Server, lost_warning
from tensorprep.flows.server.events import announce_versions, announce_warnings
from tensorprep.flows.server.home import take_remembered_stores
from tensorprep.flows.server.rest import PlainClient, Post, RestError, RestFlowRun, flow_run_name
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.files import remove
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version
from tensorprep.storage.store import Store

_SECONDS_SPARED = 3  # of a run's time, for the runs before it


class RetellingEngine(Engine):
    """Runs the tasks in the calling process, then sends their graph to a server's REST API.

    Making one starts its flow run, and raises `RestError` if the server will not have that.
    """

    def __init__(self, run: RunState, server: Server) -> None:
        super().__init__(run)
        job, self._server = run.job, server
        name = flow_run_name(job.name, datetime.now())
        retell_before(job, post := PlainClient(server).post)
        self._flow_run = RestFlowRun(post, name, job.parameters, job.tags)
        run.flow_run_id = self._flow_run.id

    @contextmanager
    def failure_shown(self) -> Iterator[None]:
        """End the flow run as Failed or Cancelled if the block raises."""
        try:
            yield
        except BaseException as error:
            with suppress(RestError):
                state = "FAILED" if isinstance(error, Exception) else "CANCELLED"
                self._flow_run.end(state, str(error))
            raise

    def announce(self, record: RunRecord, version: Version, progress: Progress) -> None:
        with self._loss_noted(record):
            job, flow_run = self.run.job, self._flow_run
            _send_graph(flow_run, task_notes(self.graph))
            pictures = earlier_thumbnails(job.store, job.name, version) or ""
            _send_outcome(flow_run, job.store, job.name, record, pictures)

    def complete(self, record: RunRecord) -> None:
        with self._loss_noted(record):
            self._flow_run.end("COMPLETED")

    @contextmanager
    def _loss_noted(self, record: RunRecord) -> Iterator[None]:
        try:
            yield
        except RestError:
            if (warning := lost_warning(self._server)) not in record.summary["warnings"]:
                record.summary["warnings"].append(warning)


def retell_before(job: Job, post: Post) -> None:
    """Tell a server of the store's runs that none has seen, as many as a few seconds allow."""
    with suppress(TensorprepError):
        names = [job.name] if job.store.catalog.is_remote else job.store.all_names()
        _retell(job.store, names, post, time.monotonic() + _SECONDS_SPARED)


def retell_all(server: Server, root: str | None) -> int:
    """Tell a server of the unseen runs in one store and in all that this user has run into.

    Returns their number.
    """
    count, post = 0, PlainClient(server).post
    for each in chain([root], take_remembered_stores()):
        with suppress(TensorprepError):  # it may be gone, or out of reach; its next run tells them
            store = Store(each)
            count += _retell(store, store.all_names(), post, math.inf)
    return count


def _retell(store: Store, names: list[str], post: Post, deadline: float) -> int:
    count = 0
    for path, run in untold_runs(store, names):
        if time.monotonic() > deadline:
            break
        with suppress(RestError):  # it stays for the next server
            _send_run(post, store, run, key=path.name)
            remove(path)
            count += 1
    return count


def _send_run(post: Post, store: Store, run: UntoldRun, key: str) -> None:
    started, ended = map(datetime.fromisoformat, (run.started, run.ended))
    flow_run = RestFlowRun(post, flow_run_name(run.name, started), run.parameters, run.tags, key)
    if flow_run.has_ended:
        return
    # Prefect cannot backdate a flow run.
    when = (
        f"It ran without a server, from {started.astimezone():%Y-%m-%d %H:%M:%S %Z} for "
        f"{(ended - started).total_seconds():.1f} s, and was listed later."
    )
    _send_graph(flow_run, run.tasks)
    flow_run.log([(logging.INFO, when)], run.started)
    if record := _record_of(store, run):
        _send_outcome(flow_run, store, run.name, record, when, run.ended)
    flow_run.end(run.state, " ".join(filter(None, [run.message, when])))


def _record_of(store: Store, run: UntoldRun) -> RunRecord | None:
    """Return the run's record, unless gc or a later preview has taken it."""
    if run.record:
        with suppress(DamageError):
            return store.run(run.name, run.record)
    preview = store.preview(run.name)
    return preview if preview and preview.id == run.record else None


def _send_graph(flow_run: RestFlowRun, tasks: list[TaskNote]) -> None:
    ids: list[str] = []
    for task in tasks:
        state = "Cached" if task.kind == CACHED else "Completed"
        ids.append(flow_run.add_task(task.kind, task.title, state, [ids[at] for at in task.above]))


def _send_outcome(
    flow_run: RestFlowRun,
    store: Store,
    name: str,
    record: RunRecord,
    opening: str,
    ended: str | None = None,
) -> None:
    """Send a run's events, its log and its page, which has `opening` above its table."""
    summary = record.summary
    announce_versions(store, name, flow_run.send_event, record.id)
    announce_warnings(summary, all_warnings(summary), flow_run.send_event)
    flow_run.log(log_lines(summary), ended)
    flow_run.add_page(summary_key(summary), summary_markdown(summary, opening))
