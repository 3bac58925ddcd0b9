"""Bring a dataset up to date whenever its files have changed and come to rest.

It looks at the files' status, as a scan does. Unlike the system's notifications, that works on
network drives and through links.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from rich.console import Console

from tensorprep.errors import TensorprepError
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.flow import run_here
from tensorprep.flows.server.discovery import Server
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tensorprep.storage.backend.files import Stamp, stamp
from tensorprep.storage.format.records import RunRecord
from tensorprep.tasks.imports import imported_files
from tensorprep.tasks.sources.base.walk import walk

Stamps: TypeAlias = dict[str, Stamp]

_SECONDS_BETWEEN_LOOKS = 0.15
_SECONDS_AT_REST = 0.5
_MOST_SECONDS_TO_SETTLE = 60  # files that never stop coming still get their runs


def runs_on_change(
    target: str, options: Options, server: Server, console: Console
) -> Iterator[RunRecord | TensorprepError]:
    """The outcome of a first run, and of one for each change. It ends only with Ctrl-C."""
    paths = _stated_paths(Job.of(target, options))
    while True:
        start, before, run = time.time_ns(), _stamps(paths), None
        try:
            run = RunState(Job.of(target, options))
            outcome: RunRecord | TensorprepError = run_here(run, server, console)
            run.warm_up(run.graph.nodes)
        except TensorprepError as error:
            outcome = error
        yield outcome
        new = (_stated_paths(run.job) | _read_paths(run) if run else set()) - paths
        # One of these that has changed since the start may have been read before that.
        before |= {path: seen for path, seen in _stamps(new).items() if seen[2] < start}
        _wait_for_change(paths := paths | new, before)


def _stated_paths(job: Job) -> set[Path]:
    pipeline = job.pipeline
    exclusions = pipeline.path_to(pipeline.exclude) if isinstance(pipeline.exclude, Path) else None
    return {
        Path(path) for path in (job.source.path, job.source.root, job.maker, exclusions) if path
    }


def _read_paths(run: RunState) -> set[Path]:
    """Those that only a run can tell: own code, its files, models, and what a table names."""
    paths = set(imported_files())
    if graph := run.graph_if_built:
        cards = filter(None, (node.needs.model for node in graph.nodes))
        names = (name for card in cards for name in (card.name, card.weights) if name)
        paths |= {path for path in map(Path, names) if path.is_absolute()}
        for code in filter(None, (node.step.own_code for node in graph.nodes)):
            paths |= set(code.paths)
        paths |= {Path(folder) for folder in {*map(os.path.dirname, graph.scan.named_files)}}
    return {path for path in paths if not path.is_relative_to(run.job.source.path)}


def _stamps(paths: set[Path]) -> Stamps:
    found: Stamps = {}
    for path in paths:
        with suppress(TensorprepError):  # it is gone, which is a change like any other
            found |= {file.path: stamp(file.status) for file in walk(path).files}
    return found


def _wait_for_change(paths: set[Path], before: Stamps) -> None:
    looks = _looks(paths)
    last = next(found for found in looks if found != before)
    first_change = last_change = time.monotonic()
    for found in looks:
        now = time.monotonic()
        if found != last:
            last, last_change = found, now
        if now - last_change >= _SECONDS_AT_REST or now - first_change >= _MOST_SECONDS_TO_SETTLE:
            return


def _looks(paths: set[Path]) -> Iterator[Stamps]:
    """At many files they come more rarely, and so take a quarter of a core at most."""
    while True:
        start = time.monotonic()
        yield _stamps(paths)
        time.sleep(max(_SECONDS_BETWEEN_LOOKS, 3 * (time.monotonic() - start)))
