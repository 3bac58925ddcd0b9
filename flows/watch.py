"""Bring a dataset up to date whenever what it is made of has changed and come to rest.

It scans again and again, as a run would. So it misses nothing that a run would see, works on
network drives, and is not set off by a log or a checkpoint beside the data.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from rich.console import Console

from tensorprep.errors import TensorprepError
from tensorprep.flows.execute.failures import failure_noted
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.plan.planner import make_plan
from tensorprep.flows.prefect_flow import run_as_flow
from tensorprep.flows.server.discovery import Server
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tensorprep.storage.backend.files import stamp
from tensorprep.storage.format.labels import as_stored
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.keys import digest

_SECONDS_BETWEEN_LOOKS = 0.3
_SECONDS_AFTER_AN_ERROR = 2  # each look may ask the Hub for a mistyped model
_IDLE_SHARE = 0.85  # of the time, however long a look takes
_SECONDS_AT_REST = 0.5
_MOST_SECONDS_TO_SETTLE = 60  # files that never stop coming still get their runs


class _Look(NamedTuple):
    """What one scan found: a run that is ready to start, or the error that prevents one."""

    run: RunState | TensorprepError
    seen: object  # equal for two looks if their runs would do the same; of an error, its text

    @property
    def graph(self) -> Graph | None:
        return self.run.graph_if_built if isinstance(self.run, RunState) else None


def runs_on_change(
    target: str, options: Options, server: Callable[[], Server], console: Console
) -> Iterator[RunRecord | TensorprepError]:
    """Yield the outcome of a first run, then of one for each change. Only a signal ends it."""

    def look() -> _Look:
        run = None
        try:
            run = RunState(Job.of(target, options))
            return _Look(run, _outline(run.graph))
        except TensorprepError as error:
            return _Look(run or error, str(error))

    found = _Look(RunState(Job.of(target, options)), None)  # the first scan is the flow's
    while True:
        run = found.run
        yield (outcome := _outcome(run, server, console) if isinstance(run, RunState) else run)
        # The run may have scanned again.
        made = outcome.version if isinstance(outcome, RunRecord) else None
        last = _outline(found.graph, made) if found.graph else found.seen or str(outcome)
        found = _next_change(look, last)


def _outcome(
    run: RunState, server: Callable[[], Server], console: Console
) -> RunRecord | TensorprepError:
    try:
        with failure_noted(run):
            record = run_as_flow(run, server(), console)
    except TensorprepError as error:
        return error
    run.warm_up(run.graph.nodes)
    return record


def _outline(graph: Graph, version: str | None = None) -> object:
    """Return a value that differs between two graphs if their runs would do different things.

    Only a plan looks at the files that the user's steps read, so its version is included then.
    """
    has_code = any(node.step.own_code for node in graph.nodes)
    version = (version or make_plan(graph).version.id) if has_code else None
    rows = graph.table
    arrays = rows.ids.joined(), *as_stored(rows.labels).values(), rows.splits, *rows.bases.values()
    content = digest([rows.classes, [node.key for node in graph.nodes]], *arrays)
    return graph.job.pipeline, content, graph.scan.rejected, graph.scan.meta_digest, version


def _next_change(look: Callable[[], _Look], last: object) -> _Look:
    pause = 0.0
    while True:
        time.sleep(pause)
        start = time.monotonic()
        if (found := look()).seen != last and (found := _at_rest(look, found)).seen != last:
            return found
        least = _SECONDS_AFTER_AN_ERROR if isinstance(last, str) else _SECONDS_BETWEEN_LOOKS
        pause = max(least, (time.monotonic() - start) * _IDLE_SHARE / (1 - _IDLE_SHARE))


def _at_rest(look: Callable[[], _Look], found: _Look) -> _Look:
    deadline, before = time.monotonic() + _MOST_SECONDS_TO_SETTLE, None
    while (now := (found.seen, _rejected_files(found))) != before and time.monotonic() < deadline:
        time.sleep(_SECONDS_AT_REST)
        before, found = now, look()
    return found


def _rejected_files(look: _Look) -> list[object]:
    """Return the stamps of the rejected files, which tell whether one is still being written."""
    stamps: list[object] = []
    if graph := look.graph:
        for name, _ in graph.scan.rejected:
            with suppress(OSError, ValueError):  # not every row is a file
                stamps.append(stamp(os.stat(graph.job.source.path / name)))
    return stamps
