"""The parts of a scan that tasks take over: listing by prefix, and reading new parts."""

from dataclasses import replace
from functools import partial

import numpy as np

from tensorprep.errors import counted
from tensorprep.flows.execute.executor import Errand, TaskRun
from tensorprep.flows.execute.flight import Flight, Work
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.plan.checks.due import needs_probing
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.plan.partitions import count_of
from tensorprep.flows.plan.planner import make_plan
from tensorprep.flows.plan.space import lack_of_room
from tensorprep.flows.plan.stages import stages
from tensorprep.storage.format.artifact import held_keys
from tensorprep.storage.joins import contains
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.step import FEW_ROWS
from tensorprep.tasks.core.task import Rows, Task
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.listing import Objects, list_prefixes

_MOST_LEVELS = 4
_PREFIXES_PER_SLOT = 8
_BYTES_IN_A_TASK = 2**28


def list_source(run: RunState, flight: Flight) -> list[TaskRun]:
    """List the source level by level, until there are prefixes enough to share among the workers.

    Returns the tasks of the last level.
    """
    executor, url, prefixes = flight.executor(), str(run.job.source.url), [""]
    listed, above = list[Objects](), list[TaskRun]()
    run.start_scan()
    while prefixes:
        deep = prefixes[0].count("/") >= _MOST_LEVELS or len(prefixes) >= executor.slots
        count = min(len(prefixes), _PREFIXES_PER_SLOT * executor.slots)
        shares = [prefixes[number::count] for number in range(count)]
        above = flight.work_off([Work(partial(_listing, url, s, deep, above)) for s in shares])
        parts: list[Objects] = [task.result.found for task in above]
        listed += parts
        prefixes = [prefix for part in parts for prefix in part.prefixes]
        for task in above:
            task.result.found = None  # the graph would keep it alive
    run.objects = listed
    return above


def read_unread(run: RunState, flight: Flight, scan: list[TaskRun]) -> list[TaskRun]:
    """Read the parts that the scan has left unread, so that the next scan knows them.

    Where the scan has guessed their rows, the same tasks take those through the first steps.
    """
    executor, parts, guess, job = flight.executor(), run.unread, run.guess, run.job

    from tensorprep.tasks.worker.first_reading import NEW_FILES, read_new_files, read_new_parts

    assert parts
    files, are_guessed = parts.files, parts is run.delegation.guessed
    tasks = [executor.ready(task) for task in _first_tasks(run, guess)] if guess else []
    are_rows = np.zeros(len(files), bool)
    if guess and tasks:
        are_rows = contains(guess.table.ids.keys(), files.ids.keys())
    count = count_of(len(files), FEW_ROWS, executor.slots)
    count = min(max(count, int(files.sizes.sum()) // _BYTES_IN_A_TASK), len(files))
    shares = np.array_split(np.arange(len(files)), count)
    device = next((task.device for task in tasks if task.device != "cpu"), "cpu")

    def start(number: int, result: Result) -> Errand:
        share = files.take(shares[number])
        title = f"read {number + 1}/{count}: {counted(len(share), 'new file')}"
        work = partial(read_new_parts, parts.reader, share, run.stop, result)
        if are_guessed:
            given = share, are_rows[shares[number]], job.source, tasks, run.stop, result
            work = partial(read_new_files, *given)
        return Errand("read", title, work, scan, device)

    first = tasks[0].rows.node if tasks else None
    works = {Work(partial(start, number), first): number for number in range(count)}
    flight.progress.expect({NEW_FILES: len(files)})
    with PartCache(job.store.index, job.source) as cache:

        def note(work: Work) -> None:
            job.store.catalog.remember([] if executor.is_in_process else work.result.written)
            found, work.result.found = work.result.found, None
            for file, fact in zip(files.take(shares[works[work]]), found, strict=True):
                cache.learn(parts, file, fact)

        readings = flight.work_off([*works], note)
    for node in guess.nodes if guess else ():
        if node.needs.view and node.input:  # these rows are new to it, though it has no work yet
            run.result.keys[node.name].add(run.result.computed(node.input.name))
    run.unread = None
    run.delegation.may_guess &= not are_guessed
    return readings


def _first_tasks(run: RunState, guess: Graph) -> list[Task]:
    """Return a task, as yet without rows, for each step that needs nothing but a row's file."""
    nodes, catalog = list(filter(_needs_just_files, stages(guess.nodes)[0])), run.job.store.catalog
    if any(_is_in_doubt(run.job.store, inside, guess) for n in nodes for inside in n.task_nodes):
        return []
    if guess.whole is not None:  # a preview's rows go by their keys, which are guesses so far
        return []
    if not nodes or (not catalog.is_remote and lack_of_room(make_plan(guess))):
        return []  # the next plan knows what is really needed
    assert run.lease
    run.lease.hold(key for node in nodes for each in node.task_nodes for key in held_keys(each.key))
    none, tasks = np.arange(0), []
    for node in nodes:
        task = run.task("compute", Rows(node, guess.table, none, none), guess)
        tasks.append(task if catalog.sound(*node.address, "rows") else replace(task, stored=[]))
    return tasks


def _is_in_doubt(store: Store, node: Node, guess: Graph) -> bool:
    """Whether a probe may yet give the step another key than it has in the guessed graph."""
    probe = store.probes.get(node.key)
    is_ruled_out = probe and probe.rules_out(guess.libraries)
    return bool(is_ruled_out) or needs_probing(store, node, guess.libraries)


def _needs_just_files(node: Node) -> bool:
    """Whether a step can be computed from a row's file alone, before the scan has ended.

    A step of the user's has to pass its spot check first, and a fit needs all rows.
    """
    is_plain = not any(inside.step.own_code or inside.needs.fit for inside in node.task_nodes)
    is_keyed_by_files = node.needs.rows == "map" and not node.work.keyed_by
    return node.stores_rows and not node.stored_inputs and is_plain and is_keyed_by_files


def _list(url: str, prefixes: list[str], deep: bool, result: Result) -> Result:
    result.found = list_prefixes(url, prefixes, deep=deep)
    return result


def _listing(
    url: str, prefixes: list[str], deep: bool, above: list[TaskRun], result: Result
) -> Errand:
    more = f" and {len(prefixes) - 1:,} more" * (len(prefixes) > 1)
    work = partial(_list, url, prefixes, deep, result)
    return Errand("read", f"list {prefixes[0] or url}{more}", work, above)
