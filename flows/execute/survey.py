"""The parts of a scan that tasks take over: listing by prefix, and reading new images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from prefect import State

from tensorprep.errors import counted
from tensorprep.flows.execute.executor import Errand, Executor
from tensorprep.flows.execute.flight import Flight, Work
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.plan.checks.due import needs_probing
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.plan.partitions import count_of
from tensorprep.flows.plan.planner import make_plan
from tensorprep.flows.plan.space import lack_of_room
from tensorprep.flows.plan.stages import stages
from tensorprep.storage.backend.files import stamp
from tensorprep.storage.format.artifact import held_keys
from tensorprep.storage.joins import contains
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.step import FEW_ROWS
from tensorprep.tasks.core.task import Rows, Task
from tensorprep.tasks.sources.images.examining import image_memo
from tensorprep.tasks.sources.remote import Objects, list_prefixes

_MOST_LEVELS = 4
_PREFIXES_PER_SLOT = 8


def list_source(run: RunState, flight: Flight, executor: Executor) -> list[State[Any]]:
    """Level by level, until there are prefixes enough to share out. Gives the last tasks."""
    url, prefixes = str(run.job.source.url), [""]
    listed, above = list[Objects](), list[State[Any]]()
    run.start_scan()
    while prefixes:
        deep = prefixes[0].count("/") >= _MOST_LEVELS or len(prefixes) >= executor.slots
        count = min(len(prefixes), _PREFIXES_PER_SLOT * executor.slots)
        shares = [prefixes[number::count] for number in range(count)]
        errands = [
            Errand("list", f"list {own[0] or url}" + _more(own), partial(_list, url, own, deep))
            for own in shares
        ]
        works = [Work("list", partial(_given, errand, above)) for errand in errands]
        flight.work_off(executor, works, lambda _: None)
        parts: list[Objects] = [work.result.found for work in works]
        listed += parts
        prefixes, above = [own for part in parts for own in part.prefixes], _states(works)
    run.objects = listed
    return above


def read_new_images(
    run: RunState,
    flight: Flight,
    executor: Executor,
    scan: State[Any],
    expect: Callable[[dict[str, int]], None],
) -> list[State[Any]]:
    """Those that the scan has left unread, so that the next one knows them. Gives the tasks."""
    from tensorprep.tasks.worker.first_reading import NEW_FILES, read_new_files

    (files,), guess, job = run.unread, run.guess, run.job
    tasks = [executor.ready(task) for task in _first_tasks(run, guess)] if guess else []
    are_rows = np.zeros(len(files), bool)
    if guess and tasks:
        are_rows = contains(guess.table.ids.keys(), files.ids.keys())
    count = count_of(len(files), FEW_ROWS, executor.slots)
    shares = np.array_split(np.arange(len(files)), count)
    device = next((task.device for task in tasks if task.device != "cpu"), "cpu")

    def start(number: int) -> tuple[Errand, list[State[Any]]]:
        own = shares[number]
        title = f"read {number + 1}/{count}: {counted(len(own), 'new file')}"
        given = files.take(own), are_rows[own], job.source, tasks, run.stop
        return Errand("read", title, partial(read_new_files, *given), device), [scan]

    first = tasks[0].rows.node if tasks else None
    works = {Work(NEW_FILES, partial(start, number), first): number for number in range(count)}
    expect({NEW_FILES: len(files)})
    with image_memo(job.source, job.store.index, adds=True) as memo:

        def note(work: Work) -> None:
            job.store.catalog.remember([] if executor.is_in_process else work.result.written)
            found, work.result.found = work.result.found, None
            for file, finding in zip(files.take(shares[works[work]]), found, strict=True):
                if finding is not False:
                    memo.learn(file.path, stamp(file.status), finding)

        flight.work_off(executor, [*works], note)
    for node in guess.nodes if guess else ():
        if node.needs.view and node.input:  # these rows are new to it, though it has no work yet
            run.result.keys[node.name].add(run.result.computed(node.input.name))
    return _states([*works])


def _first_tasks(run: RunState, guess: Graph) -> list[Task]:
    """Without rows, for the steps that need nothing but a row's file."""
    nodes, catalog = list(filter(_needs_just_files, stages(guess.nodes)[0])), run.job.store.catalog
    if any(_is_in_doubt(run.job.store, inside, guess) for n in nodes for inside in n.task_nodes):
        return []
    if guess.whole is not None:  # a preview's rows go by their keys, which are guesses so far
        return []
    if not nodes or (not catalog.is_remote and lack_of_room(make_plan(guess))):
        return []  # the next plan knows what is really needed
    assert run.lease
    run.lease.hold(key for node in nodes for own in node.task_nodes for key in held_keys(own.key))
    none, tasks = np.arange(0), []
    for node in nodes:
        task = run.task("compute", Rows(node, guess.table, none, none), guess)
        tasks.append(task if catalog.sound(*node.address, "rows") else replace(task, stored=[]))
    return tasks


def _is_in_doubt(store: Store, node: Node, guess: Graph) -> bool:
    """Whether the step's key may not be the one that a plan gives it."""
    probe = store.probes.get(node.key)
    is_ruled_out = probe and probe.rules_out(guess.libraries)
    return bool(is_ruled_out) or needs_probing(store, node, guess.libraries)


def _needs_just_files(node: Node) -> bool:
    """A step of the user's has to pass its spot check first, and a fit needs all rows."""
    is_plain = not any(own.step.own_code or own.needs.fit for own in node.task_nodes)
    is_keyed_by_files = node.needs.rows == "map" and not node.work.keyed_by
    return node.stores_rows and not node.stored_inputs and is_plain and is_keyed_by_files


def _list(url: str, prefixes: list[str], deep: bool, result: Result) -> Result:
    result.found = list_prefixes(url, prefixes, deep=deep)
    return result


def _more(prefixes: list[str]) -> str:
    return f" and {len(prefixes) - 1:,} more" * (len(prefixes) > 1)


def _given(errand: Errand, above: list[State[Any]]) -> tuple[Errand, list[State[Any]]]:
    return errand, above


def _states(works: list[Work]) -> list[State[Any]]:
    return [work.state for work in works if work.state]
