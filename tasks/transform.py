"""Apply a version's steps, with their fitted values, to new samples."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

import numpy as np

from tensorprep.errors import UsageError, some
from tensorprep.storage.batch import Batch, Nested, Values
from tensorprep.storage.children import child_keys
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.state import State
from tensorprep.storage.format.table import NO_EPOCH, NO_LABEL, ROOT
from tensorprep.storage.format.version import Version
from tensorprep.storage.keys import KeyLists, Keys, Positions, combined, offsets_of
from tensorprep.storage.reader import read_state
from tensorprep.storage.records import first_steps, reach
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Input, Node
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import choose_device, own_stream
from tensorprep.tasks.core.runtime.numerics import standard_numerics
from tensorprep.tasks.core.samples import Samples, sample_keys
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.core.user_code import UserCode
from tensorprep.tasks.steps.load.plan import Load
from tensorprep.tasks.steps.registry import restored
from tensorprep.tasks.worker.applying import Applier, as_taken
from tensorprep.tasks.worker.version_check import VersionCheck

_BATCH_ROWS = 256


@standard_numerics()
def transform(
    check: VersionCheck,
    column: str,
    records: Mapping[str, StepRecord],
    code: Mapping[str, UserCode | Path | None],
    given: Any,
    device: str,
    fit_of: Callable[[str], State | None],
) -> Nested:
    """Compute a column's values for new samples, as for test rows that pass every filter.

    `code` has, for each step, the user's code that this process ran or a folder to import it from.
    """
    store, plain = check.store, _input(column, records, check.version).node
    if any(node.needs.labels for node in plain.lineage):
        raise UsageError(
            f"'{column}' depends on labels, which new samples lack. Name a step above it."
        )
    if not plain.step.has_column:
        raise UsageError(f"The step '{column}' only drops rows, and has no column.")
    _require_whole_pools(plain.lineage, records, check.version)

    def with_code(step: Step) -> Step:
        is_skipped = step.needs.training_only
        return step if is_skipped else step.with_own_code(code.get(step.name), store.index)

    goal = _input(column, records, check.version, with_code)
    nodes = goal.node.lineage[::-1]
    states = {node: fit_of(node.name) for node in nodes}
    samples = _samples(nodes, records, states, given)
    chosen = choose_device(device if any(node.needs.accelerator for node in nodes) else "cpu")
    appliers = {}
    for node in (node for node in nodes if not node.needs.training_only):
        check.require_same_values(node, str(chosen))
        appliers[node] = Applier(node, node.step.open(chosen, states[node]), by_row=False)
    batches = []
    for start in range(0, len(samples[nodes[0].needs.field]), _BATCH_ROWS):
        chunk = {field: values[start : start + _BATCH_ROWS] for field, values in samples.items()}
        with own_stream(chosen):
            made = _Pass(chunk, start, check).through(nodes, appliers)
            batches.append(made.output(goal.output, goal.node.name).on_cpu())
    return Batch.join(batches).in_torch().values


def fitted_state(store: Store, record: StepRecord) -> State | None:
    return read_state(store, record.kind, record.key) if record.fit else None


def _input(
    reference: str,
    records: Mapping[str, StepRecord],
    version: Version,
    finish: Callable[[Step], Step] = lambda step: step,
) -> Input:
    """Rebuild the node of a version's column, with the nodes above it."""

    def named(reference: str) -> Input:
        name, dot, output = reference.partition(".")
        return Input(node(name), output if dot else None)

    @cache
    def node(name: str) -> Node:
        record, column = records[name], version.columns[name]
        inputs, step = tuple(map(named, record.references)), finish(restored(name, records))
        is_traced = column.basis == f"@{name}"
        return Node(step, inputs, column.kept, None, record.fit, 0, is_traced, record.key)

    return named(reference)


def _samples(
    nodes: list[Node],
    records: Mapping[str, StepRecord],
    states: dict[Node, State | None],
    given: Any,
) -> dict[str, Samples]:
    """Return the samples of each field that the steps read."""
    loads: dict[str, tuple[Step, dict[str, list[str]]]] = {}
    for load in (node for node in nodes if not node.inputs):
        below = next((node for node in nodes if node.input is load), None)
        categories = below.step.statistics(states[below]).get("categories", {}) if below else {}
        if categories or load.needs.field not in loads:
            loads[load.needs.field] = load.step, categories
        for field in load.needs.samples[1:]:
            loads.setdefault(field, (restored(str(load.step.leader), records), {}))
    found = {}
    for field, (step, categories) in loads.items():
        values = _field(given, step := cast(Load, step), is_alone=len(loads) == 1)
        found[field] = step.codec.as_samples(values, categories)
    if len(counts := {len(values) for values in found.values()}) > 1:
        raise UsageError(f"The fields have {some(map(str, counts))} samples. Give each as many.")
    if 0 in counts:
        raise UsageError("There are no samples to transform.")
    return found


