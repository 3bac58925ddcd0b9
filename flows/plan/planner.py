"""Work out what a run has to compute, stage by stage."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tensorprep.flows.plan.checks.rejections import (
    made_non_finite,
    may_hold_forbidden_values,
    rejected_rows,
)
from tensorprep.flows.plan.checks.traces import traced_rows
from tensorprep.flows.plan.fits import new_rows, with_fit
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.plan.identity import identified
from tensorprep.flows.plan.loaders import loader_settings
from tensorprep.flows.plan.plan import Plan, StepPlan
from tensorprep.flows.plan.stages import passed_on, stages, with_waits
from tensorprep.flows.plan.tables import Tables
from tensorprep.storage.backend.scratch import joined, picked
from tensorprep.storage.format.artifact import children_key, held_keys, traces_key
from tensorprep.storage.format.outputs import DATA, holds_records, output_names, require_output
from tensorprep.storage.format.table import ROOT
from tensorprep.storage.format.version import Dropped, Spare, Version
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.index.lookup import (
    stored_children,
    stored_numbers,
    stored_rejections,
    stored_state,
)
from tensorprep.storage.joins import are_equal, contains, firsts
from tensorprep.storage.keys import Array, Keys, Positions, digest
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.remarks import Rejection
from tensorprep.tasks.core.task import Rows

Claim: TypeAlias = Callable[[list[str]], None]


def make_plan(graph: Graph, claim: Claim | None = None) -> Plan:
    """Compare a graph with the store, and change nothing.

    A run passes `claim`, which keeps keys from gc before the store is searched for them.
    """
    return _Planner(graph, claim or (lambda _: None)).plan()


class _Planner:
    def __init__(self, graph: Graph, claim: Claim) -> None:
        self._graph, self._claim, self._catalog = graph, claim, graph.job.store.catalog
        self._tables = Tables(graph.table, graph.positions)
        self._nodes: dict[str, Node] = {}
        self._steps: dict[str, StepPlan] = {}
        self._hidden: set[str] = set()
        self._fitted_on: dict[str, Rows] = {}
        self._unlisted: dict[str, Positions] = {}  # by expansion: parents without known children
        self._stored: dict[str, list[Entry]] = {}  # by step: its artifacts of rows
        self._held: dict[str, Keys] = {}  # by step: all that its column has to hold
        self._rejected: dict[str, list[Rejection]] = {ROOT: list(graph.scan.rejected)}
        self._dropped: Dropped = {}
        self._retries: list[Rows] = []
        self._traces: list[Spare] = []
        self._known_keys: dict[object, tuple[Keys, Array]] = {}

    def plan(self) -> Plan:
        for stage in stages(self._graph.nodes):
            nodes = [self._keyed(node) for node in stage]
            answers = filter(None, (node.answers_key for node in nodes))
            self._claim([*answers, *(key for node in nodes for key in held_keys(node.key))])
            for node in map(self._linked, nodes):
                if not self._is_hidden(node):
                    self._find_rows(self._traced(node))
                elif node.needs.rows == "expand":
                    self._tables.hide(node.name)
            for node in (self._nodes[node.name] for node in nodes):
                self._steps[node.name] = step = self._plan_step(node)
                self._settle_rows(step)
        steps = with_waits(passed_on(self._steps))
        steps = {node.name: steps[node.name] for node in self._graph.nodes}
        version, paging = identified(self._graph, self._version(steps))
        self._claim([version.id, *(paging.pages if paging else ())])
        keyings = {node.result.table: node.result for node in self._nodes.values()}
        sizes = {n: len(self._tables[n]) for n in keyings if self._tables.are_known(keyings[n])}
        rejected = {name: sorted(rows) for name, rows in self._rejected.items()}
        loaders = loader_settings(self._graph, steps)
        left = self._tables.left(ROOT)
        known = sizes, left, self._retries
        return Plan(self._graph, rejected, version, paging, steps, loaders, *known)

    def _keyed(self, node: Node) -> Node:
        """Return the node in the first generation that the installed libraries may give."""
        node, probes = self._linked(node), self._graph.job.store.probes
        while True:
            keyed = self._fitted(node)
            if not ((probe := probes.get(keyed.key)) and probe.rules_out(self._graph.libraries)):
                self._nodes[node.name] = keyed
                return keyed
            node = replace(node, generation=node.generation + 1)

    def _linked(self, node: Node) -> Node:
        """Return the node with its inputs as the plan has them by now."""
        inputs = tuple(given._replace(node=self._nodes[given.node.name]) for given in node.inputs)
        self._nodes[node.name] = node if inputs == node.inputs else replace(node, inputs=inputs)
        return self._nodes[node.name]

    def _fitted(self, node: Node) -> Node:
        """Return the node under its fit's key. A fit starts its stage, so its rows are settled."""
        if node.needs.fit and not self._is_hidden(node):
            self._tables.add_keys(node)
            if len(rows := self._tables.rows(node)):
                self._fitted_on[node.name] = rows = with_fit(self._graph, rows)
                return rows.node
        return node

    def _traced(self, node: Node) -> Node:
        """Give its table the node's keys, which cover any files that its rows read."""
        self._tables.add_keys(node)
        if not node.step.own_code:
            return node
        inputs = self._tables[node.work.table].bases[node.input_basis]
        if traced := traced_rows(self._graph.job, node, inputs):
            self._traces.append(Spare(node.name, traces_key(node.key), traced.stored))
            if any(traced.texts):
                self._nodes[node.name] = node = replace(node, is_traced=True)
                self._tables.add_traces(node, traced.keys, traced.texts)
        return node

    def _is_hidden(self, node: Node) -> bool:
        above = [given.node for given in node.inputs]
        are_known = all(map(self._tables.are_known, [node.work, *(n.result for n in above)]))
        if not are_known or any(other.name in self._hidden for other in above):
            self._hidden.add(node.name)
        return node.name in self._hidden

    def _find_rows(self, node: Node) -> None:
        """Drop the rows that the node has rejected, and add its known children."""
        tables, catalog = self._tables, self._catalog
        if reasons := stored_rejections(catalog, node.key):
            rows, why = rejected_rows(catalog, tables.rows(node), reasons)
            self._reject(rows, why)
            self._retries += [rows] * bool(node.step.own_code and len(rows))
        if node.needs.rows == "pool":
            rows = tables.rows(node)
            childless = rows[rows.table.members[node.work.basis].counts[rows.positions] == 0]
            reason = f"it has no row in '{node.inputs[0].node.result.table}' to pool"
            self._reject(childless, [reason] * len(childless))
        if node.needs.rows == "expand":
            rows = tables.rows(node)
            lists, is_known = stored_children(self._catalog, *node.address, rows.keys())
            tables.add_children(rows, lists)
            self._unlisted[node.name] = rows.positions[~is_known]
        if node.stores_rows:  # after an expansion's lists, which are written after its children
            self._stored[node.name] = catalog.sound(*node.address, "rows")
        if may_hold_forbidden_values(node, self._stored.get(node.name, [])):
            rows = tables.rows(node)
            keys, owners = rows.keys(), np.arange(len(rows))
            if node.needs.rows == "expand":
                keys, owners = lists.keys, np.repeat(owners, lists.counts)
            bad = made_non_finite(catalog, rows, keys, owners)
            self._reject(bad, [node.non_finite_reason] * len(bad))

    def _reject(self, rows: Rows, reasons: list[str]) -> None:
        table = rows.node.work.table
        once = dict(zip(rows.ids(), reasons, strict=True))  # whatever the epoch
        self._rejected.setdefault(table, []).extend(once.items())
        self._tables.drop(table, rows.positions)

    def _plan_step(self, node: Node) -> StepPlan:
        if self._is_hidden(node):
            return StepPlan.hidden(node, self._graph.table)
        rows, catalog = self._tables.rows(node), self._catalog
        keys, is_first = self._keys(rows)
        self._held[node.name] = keys
        needed = np.zeros(len(keys), bool)
        lacks_state = node.has_state and not catalog.has_state(*node.address)
        entries: list[Entry] = []
        if node.needs.rows == "expand":
            children, left = self._tables[node.name], self._tables.left(node.name)
            assert children.parentage
            self._held[node.name] = children.keys[left]
            located = catalog.locate_in(self._stored[node.name], children.keys[left])
            lost, entries = children.parentage.rows[left[located.is_missing]], located.entries
            needed = np.isin(rows.positions, np.concatenate([self._unlisted[node.name], lost]))
        elif node.stores_rows:
            located = catalog.locate_in(self._stored[node.name], keys)
            needed, entries = located.is_missing, located.entries
        elif node.judges_all and lacks_state:
            needed = new_rows(self._graph.job, node, keys)
        has_records = bool(entries) and holds_records(entries[0].layout or {})
        outputs = output_names(entries[0].layout or {}) if entries and not has_records else None
        for given in node.inputs:
            if (known := self._steps[given.node.name].outputs) is not None:
                require_output(given.node.name, given.output, known)
        fit = lacks_state, self._fitted_on.get(node.name)
        return StepPlan(rows, keys, is_first, needed, *fit, outputs, has_records)

    def _keys(self, rows: Rows) -> tuple[Keys, Array]:
        """Return the rows' keys, and a mark on the first row with each. Most steps share them."""
        which = rows.node.work, rows.node.epochs, len(rows)  # tables only ever lose rows
        if which not in self._known_keys:
            keys, graph = rows.keys(), self._graph
            is_first = graph.is_first if are_equal(keys, graph.table.keys) else firsts(keys)
            self._known_keys[which] = keys, is_first
        return self._known_keys[which]

    def _settle_rows(self, step: StepPlan) -> None:
        """Apply a filter, or note that the rows below it, or below an expansion, are unknown."""
        node = step.node
        if node.needs.rows == "expand" and (
            step.is_hidden or np.isin(self._unlisted[node.name], step.everything.positions).any()
        ):
            self._tables.hide(node.name)
        if node.needs.rows != "filter" or (step.is_done and not len(step.keys)):
            return
        rows, stored = step.fitted_on or step.everything, self._verdicts(step)
        if stored is None:
            self._tables.hide(node.work.table)
            if step.is_done:  # its files have gone just now
                self._steps[node.name] = replace(step, needed=~step.needed)
            return
        reasons = node.step.judge(stored, lambda some: rows[some].ids())
        order = sorted(reasons, key=rows.positions.__getitem__)
        ids = rows[np.array(order, np.int64)].ids()
        self._dropped[node.name] = [*zip(ids, map(reasons.__getitem__, order), strict=True)]
        self._tables.drop(node.work.table, rows.positions[order])

    def _verdicts(self, step: StepPlan) -> dict[str, Array] | None:
        if not step.is_done:
            return None
        if step.node.judges_all:
            return stored_state(self._catalog, *step.node.address)
        numbers = stored_numbers(self._catalog, *step.node.address, step.keys)
        return None if numbers is None else {DATA: numbers}

    def _inputs_of_retries(self, node: Node) -> list[Keys]:
        """Return the keys of the node's rows that a user's step rejected, and reads in each run."""
        readers = (r for r in self._retries if any(i.node is node for i in r.node.stored_inputs))
        return [rows.keys(node) for rows in readers]

    def _version(self, steps: dict[str, StepPlan]) -> Version:
        columns = {name: step.node.column() for name, step in steps.items()}
        tables, source, spare = self._tables.kept(), self._graph.table, list[Spare]()
        for name, step in steps.items():
            node, column = step.node, columns[name]
            if step.is_hidden or not node.stores_rows:
                continue
            if node.needs.rows == "expand":
                spare.append(Spare(name, children_key(node.key), step.keys))
            held, is_shown = self._held[name], self._tables.is_left(column.table) & column.kept
            if node.needs.rows == "expand":
                shown = picked(self._tables[name].keys, is_shown)
            else:
                shown = picked(step.keys, picked(is_shown, step.everything.positions))
            if retried := self._inputs_of_retries(node):
                held = joined([held, *retried])
            if len(shown) < len(held):
                spare.append(Spare(name, node.key, picked(held, ~contains(shown, held))))
        has_filter = any(column.rule is not None for column in columns.values())
        scanned = digest("scanned", source.ids.joined(), source.keys) if has_filter else None
        if traces := {basis: texts for t in tables.values() for basis, texts in t.traces.items()}:
            scanned = digest([scanned, traces])
        spare = [each for each in spare + self._traces if len(each.keys)]
        return Version(tables.pop(ROOT), columns, tables, spare, self._dropped, scanned)
