"""Take a step's probe, and compare the step with it once a library's version has changed."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from tensorprep.errors import StaleError
from tensorprep.storage.backend.scratch import joined, spans
from tensorprep.storage.format.artifact import children_key
from tensorprep.storage.index.probes import Probe, library_versions
from tensorprep.storage.reader import StoredRows
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.runtime.numerics import own_generators
from tensorprep.tasks.core.task import Task
from tensorprep.tasks.worker.producer import Producer, open_step
from tensorprep.tasks.worker.specimens import read_specimen, specimen_for
from tensorprep.tasks.worker.spot_check import check_rows

_ROWS_AT_ONCE = 1024


def probe_step(task: Task) -> None:
    """Decide whether the run's libraries may use a step's stored rows, and note that."""
    node, store, libraries = task.rows.node, task.store, task.libraries
    probe = store.probes.get(node.key) or Probe()
    is_new = not probe.agreeing
    if (is_new and _is_corrected(task)) or (
        (is_new or len(task.rows)) and _has_untraced_reads(task)
    ):
        store.probes.put(node.key, replace(probe, is_outdated=True))
        return
    try:
        agrees = bool(node.step.own_code) or matches(store, node, probe, task.device)
        producer = check_rows(task) if agrees and not node.step.own_code else None
    except StaleError:
        agrees, producer = False, None
    if not agrees:
        store.probes.put(node.key, replace(probe, differing=[*probe.differing, libraries]))
        return
    if libraries not in probe.agreeing:
        store.probes.put(node.key, replace(probe, agreeing=[*probe.agreeing, libraries]))
    if producer:
        take_probes(task, producer)


def matches(store: Store, node: Node, probe: Probe, device: str) -> bool:
    """Whether the step still gives what it gave for its specimen, if it has one."""
    if not (probe.specimen and probe.reading):
        return True
    operation = open_step(store, node, torch.device(device))
    return probe.reading.agrees_with(
        read_specimen(node, operation, probe.specimen, torch.device(device))
    )


def require_same_libraries(task: Task) -> None:
    """A worker whose libraries are not the run's must not add other values under a key."""
    if not task.lease or (libraries := library_versions()) == task.libraries:
        return
    for node in task.rows.node.task_nodes[task.is_fitting :]:
        probe = task.store.probes.get(node.key)
        if probe and not (
            libraries in probe.agreeing or matches(task.store, node, probe, task.device)
        ):
            raise StaleError(
                f"The step '{node.name}' gives other values on a worker than those in the store "
                f"({probe.changes(libraries)}). Install the same libraries on every machine."
            )


def take_probes(task: Task, producer: Producer) -> None:
    """Give each step that has just run its probe, unless it has a whole one."""
    for node, given in [*producer.first_inputs.items()]:
        probe = task.store.probes.get(node.key)
        specimen = None if node.step.own_code else specimen_for(node, given)
        if node.needs.view or (probe and (probe.reading or not specimen)):
            continue
        probe = probe or Probe(agreeing=[task.libraries])
        if specimen:
            with suppress(Exception):  # then only its real rows can be compared
                device = torch.device(task.device)
                reading = read_specimen(node, producer.operation(node), specimen, device)
                probe = replace(probe, specimen=specimen, reading=reading)
        task.store.probes.put(node.key, probe)


def _has_untraced_reads(task: Task) -> bool:
    """Whether rows from before files were traced may have read some."""
    if all(node.is_traced or not node.step.own_code for node in task.rows.node.task_nodes):
        return False
    if not len(task.rows):
        return True
    with own_generators():
        list(Producer(task, result := Result()).batches())
    return bool(result.rekeyed)


def _is_corrected(task: Task) -> bool:
    """Whether an earlier release gave other values for any stored row, of whatever dataset."""
    node, catalog = task.rows.node, task.store.catalog
    if not (is_affected := node.step.correction()):
        return False
    by_input = children_key(node.key) if node.needs.rows == "expand" else node.key
    if not (entries := catalog.sound(node.step.kind, by_input, "rows")):
        return False
    (given,) = node.inputs
    keys = joined(map(catalog.keys, entries))
    if not catalog.locate(*given.node.address, keys).is_whole:
        return True
    inputs = StoredRows(task.store, *given.node.address, keys, given.output)
    parts = (np.arange(rows.start, rows.stop) for rows in spans(len(keys), _ROWS_AT_ONCE))
    return any(is_affected(inputs.take(rows)) for rows in parts)
