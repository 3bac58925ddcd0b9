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
from tensorprep.flows.execute.executor import Executor
from tensorprep.flows.execute.monitor import Monitor
from tensorprep.flows.execute.runners import start_executor
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.reporting import store_report, stored_report, with_report
from tensorprep.flows.explain.terminal import say
from tensorprep.flows.explain.warnings import reason_to_fail
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.plan.space import require_room
from tensorprep.flows.server.outage import ServerWatch
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.writer import write_version
from tensorprep.tasks.devices import choose_device
from tensorprep.tasks.loaders.data import Run

_MAX_SCANS = 3
_MAX_PLANS = 200  # far more than fits and rejections can call for


class Orchestration:
    _plan: Plan
    _record: RunRecord
    _data: Run

    def __init__(self, run: RunState, console: Console, server: ServerWatch) -> None:
        self._run, self._job, self._console = run, run.job, console
        self._resources = ExitStack()
        self._executor: Executor | None = None
        self.dispatcher = Dispatcher(run, self._heartbeat)
        self._progress = Progress(self.dispatcher.rows_done, console)
        self._monitor = Monitor(run, self._progress, server)

    def run(self) -> RunRecord:
        with self._run.writing(), self._resources:
            return self._perform()

    def _perform(self) -> RunRecord:
        run, job = self._run, self._job
        run.flow_run_id = flow_run.id
        if not job.runner:  # else each worker chooses its own
            run.device = str(choose_device(run.device))
        for scans_left in reversed(range(_MAX_SCANS)):
            self.dispatcher.scan(f"scan {job.name}", self._replan)
            try:
                with self._progress:
                    self._compute()
                break
            except SourceChangedError as error:
                if not scans_left:
                    raise SourceChangedError(
                        f"{error} The source keeps changing; run again once it is at rest. "
                        "Finished work is kept."
                    ) from None
                run.rescan_because(f"{error} The source was scanned again.")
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
        self._plan = self._run.plan()

    def _compute(self) -> None:
        """What one stage rejects, drops or adds decides the rows of the next, so plan again."""
        dispatcher = self.dispatcher
        for _ in range(_MAX_PLANS):
            plan = self._plan
            if problem := reason_to_fail(plan):
                raise TensorprepError(problem)
            dispatcher.show_cached(steps := plan.stage())
            self._run.spot_check(plan, lambda rows: dispatcher.spot_check(self._started(), rows))
            if plan.is_done:
                return
            require_room(plan)
            self._progress.expect(
                {name: len(step.missing_keys) for name, step in plan.steps.items()}
            )
            dispatcher.compute(self._started(), steps)
            self._replan()
        root = self._job.store.root
        raise TensorprepError(f"Artifacts keep vanishing from {root}. Check its disk.")

    def _started(self) -> Executor:
        """Only once there is work, since a cluster may be slow to start."""
        self._executor = self._executor or self._resources.enter_context(start_executor(self._run))
        return self._executor

    def _build_loaders(self) -> None:
        """Move "latest" only once each split's loader has given a batch."""
        job, plan = self._job, self._plan
        if not job.store.holds(plan.version):
            write_version(job.store, plan.version, flow_run.id)
        self._record = self._run.record(plan)
        self._data = Run(job.store, job.name, self._record)
        plainly: dict[str, Any] = {"num_workers": 0, "pin_memory": False, "drop_last": False}
        plainly["batch_size"] = 2  # one row may be an hour of sound
        plainly["shuffle"] = False  # a shuffled batch may take a download of every artifact
        # A generator of its own leaves the caller's seeded random numbers alone.
        for loader in self._data.loaders(
            generator=torch.Generator(), shard=False, **plainly
        ).values():
            next(iter(loader))
        self._run.commit(self._record)

    def _heartbeat(self) -> None:
        self._progress.show()
        self._monitor.beat()
        if trouble := self._executor and self._executor.new_trouble():
            say(self._console, trouble, "yellow")
            get_run_logger().warning("%s", trouble)
