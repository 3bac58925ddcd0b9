"""The body of the flow: scan, compute what is missing, build the loaders, publish."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from prefect import get_run_logger
from prefect.runtime import flow_run
from rich.console import Console

from tensorprep.errors import SourceChangedError, TensorprepError
from tensorprep.flows.execute.dispatch import Dispatcher
from tensorprep.flows.execute.executor import Crew, hired
from tensorprep.flows.execute.monitor import Monitor
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.reporting import store_report, stored_report, with_report
from tensorprep.flows.explain.summary import run_record
from tensorprep.flows.explain.terminal import say
from tensorprep.flows.explain.warnings import reason_to_fail
from tensorprep.flows.plan.planner import Plan, StepPlan, context_of, make_plan
from tensorprep.flows.plan.space import require_room
from tensorprep.flows.plan.spot_checks import spot_check
from tensorprep.flows.server.outage import ServerWatch
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.writer import write_version
from tensorprep.tasks.devices import choose_device
from tensorprep.tasks.loaders.data import Run
from tensorprep.tasks.work import Context, Work

_MAX_SCANS = 3
_MAX_PLANS = 200  # far more than fits and rejections can call for


class Orchestration:
    _plan: Plan
    _record: RunRecord
    _data: Run

    def __init__(self, job: Job, console: Console, server: ServerWatch) -> None:
        self._job, self._progress = job, Progress(job.ledger, console)
        self._resources = ExitStack()
        self._crew: Crew | None = None  # hired when there is work
        self._monitor = Monitor(job, self._progress, server)
        self._console = console
        self.dispatcher = Dispatcher(job.ledger, self._heartbeat)

    def run(self) -> RunRecord:
        with self._job.writing(), self._resources:
            return self._run()

    def _run(self) -> RunRecord:
        job = self._job
        device = choose_device("cpu" if job.runner else job.options.device)
        for scans_left in reversed(range(_MAX_SCANS)):
            self.dispatcher.scan(f"scan {job.name}", self._replan)
            try:
                with self._progress:
                    self._compute(device)
                break
            except SourceChangedError as error:
                if not scans_left:
                    raise SourceChangedError(
                        f"{error} The source keeps changing; run again once it is at rest. "
                        "Finished work is kept."
                    ) from None
                job.rescan_because(f"{error} The source was scanned again.")
        job.note_changes_of_code()
        self.dispatcher.finish("build loaders", self._build_loaders, self._plan)
        try:
            if job.pipeline.report:
                self._report()
        finally:  # the version stands, even if its report fails
            self._monitor.publish(self._data)
            del self._data  # it keeps its version from gc
        return self._record

    def _report(self) -> None:
        about = self._job.store, self._job.name, self._record
        if report := stored_report(*about):
            self.dispatcher.report("report: cached", lambda: None, "Cached")
        else:
            self.dispatcher.report("report", partial(store_report, *about), "Completed")
            report = stored_report(*about)
        if report:
            with_report(self._record, report)

    def _replan(self) -> None:
        self._plan = make_plan(self._job)

    def _compute(self, device: torch.device) -> None:
        """Loading may reject rows, and fits depend on which, so plan again after each pass."""
        job = self._job
        for _ in range(_MAX_PLANS):
            plan = self._plan
            if problem := reason_to_fail(job, plan):
                raise TensorprepError(problem)
            steps = _ready_steps(plan)
            self.dispatcher.show_cached(steps)
            context = context_of(job, plan, device, flow_run.id)
            spot_check(job, plan, partial(self._spot_check, context))
            if plan.is_done:
                return
            require_room(job, plan)
            self._progress.expect({name: len(step.missing) for name, step in plan.steps.items()})
            self.dispatcher.compute(self._hired(context), context, plan, steps)
            self._replan()
        raise TensorprepError(f"Artifacts keep vanishing from {job.store.root}. Check its disk.")

    def _spot_check(self, context: Context, work: Work) -> None:
        self.dispatcher.spot_check(self._hired(context), context, work)

    def _hired(self, context: Context) -> Crew:
        self._crew = self._crew or self._resources.enter_context(hired(self._job, context))
        return self._crew

    def _build_loaders(self) -> None:
        """Move "latest" only once each split's loader has given a batch."""
        job, plan = self._job, self._plan
        if not job.store.has_version(plan.version.id):
            write_version(job.store, plan.version, flow_run.id)
        self._record = run_record(job, plan, flow_run.id)
        self._data = Run(job.store, job.name, self._record)
        plainly: dict[str, Any] = {"num_workers": 0, "pin_memory": False, "drop_last": False}
        plainly["shuffle"] = False  # a shuffled batch may take a download of every artifact
        # A generator of its own leaves the caller's seeded random numbers alone.
        for loader in self._data.loaders(
            generator=torch.Generator(), shard=False, **plainly
        ).values():
            next(iter(loader))
        job.commit(self._record)

    def _heartbeat(self) -> None:
        self._progress.show()
        self._monitor.beat()
        if trouble := self._crew and self._crew.new_trouble():
            say(self._console, trouble, "yellow")
            get_run_logger().warning("%s", trouble)


def _ready_steps(plan: Plan) -> list[StepPlan]:
    """All but those that wait for a fit whose own input is not complete yet."""

    def must_wait(step: StepPlan) -> bool:
        above = [plan.steps[node.name] for node in step.node.lineage()][1:]
        if any(map(must_wait, above[:1])):
            return True
        if not (step.lacks_params and step.node.fit):
            return False
        # A rejection by any load step changes the training rows.
        inputs = above + [plan.steps[node.name] for node in plan.loads]
        return any(
            other.lacks_params or (other.node.stores_rows and not other.is_done) for other in inputs
        )

    return [step for step in plan.steps.values() if not must_wait(step)]
