"""Show a run of the calling process on a server, without importing Prefect or torch."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from tensorprep.flows.execute.engine import Engine
from tensorprep.flows.execute.executor import CACHED, TaskRun
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.markdown import all_warnings, log_lines, summary_key, summary_markdown
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.thumbnails import earlier_thumbnails
from tensorprep.flows.server.discovery import Server, lost_warning
from tensorprep.flows.server.events import announce_versions, announce_warnings
from tensorprep.flows.server.rest import FLOW_NAME, RestError, RestFlowRun, flow_run_name
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version


class RetellingEngine(Engine):
    """Runs the tasks in the calling process, then sends their graph to a server's REST API.

    Making one starts its flow run, and raises `RestError` if the server will not have that.
    """

    def __init__(self, run: RunState, server: Server) -> None:
        super().__init__(run)
        job, self._server = run.job, server
        name = flow_run_name(job.name, datetime.now())
        self._flow_run = RestFlowRun(server, FLOW_NAME, name, job.parameters, job.tags)
        run.flow_run_id = self._flow_run.id

    @contextmanager
    def failure_shown(self) -> Iterator[None]:
        """End the flow run as Failed or Cancelled if the block raises."""
        try:
            yield
        except BaseException as error:
            with suppress(RestError):
                state = "FAILED" if isinstance(error, Exception) else "CANCELLED"
                self._flow_run.end(state, str(error))
            raise

    def announce(self, record: RunRecord, version: Version, progress: Progress) -> None:
        with self._loss_noted(record):
            self._send_graph()
            self._send_outcome(record, version)

    def complete(self, record: RunRecord) -> None:
        with self._loss_noted(record):
            self._flow_run.end("COMPLETED")

    @contextmanager
    def _loss_noted(self, record: RunRecord) -> Iterator[None]:
        try:
            yield
        except RestError:
            if (warning := lost_warning(self._server)) not in record.summary["warnings"]:
                record.summary["warnings"].append(warning)

    def _send_graph(self) -> None:
        ids: dict[TaskRun, str] = {}
        for task in self.graph:
            state = "Cached" if task.kind == CACHED else "Completed"
            above = [ids[other] for other in task.above]
            ids[task] = self._flow_run.add_task(task.kind, task.title, state, above)

    def _send_outcome(self, record: RunRecord, version: Version) -> None:
        job, summary, flow_run = self.run.job, record.summary, self._flow_run
        announce_versions(job.store, job.name, flow_run.send_event)
        announce_warnings(summary, all_warnings(summary), flow_run.send_event)
        flow_run.log(log_lines(summary))
        thumbnails = earlier_thumbnails(job.store, job.name, version)
        flow_run.add_page(summary_key(summary), summary_markdown(summary, thumbnails))
