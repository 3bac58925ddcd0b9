"""Tasks before and after they run, and the executors that run them beside each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.task import Task

CACHED = "cached"  # the kind of task that stands for stored results
RETRY_DELAYS = [1.0, 2.0, 4.0]  # the seconds before each new try after a TransientError


@dataclass(frozen=True, eq=False)
class TaskRun:
    """A task that has succeeded. These are the nodes of a run's graph."""

    kind: str
    title: str
    above: Sequence["TaskRun"]
    result: Any
    state: Any = None  # Prefect's, if Prefect ran it


@dataclass(frozen=True)
class Errand:
    """A task to run: a plain function, and its place in the graph."""

    kind: str  # the name of a task in `tasks/dag.py`, or a kind of step
    title: str
    work: Callable[[], object]
    above: Sequence[TaskRun] = ()  # the tasks whose results it reads
    device: str = "cpu"

    def done(self, result: object, state: Any = None) -> TaskRun:
        """Return its node of the graph, which does not keep the function's arguments alive."""
        return TaskRun(self.kind, self.title, self.above, result, state)


class Executor(ABC):
    """Runs errands beside each other, on this process's threads or on other processes."""

    is_in_process = True

    @property
    @abstractmethod
    def slots(self) -> int:
        """The number of tasks to have in flight."""

    @abstractmethod
    def submit(self, errand: Errand) -> Future[TaskRun]:
        """Start an errand. The future raises its error, if it fails."""

    def allows(self, node: Node, running: Iterable[Node]) -> bool:
        """Whether a task of `node` may take a free slot beside tasks of the `running` nodes."""
        return True

    def ready(self, task: Task) -> Task:
        """Return the task in the form in which a worker can take it."""
        return task

    def new_trouble(self) -> str | None:
        """Return a warning about the workers, once. Raises if the tasks in flight cannot end."""
        return None


class ThreadExecutor(Executor):
    """Runs two tasks at once, so that an accelerator works while the next rows are decoded.

    Without one, a task can use all cores, so a second runs only if it belongs to another branch of
    the graph.
    """

    def __init__(
        self,
        call: Callable[[Errand], TaskRun],
        uses_accelerator: Callable[[], bool],
        slots: int = 2,
    ) -> None:
        self._call, self._uses_accelerator, self._slots = call, uses_accelerator, slots
        self._threads = ThreadPoolExecutor(slots)

    @property
    def slots(self) -> int:
        return self._slots

    def submit(self, errand: Errand) -> Future[TaskRun]:
        # Prefect finds the flow run in the context.
        return self._threads.submit(copy_context().run, self._call, errand)

    def allows(self, node: Node, running: Iterable[Node]) -> bool:
        if node.needs.parallel:  # the next task keeps the processes busy while the last one ends
            running = (other for other in running if other is not node)
        are_related = (node in other.lineage or other in node.lineage for other in running)
        return not any(are_related) or self._uses_accelerator()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class InlineExecutor(Executor):
    """Runs each task on the caller's thread, where a debugger can stop it."""

    slots = 1

    def __init__(self, call: Callable[[Errand], TaskRun]) -> None:
        self._call = call

    def submit(self, errand: Errand) -> Future[TaskRun]:
        future: Future[TaskRun] = Future()
        try:
            future.set_result(self._call(errand))
        except Exception as error:
            future.set_exception(error)
        return future
