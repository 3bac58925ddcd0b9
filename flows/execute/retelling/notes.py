"""Note each run that no server has seen in its store, where the next server finds it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from tensorprep.errors import CancelledError, DamageError, TensorprepError
from tensorprep.flows.execute.engine import Engine
from tensorprep.flows.execute.executor import TaskRun
from tensorprep.flows.execute.failures import told
from tensorprep.flows.server.home import remember_store
from tensorprep.flows.server.signals import STOPPED
from tensorprep.storage.backend.files import Place
from tensorprep.storage.format.names import new_run_id
from tensorprep.storage.format.records import read_json, write_json
from tensorprep.storage.store import Store


class TaskNote(NamedTuple):
    kind: str
    title: str
    above: list[int]  # the positions of the tasks whose results it read


@dataclass(frozen=True)
class UntoldRun:
    """What a server needs to list a run, besides the run's record."""

    name: str  # of the dataset
    parameters: dict[str, str]
    tags: list[str]
    started: str
    ended: str
    tasks: list[TaskNote]
    state: str  # one of Prefect's types
    message: str | None
    record: str | None  # its id, if it made a version


@contextmanager
def kept_for_a_server(engine: Engine) -> Iterator[None]:
    """Note how the block's run ends, unless it becomes a flow run."""
    run, started = engine.run, _now()
    job, state, message = run.job, "COMPLETED", None
    try:
        yield
    except (KeyboardInterrupt, CancelledError):
        state, message = "CANCELLED", STOPPED
        raise
    except BaseException as error:
        state, message = "FAILED", told(error)
        raise
    finally:
        with suppress(TensorprepError):  # the store itself may be what failed
            # A mistyped command should make no dataset.
            if not run.flow_run_id and (job.previous or run.record_id or run.result.seconds):
                about = job.name, job.parameters, job.tags, started, _now()
                note = UntoldRun(*about, task_notes(engine.graph), state, message, run.record_id)
                write_json(job.store.untold_path(job.name, new_run_id()), asdict(note))
                remember_store(str(job.store.root))


def untold_runs(store: Store, names: list[str]) -> Iterator[tuple[Place, UntoldRun]]:
    """Yield the notes of some datasets, oldest first, each after its file."""
    paths = (path for name in names for path in store.untold(name))
    for path in sorted(paths, key=lambda path: path.name):
        with suppress(DamageError):
            if stored := read_json(path):
                stored["tasks"] = [TaskNote(*task) for task in stored["tasks"]]
                yield path, UntoldRun(**stored)


def task_notes(graph: list[TaskRun]) -> list[TaskNote]:
    places = {task: at for at, task in enumerate(graph)}
    return [TaskNote(task.kind, task.title, [places[t] for t in task.above]) for task in graph]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
