"""Keep an external step's calls in flight, and put each answer on disk as it arrives."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from tensorprep.errors import CancelledError, TensorprepError, counted, some
from tensorprep.storage.answers.ledger import Answer, AnswerWriter
from tensorprep.storage.batch import Batch
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.index.traces import as_text
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.task import Task
from tensorprep.tasks.steps.custom.called import CalledStep
from tensorprep.tasks.steps.custom.external.loop import run_on_loop
from tensorprep.tasks.steps.custom.external.service import NotAsked, Service
from tensorprep.tasks.steps.custom.external.serving import row_arguments
from tensorprep.tasks.steps.own import failure

_FILES_AT_ONCE = 256  # in one merge
_FAILURES_IN_A_ROW = 24  # rows, besides those in flight; then the fault is not theirs


class Question(NamedTuple):
    """One row to ask about."""

    hash: bytes
    row_key: bytes
    id: str
    batch: Batch
    info: RowInfo
    position: int  # in that batch


class Recorder:
    """Writes answers on a thread. Those that arrive during one write go into the next together."""

    def __init__(self, writer: AnswerWriter) -> None:
        self._writer, self._lock = writer, asyncio.Lock()
        self._waiting: list[Answer] = []
        self._files: list[Entry] = []
        self._writing, self._merging = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def record(self, answer: Answer) -> None:
        """Return once the answer is on disk."""
        (group := self._waiting).append(answer)
        async with self._lock:
            if group is not self._waiting:
                return
            self._waiting = []
            try:
                self._files += await asyncio.wrap_future(
                    self._writing.submit(self._writer.write, group)
                )
            except BaseException:
                self._waiting += group
                raise
        if len(self._files) >= _FILES_AT_ONCE:  # if that fails, the files stay as they are
            self._merging.submit(self._writer.merge, self._files)
            self._files = []

    def close(self) -> None:
        self._writing.shutdown()
        self._merging.shutdown()
        if self._waiting:  # a write has failed
            self._writer.write(self._waiting)


class Asker:
    """Asks one task's questions. A stop starts no more calls, but waits for those in flight."""

    def __init__(self, task: Task, step: CalledStep, writer: AnswerWriter) -> None:
        self._task, self._step, self._recorder = task, step, Recorder(writer)
        self._tally, self._device = task.budget.tallies[step.name], Device(task.device)
        self._service = Service(step, self._device, task.budget, self._is_stopped)
        self._fatal: BaseException | None = None
        self._failures: list[tuple[str, Exception]] = []  # the first few, with their rows' ids
        self._failed = self._failed_in_a_row = self.answered = 0

    def ask(self, questions: Iterator[Question], count: int) -> None:
        """Get an answer for each question, or raise an error that says why some have none."""
        slots = self._step.run_options.concurrency
        waiting = asyncio.Queue[Question | None](slots)
        workers = [run_on_loop(self._work(waiting)) for _ in range(min(slots, count))]
        try:
            for question in questions:
                if self._is_stopped() or self._service.is_spent:
                    break
                run_on_loop(waiting.put(question)).result()
        except BaseException as error:
            self._fatal = self._fatal or error
        finally:
            for _ in workers:
                run_on_loop(waiting.put(None)).result()
            for worker in workers:
                worker.result()
            self._recorder.close()
        self._require_all(count)

    def _is_stopped(self) -> bool:
        is_hopeless = (
            self._failed_in_a_row >= _FAILURES_IN_A_ROW + self._step.run_options.concurrency
        )
        is_hopeless |= self._service.is_broken
        return bool(self._fatal or is_hopeless or self._task.stop.is_set())

    async def _work(self, waiting: "asyncio.Queue[Question | None]") -> None:
        step_key = bytes.fromhex(self._task.rows.node.key)
        while question := await waiting.get():
            row = self._step, question.batch, question.info, question.position, self._device
            try:
                reply, trace = await self._service.ask(partial(row_arguments, *row))
                about = question.hash, question.row_key, step_key, as_text(trace)
                await self._recorder.record(Answer(*about, *reply))
            except NotAsked:
                continue
            except Exception as error:
                self._note_failure(question.id, error)
            except BaseException as error:
                self._fatal = self._fatal or error
            else:
                self._failed_in_a_row = 0
                self.answered += 1
                self._tally.answered += 1

    def _note_failure(self, row: str, error: Exception) -> None:
        if isinstance(error, TensorprepError):  # not the row's own, so the others would pay in vain
            self._fatal = self._fatal or error
        self._failures += [(row, error)] * (len(self._failures) < 5)
        self._failed, self._failed_in_a_row = self._failed + 1, self._failed_in_a_row + 1
        self._tally.failed += 1

    def _require_all(self, count: int) -> None:
        name, left = self._step.name, count - self.answered
        if self._fatal:
            raise self._fatal
        if not left:
            return
        if self._task.stop.is_set():
            raise CancelledError("The run was cancelled; finished work is kept.")
        rest = f"the next run asks only about the {counted(left, 'row')} without one."
        if self._failures:
            ids, (row, error) = [row for row, _ in self._failures], self._failures[0]
            where = (
                f"the row {row}"
                if self._failed == 1
                else f"{self._failed:,} rows, such as {some(ids)}"
            )
            hint = "So many failed in a row that it stopped. " * self._is_stopped()
            hint += "To set such a row aside, raise tp.Reject. "
            raise failure(name, where, error, hint, f"Its answers are kept, and {rest}") from error
        raise TensorprepError(
            f"The step '{name}' has reached `max_calls`, having made {self._tally.made:,}. "
            f"Its answers are kept, and {rest}"
        )
