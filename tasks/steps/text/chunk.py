"""The chunk step: a text is cut into pieces that a model can read, which become its children."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from tensorprep.storage.format.state import State
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import TEXT, Form, require_no_records
from tensorprep.tasks.core.operation import Operation, RowInfo, as_texts
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.step import Needs, Scope, Step, detail, transient
from tensorprep.tasks.models.card import DEFAULT_TEXT_MODEL, TEXT_LIBRARY
from tensorprep.tasks.steps.text.tokenizer import TokenizerCard, TokenizerSpec

if TYPE_CHECKING:
    from tensorprep.storage.batch import Batch
    from tensorprep.tasks.steps.text.cutting import Cutter

_FORMER_SENTENCE_END = re.compile(r"[.!?…][\"'’”)\]]*\s+(?![a-z])|[。！？]\s*")  # noqa: RUF001


class ChunkSpec(TokenizerSpec):
    tokens: int = Field(256, ge=8, description="At most, with the tokenizer's special ones.")
    overlap: NonNegativeInt = Field(0, description="How many of those repeat the text before.")

    @model_validator(mode="after")
    def _room_for_more(self) -> Self:
        if 2 * self.overlap > self.tokens:
            raise ValueError(f"overlap may be half of tokens at most, which is {self.tokens // 2}")
        return self


class Chunk(Step):
    kind = "chunk"
    spec = ChunkSpec

    tokens: int
    overlap: int
    tokenizer: str = ""  # the card's digest
    card: dict[str, Any] = detail(stored_as="tokenizer")
    find: Callable[[str | Path, str | None], TokenizerCard] | None = transient()

    @classmethod
    def from_spec(cls, name: str, spec: ChunkSpec, scope: Scope) -> Self:
        find = partial(TokenizerCard.of, folder=scope.folder, index=scope.index)
        step = cls(name=name, tokens=spec.tokens, overlap=spec.overlap, find=find)
        return step._with(find(spec.model, spec.revision)) if spec.model else step

    def settle(self, wishes: Wishes) -> Self:
        """Without a `model`, take the tokenizer of the text model below, or of the default one."""
        require_no_records(self.name, self.input_forms)
        self.require_text()
        if self.tokenizer or not self.find:
            return self
        below = [(c.name, c.commit) for c in wishes.models.values() if c.library == TEXT_LIBRARY]
        return self._with(self.find(*below[0]) if below else self.find(DEFAULT_TEXT_MODEL, None))

    @property
    def form(self) -> Form:
        return Form(TEXT, [])

    @property
    def needs(self) -> Needs:
        return Needs(rows="expand")

    def correction(self) -> Callable[[Batch], bool]:
        """Return a test for texts that an early release cut at other sentence marks."""

        def is_cut_otherwise(batch: Batch) -> bool:
            cutter, texts = self._cutter(), as_texts(self.name, batch.values)
            return any(
                cutter(t) != cutter(t, _FORMER_SENTENCE_END) for t in texts if not t.isascii()
            )

        return is_cut_otherwise

    def open(self, device: Device, state: State | None) -> Operation:
        cutter = self._cutter()

        def chunk(batch: Batch, rows: RowInfo) -> Batch:
            each = [cutter(text) for text in as_texts(self.name, batch.values)]
            return batch.expanded([piece for pieces in each for piece in pieces], [*map(len, each)])

        return Operation(chunk)

    def _cutter(self) -> Cutter:
        from tensorprep.tasks.steps.text.cutting import Cutter

        tokenizer = TokenizerCard(**self.card).open()
        return Cutter(self.name, tokenizer, self.tokens, self.overlap)

    def _with(self, card: TokenizerCard) -> Self:
        return replace(self, tokenizer=card.digest, card=asdict(card), find=None)
