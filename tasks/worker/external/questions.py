"""Find which of an external step's rows have an answer, and which had one before an edit."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from tensorprep.errors import counted
from tensorprep.storage.answers.history import History
from tensorprep.storage.answers.ledger import Ledger
from tensorprep.storage.batch import Batch
from tensorprep.storage.format.version import column_keys
from tensorprep.storage.index.traces import from_text
from tensorprep.storage.joins import contains, find, firsts
from tensorprep.storage.keys import KEY, Array, Keys, Positions, as_keys, content_key, digest
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import compact, dtype_name, to_array
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Rows, Task
from tensorprep.tasks.worker.applying import as_taken
from tensorprep.tasks.worker.producer import Producer


class Earlier(NamedTuple):
    """Some questions that have no answer now, but had one under other code, inputs or files."""

    ledger: Ledger
    rows: Positions  # of the quote
    answers: Positions  # in the ledger


def newest_of(earlier: list[Earlier]) -> float:
    """Return the time at which the last of some earlier answers arrived."""
    return max((float(each.ledger.times[each.answers].max()) for each in earlier), default=0)


class Quote:
    """Says what it takes to answer some rows. Without their `questions`, their keys must tell."""

    def __init__(self, store: Store, dataset: str, rows: Rows, questions: Keys | None) -> None:
        node, self._store = rows.node, store
        self.rows, self.row_keys, self.questions = rows, untraced_keys(rows), questions
        self.history, self.ledger = History.of(store, dataset, node.name), ledger_of(store, node)
        ledger, holds = self.ledger, trace_check(node)
        if questions is None:
            is_own = ledger.steps == as_keys([bytes.fromhex(node.key)])
            is_answered = contains(ledger.rows[ledger.current(is_own, holds)], self.row_keys)
            self.is_due: Array = ~is_answered
        else:
            self.is_due = (ledger.find(questions, holds) < 0) & firsts(questions)

    def earlier(self) -> list[Earlier]:
        """Return the newest earlier answer of each due row that has one."""
        due, found = np.flatnonzero(self.is_due), []
        newest = np.zeros(len(due))
        source = np.full(len(due), -1)
        for number, key in enumerate(dict.fromkeys([*self.history.ledgers, self.ledger.key])):
            ledger = self.ledger if key == self.ledger.key else Ledger(self._store, key)
            order = np.argsort(-ledger.times, kind="stable")
            at = find(self.row_keys[due], ledger.rows[order])
            if self.questions is not None:
                at = np.where(at < 0, find(self.questions[due], ledger.questions[order]), at)
            found.append((ledger, answers := np.append(order, -1)[at]))
            is_newer = (times := np.append(ledger.times, 0)[answers]) > newest
            newest[is_newer], source[is_newer] = times[is_newer], number
        return [
            Earlier(ledger, due[source == number], answers[source == number])
            for number, (ledger, answers) in enumerate(found)
            if number in source
        ]

    def objection(self) -> str | None:
        """Return why a run must not ask these questions unless it is told to, if it must not."""
        earlier = self.earlier()
        if newest_of(earlier) <= self.history.waived.get(self.rows.node.key, 0):
            return None
        count = sum(len(each.rows) for each in earlier)
        most = max(earlier, key=lambda each: len(each.rows))
        if most.ledger is not self.ledger:
            cause = "its code or its settings have changed"
        elif most.ledger.steps[most.answers[0]].tobytes().hex() == self.rows.node.key:
            cause = "a file that it reads has changed"
        else:
            cause = "its input has changed"
        return (
            f"The step '{self.rows.node.name}' would ask again about {counted(count, 'row')} with "
            f"a recorded answer, since {cause}. To pay for new answers, pass --yes. To keep the "
            "old ones for those rows, pass --keep-answers. In Python, these are `yes=True` and "
            "`keep_answers=True`."
        )


def quote_for(task: Task, dataset: str, result: Result) -> Quote:
    """Read the task's inputs, and return a quote for the rows that were not rejected on the way."""
    positions, epochs, questions = array("q"), array("q"), bytearray()  # batches are many and small
    for rows, batch, info in inputs_of(task, result):
        positions.extend(rows.positions.tolist())
        epochs.extend(rows.epochs.tolist())
        questions += questions_of(rows.node, batch, info).tobytes()
    rows = replace(
        task.rows, positions=np.array(positions), epochs=np.array(epochs, task.rows.epochs.dtype)
    )
    return Quote(task.store, dataset, rows, np.frombuffer(questions, KEY))


def inputs_of(task: Task, result: Result) -> Iterator[tuple[Rows, Batch, RowInfo]]:
    """Yield the task's rows in batches, each with the step's inputs."""
    if not len(task.rows):
        return
    producer, node = Producer(replace(task, action="ask"), result), task.rows.node
    with closing(producer.batches()) as batches:
        for done in batches:
            yield done.rows, as_taken(node, done.batch), producer.row_info(node, done.rows)


def questions_of(node: Node, batch: Batch, info: RowInfo) -> Keys:
    """Hash all that each row's call is given. Equal questions get one answer, in any dataset."""
    parts = Batch(batch.values).parts()
    if node.needs.labels:
        parts.append(info.labels if batch.targets is None else batch.targets)
    if node.needs.seeded:
        parts.append(info.seeds("step", len(node.step.above) + 1))
    columns: list[Any] = [part.rows() if isinstance(part, Ragged) else part for part in parts]
    hashes = (digest([_hash(column[row]) for column in columns]) for row in range(len(batch)))
    return as_keys(map(bytes.fromhex, hashes))


def untraced_keys(rows: Rows) -> Keys:
    """Return the rows' keys apart from the files that they read, which an edit leaves the same."""
    keys = rows.table.bases[rows.node.input_basis][rows.positions]
    return column_keys(keys, rows.node.work.keyed_by, rows.labels, rows.epochs)


def ledger_of(store: Store, node: Node) -> Ledger:
    return Ledger(store, cast(str, node.answers_key))


def trace_check(node: Node) -> Callable[[str], bool]:
    """Return a function that says whether the files in the text of a trace are as they were."""
    code = node.step.own_code
    assert code
    return cache(lambda text: code.surroundings.holds(from_text(text)))


def _hash(value: Any) -> list[str]:
    if isinstance(value, str | bytes):
        content = value.encode() if isinstance(value, str) else value
        return [type(value).__name__, content_key(content).hex()]
    array = np.asarray(value) if isinstance(value, np.generic) else value
    return [digest([dtype_name(array), [*array.shape]], to_array(compact(array)))]
