"""The body of the flow: scan, compute what is missing, build the loaders, publish."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

from prefect import State, get_run_logger
from prefect.runtime import flow_run
from rich.console import Console

from tensorprep.errors import SourceChangedError, TensorprepError
from tensorprep.flows.execute.dispatch import Dispatcher
from tensorprep.flows.execute.executor import Executor
from tensorprep.flows.execute.monitor import Monitor
from tensorprep.flows.execute.publish import publish
from tensorprep.flows.execute.runners import start_executor
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.execute.survey import list_source, read_new_images
from tensorprep.flows.explain import titles
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.reporting import store_report, stored_report, with_stored_report
from tensorprep.flows.explain.terminal import make_console, say
from tensorprep.flows.explain.warnings import reason_to_fail
from tensorprep.flows.plan.checks.due import Check
from tensorprep.flows.plan.checks.traces import require_files_at_rest
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.plan.space import require_room
from tensorprep.flows.server.outage import ServerWatch
from tensorprep.storage.format.records import RunRecord

_MAX_SCANS = 3
_MAX_PLANS = 200  # far more than fits and rejections can call for


class Orchestration:
    _plan: Plan
    _record: RunRecord

    def __init__(self, run: RunState, console: Console, server: ServerWatch) -> None:
        self._run, self._job, self._console = run, run.job, console
        self._resources = ExitStack()
        self._executor: Executor | None = None
        self.dispatcher = Dispatcher(run, self._heartbeat)
        bars = make_console(quiet=True) if run.job.options.debug else console  # a prompt may come
        self._progress = Progress(self.dispatcher.flight.rows_done, bars)
        self._monitor = Monitor(run, self._progress, server)

    def run(self) -> RunRecord:
        with self._run.writing(), self._resources:
            return self._perform()

    def _perform(self) -> RunRecord:
        run, job = self._run, self._job
        run.flow_run_id = flow_run.id
        self._monitor.introduce()
        run.require_device()
        for scans_left in reversed(range(_MAX_SCANS)):
            scan = self._scan()
            try:
                with self._progress:
                    if run.unread:
                        self._read_new_images(scan)
                    self._compute()
                break
            except SourceChangedError as error:
                if not scans_left:
                    raise SourceChangedError(
                        f"{error} The source keeps changing; run again once it is at rest. "
                        "Finished work is kept."
                    ) from None
                run.rescan_because(f"{error} The source was scanned again.")
        self.dispatcher.finish(self._publish, self._plan)
        try:
            if job.pipeline.report:
                self._report()
        finally:  # the version stands, even if its report fails
            self._monitor.publish(self._record, self._plan.version)
        return self._record

    def _report(self) -> None:
        about = self._job.store, self._job.name, self._record
        if stored_report(*about):
            self.dispatcher.report(titles.CACHED_REPORT, lambda: None, "Cached")
        else:
            self.dispatcher.report("report", partial(store_report, *about), "Completed")
        with_stored_report(self._job, self._record)

    def _scan(self) -> State[Any]:
        run, flight = self._run, self.dispatcher.flight
        listing = list_source(run, flight, self._started()) if run.lists_by_tasks else []
        return self.dispatcher.scan(lambda: self._replan() if run.scan() else None, listing)

    def _read_new_images(self, scan: State[Any]) -> None:
        flight, expect = self.dispatcher.flight, self._progress.expect
        tasks = read_new_images(self._run, flight, self._started(), scan, expect)
        self.dispatcher.scan(self._replan, tasks)

    def _replan(self) -> None:
        self._plan = self._run.plan()

    def _compute(self) -> None:
        """What one stage rejects, drops or adds decides the rows of the next, so plan again."""
        dispatcher, tries = self.dispatcher, Counter[tuple[str, str]]()
        for _ in range(_MAX_PLANS):
            plan = self._plan = self._run.check(self._plan, self._check)
            if problem := reason_to_fail(plan):
                raise TensorprepError(problem)
            dispatcher.show_cached(steps := plan.stage())
            if plan.is_done:
                return
            require_room(plan)
            self._progress.expect({name: len(step.missing) for name, step in plan.steps.items()})
            require_files_at_rest(steps, tries)
            dispatcher.compute(self._started(), steps)
            self._run.result.rekeyed.clear()  # the next plan has their keys
            self._replan()
        root = self._job.store.root
        raise TensorprepError(f"Artifacts keep vanishing from {root}. Check its disk.")

    def _check(self, check: Check) -> None:
        self.dispatcher.check(self._started(), check)

    def _started(self) -> Executor:
        """Only once there is work, since a cluster may be slow to start."""
        self._executor = self._executor or self._resources.enter_context(start_executor(self._run))
        return self._executor

    def _publish(self) -> None:
        self._record = publish(self._run, self._plan)

    def _heartbeat(self) -> None:
        self._progress.show()
        self._monitor.beat()
        if trouble := self._executor and self._executor.new_trouble():
            say(self._console, trouble, "yellow")
            get_run_logger().warning("%s", trouble)