def _field(given: Any, load: Load, *, is_alone: bool) -> Any:
    """Take one field's samples from a dict of batches, a list of dicts or a data frame."""
    are_rows = isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given)
    is_keyed = are_rows or isinstance(given, Mapping) or hasattr(given, "columns")
    # Features find their columns themselves.
    if not load.titles or load.form.columns is not None or (is_alone and not is_keyed):
        return given
    for title in load.titles if is_keyed else ():
        if are_rows and all(title in row for row in given):
            return [row[title] for row in given]
        if not are_rows and title in given:
            return given[title] if isinstance(given, Mapping) else list(given[title])
        for outer, path in first_steps(title):  # a dotted name reaches into records
            if all(outer in row for row in given) if are_rows else outer in given:
                records = (row[outer] for row in given) if are_rows else given[outer]
                found = [reach(record, path) for record in records]
                if all(value is not None for value in found):
                    return found
    raise UsageError(
        f"The samples lack the field '{load.titles[0]}'. Give a dict for each, with that key."
    )


def _require_whole_pools(
    nodes: list[Node], records: Mapping[str, StepRecord], version: Version
) -> None:
    """Refuse a pool below a filter: new samples pass all filters, so their mean would differ."""
    for pool in (node for node in nodes if node.needs.rows == "pool"):
        tables = set(pool.inputs[0].node.result.tables) - {ROOT}
        for name in takewhile(pool.name.__ne__, records):
            node = _input(name, records, version).node
            if node.needs.rows == "filter" and node.work.table in tables:
                raise UsageError(
                    f"'{pool.name}' averages the rows that '{name}' keeps, and transform() applies "
                    "no filter. Name the step above it, or run the pipeline on the new samples."
                )


class _Pass:
    """Takes some samples through the steps. They are keyed as in a run, to get the same seeds."""

    def __init__(self, samples: dict[str, Samples], start: int, check: VersionCheck) -> None:
        self._check = check
        self._samples, self._made = samples, dict[Node, tuple[Batch, Keys]]()
        count = len(next(iter(samples.values())))
        self._ids = {ROOT: [f"sample {start + row}" for row in range(count)]}
        self._parents: dict[str, Positions] = {}

    def through(self, nodes: list[Node], appliers: dict[Node, Applier]) -> Batch:
        for node in nodes:
            batch, keys = self._given(node)
            ids = self._ids[node.work.table]
            if node in appliers:
                outcome = appliers[node](as_taken(node, batch), _new_rows(ids, keys))
                for row, reason in outcome.rejected.items():
                    raise UsageError(f"Cannot transform {ids[row]}: {reason}.")
                for trace in outcome.traces.values():
                    self._check.require_same_files(node, trace)
                batch = outcome.made
            if batch.counts is not None:
                if not batch.counts.all():
                    raise UsageError(
                        f"'{node.name}' gives no rows for {ids[batch.counts.argmin()]}."
                    )
                parents = self._parents[node.name] = np.repeat(np.arange(len(ids)), batch.counts)
                self._ids[node.name] = [ids[row] for row in parents]
                keys = child_keys(batch := batch.children)
            self._made[node] = batch, keys
        return batch

    def _given(self, node: Node) -> tuple[Batch, Keys]:
        samples = [self._samples[field] for field in node.needs.samples]
        batches, keys = [], [] if node.inputs else [*map(sample_keys, samples)]
        for given in node.inputs:
            batch, row_keys = self._made[given.node]
            batch = batch.output(given.output, given.node.name)
            if node.needs.rows == "pool":
                counts = np.bincount(self._parents[given.node.result.table])
                return replace(batch, counts=counts), KeyLists(
                    row_keys, offsets_of(counts)
                ).digests()
            for table in node.work.tables[len(given.node.result.tables) :]:
                batch, row_keys = batch.take(self._parents[table]), row_keys[self._parents[table]]
            batches.append(batch)
            keys.append(row_keys)
        batches += [Batch(cast(Values, values)) for values in samples]
        return Batch.beside(batches), combined(keys) if len(keys) > 1 else keys[0]


def _new_rows(ids: list[str], keys: Keys) -> RowInfo:
    labels, epochs = np.full(len(ids), NO_LABEL), np.full(len(ids), NO_EPOCH)
    return RowInfo(ids.copy, keys, labels, epochs)
