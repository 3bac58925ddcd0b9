"""What the flow's body needs of whoever carries it out, and the engine that is this process."""

import time
from contextlib import AbstractContextManager, closing, nullcontext, suppress

from tensorprep.errors import TransientError
from tensorprep.flows.execute.executor import (
    RETRY_DELAYS,
    Errand,
    Executor,
    InlineExecutor,
    TaskRun,
    ThreadExecutor,
)
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.progress import Progress
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version


class NeedsPrefect(Exception):
    """The calling process leaves the rest of a run to a flow. The run's state stays valid."""


class Engine:
    """Carries a run's tasks out in the calling process, and tells nobody.

    `PrefectEngine` makes Prefect tasks of them, and `RetellingEngine` reports them to a server
    afterwards.
    """

    def __init__(self, run: RunState) -> None:
        self.run = run
        self.started = 0  # the number of tasks, with those that failed
        self.graph: list[TaskRun] = []  # the tasks that succeeded, each after those above it

    def call(self, errand: Errand) -> TaskRun:
        """Run one task on the caller's thread, and raise its error if it fails."""
        for delay in RETRY_DELAYS:
            with suppress(TransientError):
                return errand.done(errand.work())
            time.sleep(delay)
        return errand.done(errand.work())

    def start_executor(self) -> AbstractContextManager[Executor]:
        if self.run.job.options.debug:
            return nullcontext(InlineExecutor(self.call))
        return closing(ThreadExecutor(self.call, self.run.uses_accelerator))

    def beat(self, progress: Progress) -> None:
        """Exchange news with whoever is watching. It is called often while tasks are in flight."""

    def is_relieved(self) -> bool:
        """Whether a flow is ready to take the run over."""
        return False

    def warn(self, warning: str) -> None:
        """Add a warning to the run's log."""

    def announce(self, record: RunRecord, version: Version, progress: Progress) -> None:
        """Tell of a published version. With no server, its events wait in the store."""
