"""All that changes while a job runs. Needs neither torch nor Prefect."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.flows.execute.provenance import attachments
from tensorprep.flows.explain.summary import run_summary
from tensorprep.flows.plan.checks.due import Check, Checks, suspected_on_failure
from tensorprep.flows.plan.checks.resting import note_rest
from tensorprep.flows.plan.graph import Graph, build_graph
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.plan.planner import make_plan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.scratch import page_rows
from tensorprep.storage.format.artifact import REJECTED, children_key, rejections_key, traces_key
from tensorprep.storage.format.names import new_run_id
from tensorprep.storage.format.records import RunRecord, attachment_name
from tensorprep.storage.joins import contains
from tensorprep.storage.leases import Lease
from tensorprep.tasks.core.calls import Budget
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.runtime.devices import choose_device, require_device
from tensorprep.tasks.core.runtime.machine import usable_cores
from tensorprep.tasks.core.runtime.processes import Processes
from tensorprep.tasks.core.task import Action, Rows, Stop, Task
from tensorprep.tasks.sources.base.cache import Delegation, UnreadParts
from tensorprep.tasks.sources.listing import Objects, list_prefixes


class RunState:
    """One run of a job: its scan, its latest plan, its checks and what it has computed so far."""

    def __init__(self, job: Job) -> None:
        self.job, self.result, self.stop = job, Result(), Stop()
        self.flow_run_id: str | None = None
        self.record_id: str | None = None  # once it has stored its record
        self.lease: Lease | None = None
        self.objects: list[Objects] | None = None  # the source's listing, until the scan is done
        self.delegation = Delegation(has_workers=bool(job.runner))
        self.unread: UnreadParts | None = None  # what the last scan has left to tasks
        self.guess: Graph | None = None  # from that scan, unless its guesses made it fail
        self.plan_if_made: Plan | None = None
        self.head_start: dict[str, int] = {}  # by step: the rows computed before the flow began
        options = job.options
        self.budget = Budget(job.name, options.max_calls, options.yes, options.keep_answers)
        self._processes = None if options.debug else Processes(options.workers or usable_cores())
        self._warnings: list[str] = []
        self._checks = Checks(self.result)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Create the store, and hold a lease that keeps gc from what the run's plans count on."""
        source = self.job.source
        paths = [origin.local_path for origin in source.origins()]
        # A mistyped path should leave no store behind.
        if self.lease or not all(path.exists() for path in paths if path):
            yield
            return
        paths += [spec.root for spec in (source, *source.parts.values()) if spec.root]
        self.job.store.create(paths)
        with Lease(self.job.store) as self.lease:
            try:
                yield
            finally:
                if self._processes:
                    self._processes.close()
                for node in self.graph_if_built.nodes if self.graph_if_built else ():
                    node.step.release()

    def require_device(self) -> None:
        """Check a device that the user has named. A runner's workers check their own."""
        if (name := self.job.options.device) not in ("auto", "cpu") and not self.job.runner:
            require_device(name)

    def device_for(self, node: Node) -> str:
        """Return the device for a step's tasks. Only a step that can use a GPU starts one."""
        return self._accelerator if node.wants_accelerator else "cpu"

    def uses_accelerator(self) -> bool:
        """Whether any step runs on a GPU or the like, as far as the steps are known yet."""
        graph = self.graph_if_built or self.guess
        return any(self.device_for(node) != "cpu" for node in (graph.nodes if graph else ()))

    @cached_property
    def _accelerator(self) -> str:
        if self.job.runner:  # each worker chooses its own
            return self.job.options.device
        return str(choose_device(self.job.options.device))

    def warm_up(self, nodes: Iterable[Node]) -> None:
        """Load the models of these steps ahead of their tasks, if those run in this process."""
        if not self.job.runner:
            from tensorprep.tasks.worker.perform import warm_up

            for node in nodes:
                warm_up(node.step, self.device_for(node))

    @property
    def lists_by_tasks(self) -> bool:
        """Whether workers are to list the source. One that was small last time needs none."""
        job = self.job
        is_large = job.previous is None or job.previous.summary["rows"] > page_rows()
        is_due = self.objects is None and not self.graph_if_built
        return bool(job.runner and job.source.url and is_large and is_due)

    def start_scan(self) -> None:
        self._id = new_run_id()  # "latest" goes by its time

    def scan(self) -> bool:
        """Scan the source. Return False if tasks have to read the `unread` parts first."""
        job, tasks = self.job, self.delegation
        if self.graph_if_built or self.unread or not (job.runner or job.source.url):
            return not self.unread
        if self.objects is None and tasks.may_guess:
            self.start_scan()
        if job.source.url and self.objects is None:
            self.objects = [list_prefixes(job.source.url, [""], deep=True)]
        self.guess = tasks.guessed = None
        try:
            self.guess = build_graph(job, self.objects, tasks)
        except UnreadParts as parts:
            self.unread, tasks.guessed = parts, None
        except UsageError:
            if not tasks.guessed:
                self.objects = None
                raise
        self.unread = self.unread or tasks.guessed
        if self.guess and not self.unread:
            self.graph, self.guess, self.objects = self.guess, None, None
        return not self.unread

    @cached_property
    def graph(self) -> Graph:
        self.start_scan()
        return build_graph(self.job)

    @property
    def graph_if_built(self) -> Graph | None:
        return vars(self).get("graph")

    def plan(self) -> Plan:
        """Return the latest plan, after making the first if there is none."""
        return self.plan_if_made or self.replan()

    def replan(self) -> Plan:
        """Look at the store again, once tasks have changed it."""
        self.result.rekeyed.clear()  # the new plan has their keys
        self.plan_if_made = make_plan(self.graph, self.lease.hold if self.lease else None)
        return self.plan_if_made

    def hand_over(self) -> None:
        """Note how far the calling process has come, for the flow that takes the run over."""
        result, before = self.result, self.plan_if_made
        if before and not before.is_done:
            left = self.replan().steps
            # A view has no work for rows whose input is stored, but these were new to it.
            for name, step in ((n, s) for n, s in before.steps.items() if s.node.needs.view):
                counted = np.concatenate([result.computed(name), left[name].missing.keys()])
                result.add(name, (keys := step.missing.keys())[~contains(counted, keys)])
        self.head_start = {name: len(keys) for name, keys in result.keys.items()}

    def rescan_because(self, reason: str) -> None:
        vars(self).pop("graph", None)
        self.objects, self.unread, self.guess = None, None, None
        self.delegation = Delegation(self.delegation.has_workers)
        self.plan_if_made = None
        self._checks.spot_checked.clear()
        self._warnings.append(reason)

    def task(self, action: Action, rows: Rows, graph: Graph | None = None) -> Task:
        graph = graph or self.graph
        reads = {basis: field.read for basis, field in graph.scan.by_basis.items()}
        where = reads, self.job.store, self.device_for(rows.node), self.job.options.workers
        codec = graph.codecs[rows.node.root.needs.field] if action in ("fit", "tally") else None
        task = Task(action, rows, *where, self.stop, graph.libraries, self.flow_run_id, codec)
        return replace(task, budget=self.budget, processes=self._processes)

    def due_checks(self, plan: Plan) -> Iterator[Check]:
        """Yield the checks of stored rows that this run has yet to make."""
        return self._checks.due(plan)

    def checked_plan(self, perform: Callable[[Check], object]) -> Plan:
        """Make the checks that are due, and return the plan that holds after them.

        They come before a run computes, so that one key never holds old and new values.
        """
        plan = self.plan()
        while check := next(self._checks.due(plan), None):
            premise = check.premise(plan)
            suspected = suspected_on_failure(self.job.store.index, check.rows)
            with suspected if check.action == "check" else nullcontext():
                perform(check)
            self._checks.note(check)
            if check.premise(plan) != premise:
                plan = self.replan()
        return plan

    def record(self, plan: Plan) -> RunRecord:
        """Return the run's record. Call it once all that `plan` needs is done."""
        if self._checks.are_made or self.result.counts:  # code may have filled a cache of its own
            for code in filter(None, (node.step.own_code for node in self.graph.nodes)):
                code.note_own_changes()
        note_rest(plan, self.result)
        spent = self.result, self._checks.spot_checked, self.budget.tallies
        summary = run_summary(plan, *spent, self.flow_run_id)
        summary["libraries"] = self.graph.libraries
        summary["warnings"][:0] = self._warnings
        steps = {n: s.node.record(s.outputs or (), s.holds_records) for n, s in plan.steps.items()}
        parts = steps, plan.loaders, summary, self.graph.scan.ids_are_positions
        meta = self.graph.scan.meta_digest
        return RunRecord(self._id, plan.version.id, self.job.source.place, *parts, meta=meta)

    def commit(self, plan: Plan, record: RunRecord, meta: list[bytes]) -> None:
        """Record a finished run, and clear away the damaged files that it has made up for."""
        catalog, files = self.job.store.catalog, {}
        for what, (content, suffix) in attachments(plan, meta).items():
            record.attached[what] = attachment_name(content, suffix)
            files[record.attached[what]] = content
        if self.lease:
            self.lease.require_unbroken()
            self.lease.hold(files)
        self.job.store.commit(self.job.name, record, files)
        self.record_id = record.id
        for node in (step.node for step in plan.steps.values()):
            addresses = [node.address, (REJECTED, rejections_key(node.key))]
            addresses += [(node.step.kind, children_key(node.key))] * (node.needs.rows == "expand")
            addresses += [(node.step.kind, traces_key(node.key))] * bool(node.step.own_code)
            for entry in (entry for address in addresses for entry in catalog.entries(*address)):
                if entry.problem and entry.stamp:
                    catalog.remove(entry)
