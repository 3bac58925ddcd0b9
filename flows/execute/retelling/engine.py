"""The engine of a run that has no work, and has found a server."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from tensorprep.flows.execute.engine import Engine
from tensorprep.flows.execute.retelling.notes import task_notes
from tensorprep.flows.execute.retelling.sending import retell_before, send_graph, send_outcome
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.thumbnails import earlier_thumbnails
from tensorprep.flows.server.discovery import Server, lost_warning
from tensorprep.flows.server.rest import PlainClient, RestError, RestFlowRun, flow_run_name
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
        retell_before(job, post := PlainClient(server).post)
        self._flow_run = RestFlowRun(post, name, job.parameters, job.tags)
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
            job, flow_run = self.run.job, self._flow_run
            send_graph(flow_run, task_notes(self.graph))
            pictures = earlier_thumbnails(job.store, job.name, version) or ""
            send_outcome(flow_run, job.store, job.name, record, pictures)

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
