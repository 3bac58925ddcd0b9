"""An external step's task, from start to end."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np

from tensorprep.errors import CancelledError, FormError, SourceChangedError, UsageError
from tensorprep.storage.answers.ledger import AnswerWriter, Ledger, in_parts
from tensorprep.storage.answers.turns import turn_to_ask
from tensorprep.storage.batch import Batch
from tensorprep.storage.index.probes import Probe
from tensorprep.storage.index.traces import as_text, from_text
from tensorprep.storage.joins import find
from tensorprep.storage.keys import KEY_BYTES, Keys, Positions
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Task
from tensorprep.tasks.steps.custom.called import CalledStep
from tensorprep.tasks.steps.custom.external.replies import Reply, batch_of
from tensorprep.tasks.worker.applying import Applier, Outcome
from tensorprep.tasks.worker.compute import compute_rows
from tensorprep.tasks.worker.external.asking import Asker, Question
from tensorprep.tasks.worker.external.questions import (
    Earlier,
    Quote,
    inputs_of,
    ledger_of,
    newest_of,
    questions_of,
    quote_for,
    trace_check,
    untraced_keys,
)
from tensorprep.tasks.worker.rejections import revise_rejections, store_rejections

_SORTABLE = f"S{KEY_BYTES}"


def consult(task: Task, result: Result) -> None:
    """Get an answer for each row that has none, and then store the rows."""
    node, budget = task.rows.node, task.budget
    key, tally = cast(str, node.answers_key), budget.tallies[node.name]
    writer = AnswerWriter(task.store, key, node.name, node.settings)

    def wait() -> None:
        tally.waits = True
        if task.stop.is_set():
            raise CancelledError("The run was cancelled; finished work is kept.")

    with turn_to_ask(task.store, key, wait):
        tally.waits = False
        writer.tidy()
        quote = quote_for(task, budget.dataset, result)
        store_rejections(task, result)
        _settle_earlier_answers(task, quote, writer)
        tally.on_record = result.counts[node.name] + int((~quote.is_due).sum())
        tally.answered = 0
        if quote.is_due.any():
            _ask(task, quote, writer)
            writer.tidy()
        replace(quote.history, waived={}).write(task.store, budget.dataset, node.name)
        _store_rows(replace(task, rows=quote.rows), cast(Keys, quote.questions), result)


def _store_rows(task: Task, questions: Keys, result: Result) -> None:
    """Make rows of the answers. If they need a wider form, the next plan makes all rows anew."""
    store, node = task.store, task.rows.node
    had_rows = bool(store.catalog.sound(*node.address, "rows"))
    try:
        compute_rows(task, result, _Recorded(node, ledger_of(store, node), questions))
    except FormError:
        if not had_rows:
            raise
        store.probes.put(node.key, Probe(is_outdated=True))


def review_rejections(task: Task) -> None:
    """Forget the rejections whose answers no longer hold, as when a missing file has come."""
    quote = quote_for(task, task.budget.dataset, Result())
    at = quote.ledger.find(cast(Keys, quote.questions), trace_check(task.rows.node))
    # Without any answer, as in a store that has lost them, the rejection is all that is known.
    is_known = find(quote.row_keys, quote.ledger.rows) >= 0
    revise_rejections(task, quote.rows[(at < 0) & is_known], {})


def _settle_earlier_answers(task: Task, quote: Quote, writer: AnswerWriter) -> None:
    """Stop, unless the user has said what becomes of the answers that an edit has outdated."""
    node, budget, history = task.rows.node, task.budget, quote.history
    if budget.keeps_answers:
        for earlier in quote.earlier():
            _adopt(quote, earlier, writer)
    elif budget.pays_again:
        history.waived = {node.key: newest_of(quote.earlier())}
    elif objection := quote.objection():
        raise UsageError(objection)
    history.add(node.answers_key)
    history.write(task.store, budget.dataset, node.name)


def _adopt(quote: Quote, earlier: Earlier, writer: AnswerWriter) -> None:
    """Record earlier answers again, as those of the step, its inputs and its files of today."""
    node, questions = quote.rows.node, cast(Keys, quote.questions)
    assert node.step.own_code
    state_of = cache(node.step.own_code.surroundings.state_of)
    for part in in_parts(np.arange(len(earlier.rows)), earlier.ledger.rows_at_once):
        rows = earlier.rows[part]
        writer.write(
            [
                old._replace(
                    question=questions[row].tobytes(),
                    row=quote.row_keys[row].tobytes(),
                    step=bytes.fromhex(node.key),
                    files=as_text({entry: state_of(entry) for entry in from_text(old.files)}),
                )
                for row, old in zip(rows, earlier.ledger.read(earlier.answers[part]), strict=True)
            ]
        )
        quote.is_due[rows] = False


def _ask(task: Task, quote: Quote, writer: AnswerWriter) -> None:
    node = task.rows.node
    assert isinstance(node.step, CalledStep) and node.step.own_code
    # In any order, so that a stretch of bad rows is not taken for a service that is down.
    due = np.random.default_rng().permutation(np.flatnonzero(quote.is_due))

    def questions() -> Iterator[Question]:
        for rows, batch, info in inputs_of(replace(task, rows=quote.rows[due]), Result()):
            about = (
                questions_of(node, batch, info).tolist(),
                untraced_keys(rows).tolist(),
                rows.ids(),
            )
            for position, known in enumerate(zip(*about, strict=True)):
                yield Question(*known, batch, info, position)

    try:
        Asker(task, node.step, writer).ask(questions(), len(due))
    finally:
        node.step.own_code.note_own_changes()  # even a run that fails may have made a client


class _Recorded(Applier):
    """Gives each row its recorded answer, in place of a call."""

    def __init__(self, node: Node, ledger: Ledger, questions: Keys) -> None:
        super().__init__(
            node, Operation(self._rows_of, threadsafe=False, most_rows=ledger.rows_at_once)
        )
        self._ledger, self._traces = ledger, list[str]()
        order = np.argsort(questions.view(_SORTABLE))
        self._questions = questions[order].view(_SORTABLE)
        self._answers: Positions = ledger.find(questions, trace_check(node))[order]
        if (self._answers < 0).any():
            raise SourceChangedError(f"A file that '{node.name}' reads was changed during the run.")

    def _apply(self, batch: Batch, info: RowInfo) -> Outcome:
        outcome = super()._apply(batch, info)
        outcome.traces = {row: from_text(text) for row, text in enumerate(self._traces) if text}
        return outcome

    def _rows_of(self, batch: Batch, info: RowInfo) -> Batch:
        asked = questions_of(self._node, batch, info).view(_SORTABLE)
        at = np.searchsorted(self._questions, asked).clip(max=len(self._questions) - 1)
        if (self._questions[at] != asked).any():
            raise SourceChangedError(f"The input of '{self._node.name}' changed during the run.")
        answers = self._ledger.read(self._answers[at])
        self._traces = [answer.files for answer in answers]
        replies = [Reply(answer.form, answer.content) for answer in answers]
        return batch_of(cast(CalledStep, self._node.step), replies, self._ledger.forms, batch, info)
