"""The step that stores each text's MinHash signature for `dedupe`, so that it is made only once."""

from __future__ import annotations

from itertools import filterfalse
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tensorprep.storage.format.state import State
from tensorprep.storage.keys import prefixes, scramble, text_keys
from tensorprep.tasks.codecs.chat.messages import REASONING, SYSTEM_ROLES
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Needs, Scope, Step, detail

if TYPE_CHECKING:
    from tensorprep.storage.batch import Batch, Nested
    from tensorprep.tasks.steps.text.words import Runs

SLOTS = 128  # of one byte each
_WORDS = 5
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_SAID = {"content", "tool_calls", "function_calls", "functions", *REASONING}


class MinHash(Step):
    kind = "minhash"
    spec = StepSpec
    kind_version = 2
    has_column = False
    takes_arrays = True

    serves: str = detail()  # the name of its dedupe step

    @classmethod
    def from_spec(cls, name: str, spec: Any, scope: Scope) -> Self:
        raise NotImplementedError  # only `dedupe` makes one

    def settle(self, wishes: Wishes) -> Self:
        from tensorprep.tasks.steps.text.words import require_words

        require_words(self.serves, self.given)
        return self

    @property
    def form(self) -> Form:
        return Form("uint8", [SLOTS])

    @property
    def needs(self) -> Needs:
        return Needs(task_rows=None)

    def open(self, device: Device, state: State | None) -> Operation:
        from rensa import RMinHash

        from tensorprep.storage.batch import Batch

        def sign(batch: Batch, rows: RowInfo) -> Batch:
            hashes, offsets = shingles_of(self.serves, batch.values)
            made = RMinHash.digest_matrix_from_flat_token_hashes(
                hashes, offsets.astype(np.uint64), SLOTS, 0
            )
            return Batch(scramble(np.array(made.to_rows(), np.uint64), "slot").astype(np.uint8))

        return Operation(sign)


def shingles_of(step: str, values: Nested) -> Runs:
    """Return the hashes of each row's word 5-grams. A shorter text is one of them as a whole.

    A conversation's system prompt and tools give none, since a long one would make all rows that
    share it alike. They change all of its hashes instead, so that copies have to agree in them.
    """
    from tensorprep.tasks.steps.text.words import rows_in, runs_of, text_in, words_of

    texts, settings = [], []
    for row in rows_in(step, values):
        said, setting = _apart(row)
        words = words_of(text_in(said)) or [ascii(said)]
        texts.append(words + [""] * (_WORDS - len(words)))
        settings.append(" ".join(words_of(text_in(setting))))
    runs = runs_of(texts, _WORDS)
    salts = prefixes(text_keys(settings)).repeat(np.diff(runs.offsets))
    return runs._replace(hashes=runs.hashes ^ salts)


def _apart(row: Any) -> tuple[Any, list[Any]]:
    """Return a row without any system prompt and tools, and then those."""
    if isinstance(row, list):
        return [*map(_said, filterfalse(_is_system, row))], [*map(_said, filter(_is_system, row))]
    if not isinstance(row, dict):
        return row, []
    said, setting = {}, [row.get("tools", [])]
    for key in (key for key in row if key != "tools"):
        said[key], system = _apart(row[key])
        setting += system
    return said, setting


def _said(item: Any) -> Any:
    """Return what a turn says, without such keys as its time or its address."""
    if isinstance(item, dict) and item.get("role") in _ROLES and item.keys() & _SAID:
        return [value for key, value in item.items() if key in _SAID]
    return item


def _is_system(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") in SYSTEM_ROLES
