"""The engine of a run that has found no server, which nobody can be watching."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from tensorprep.flows.execute.engine import Engine, NeedsPrefect
from tensorprep.flows.execute.executor import Errand, Executor, TaskRun
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.server.discovery import Server, temporary_server
from tensorprep.tasks.core.step import FEW_ROWS

SHORT_SECONDS = 5.0  # of work; a server takes about as long to start


class HeadStartEngine(Engine):
    """Computes in the calling process, and starts a temporary server once the work proves long.

    It raises `NeedsPrefect` when that server is ready. A run that `is_flow` starts its server at
    once, and publishes nothing without it.
    """

    def __init__(
        self, run: RunState, import_for_flow: Callable[[], object], *, is_flow: bool
    ) -> None:
        super().__init__(run)
        self._import_for_flow, self._is_flow = import_for_flow, is_flow
        self._server: Server | None = temporary_server() if is_flow and run.lease else None
        self._work_began: float | None = None

    def call(self, errand: Errand) -> TaskRun:
        if self._is_flow and errand.kind == "build_loaders":
            raise NeedsPrefect
        return super().call(errand)

    def start_executor(self) -> AbstractContextManager[Executor]:
        run = self.run
        # A runner's tasks are Prefect's, and a long reading cannot be handed over halfway.
        if run.job.runner or (run.unread and len(run.unread.files) > FEW_ROWS):
            raise NeedsPrefect
        if self._is_flow:  # now, since threads that import at once may see half of a module
            self._import_for_flow()
        return super().start_executor()

    def beat(self, progress: Progress) -> None:
        plan = self.run.plan_if_made
        if self._server or (plan and plan.is_done):  # checks of stored rows are no work
            return
        self._work_began = self._work_began or time.monotonic()
        if time.monotonic() - self._work_began >= SHORT_SECONDS:
            self._server = temporary_server()

    def is_relieved(self) -> bool:
        # A server that has died takes nothing over, and the work goes on without it.
        return bool(self._server and self._server.is_ready() and self._server.is_alive)
