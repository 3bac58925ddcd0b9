"""Send the graph and the outcome of runs that have ended to a server."""

import logging
import math
import time
from contextlib import suppress
from datetime import datetime
from itertools import chain

from tensorprep.errors import DamageError, TensorprepError
from tensorprep.flows.execute.executor import CACHED
from tensorprep.flows.execute.retelling.notes import TaskNote, UntoldRun, untold_runs
from tensorprep.flows.explain.markdown import all_warnings, log_lines, summary_key, summary_markdown
from tensorprep.flows.server.discovery import Server
from tensorprep.flows.server.events import announce_versions, announce_warnings
from tensorprep.flows.server.home import take_remembered_stores
from tensorprep.flows.server.rest import PlainClient, Post, RestError, RestFlowRun, flow_run_name
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.files import remove
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.store import Store

_SECONDS_SPARED = 3  # of a run's time, for the runs before it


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
    send_graph(flow_run, run.tasks)
    flow_run.log([(logging.INFO, when)], run.started)
    if record := _record_of(store, run):
        send_outcome(flow_run, store, run.name, record, when, run.ended)
    flow_run.end(run.state, " ".join(filter(None, [run.message, when])))


def _record_of(store: Store, run: UntoldRun) -> RunRecord | None:
    """Return the run's record, unless gc or a later preview has taken it."""
    if run.record:
        with suppress(DamageError):
            return store.run(run.name, run.record)
    preview = store.preview(run.name)
    return preview if preview and preview.id == run.record else None


def send_graph(flow_run: RestFlowRun, tasks: list[TaskNote]) -> None:
    ids: list[str] = []
    for task in tasks:
        state = "Cached" if task.kind == CACHED else "Completed"
        ids.append(flow_run.add_task(task.kind, task.title, state, [ids[at] for at in task.above]))


def send_outcome(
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
