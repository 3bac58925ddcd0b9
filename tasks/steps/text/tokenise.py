"""The tokenise step: a text becomes the numbers of its tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from tensorprep.storage.format.state import State
from tensorprep.storage.keys import groups_of
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import VARIES, Form, require_no_records
from tensorprep.tasks.core.operation import Operation, RowInfo, as_texts
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.step import Needs, Scope, Step, detail
from tensorprep.tasks.steps.text.tokenizer import TokenizerCard, TokenizerSpec

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from tensorprep.storage.batch import Batch

_CHARACTERS_AT_ONCE = 2**22  # the tokenizer holds some 25 bytes for each
_LONG_TEXT = 2**20  # characters; of the text that it is at, it holds far more
_WHISPER_TOKENS = 449  # its decoder's 448 positions, and the last label


class _Frame(NamedTuple):
    """The special tokens that a tokenizer puts around each text."""

    start: list[int]
    end: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        sample = tokenizer.encode("a")
        is_added = [*map(bool, sample.special_tokens_mask), False]
        first = is_added.index(False)
        return cls(sample.ids[:first], list(compress(sample.ids[first:], is_added[first:])))

    def once(self, ids: list[int]) -> list[int]:
        """Remove the added start and end tokens from an encoded text that had them already."""
        start, end = len(self.start), len(self.end)
        text = ids[start : len(ids) - end]
        if not text:
            return ids
        before = [] if text[:start] == self.start else self.start
        return before + text + ([] if text[len(text) - end :] == self.end else self.end)


def start_tokens(card: TokenizerCard) -> list[int]:
    """Return the special tokens that a tokenizer puts before each text."""
    return _Frame.of(card.open()).start


def _ids(tokenizer: Tokenizer, frame: _Frame, texts: list[str]) -> Iterator[list[int]]:
    """Yield each text's tokens, with the special ones. A very long text is read in windows."""
    from tensorprep.tasks.steps.text.long_texts import tokens_of

    usual = iter(tokenizer.encode_batch_fast([text for text in texts if len(text) <= _LONG_TEXT]))
    for text in texts:
        if len(text) <= _LONG_TEXT:
            yield next(usual).ids
        else:
            parts = (ids.tolist() for ids, _ in tokens_of(tokenizer, text))
            yield [*chain(frame.start, chain.from_iterable(parts), frame.end)]


class TokeniseSpec(TokenizerSpec):
    language: str | None = Field(None, description="For Whisper: the one that is spoken.")
    task: Literal["transcribe", "translate"] | None = Field(None, description="For Whisper.")


class Tokenise(Step):
    kind = "tokenise"
    spec = TokeniseSpec

    tokenizer: str  # the card's digest
    prompt: dict[str, str] | None = None
    card: dict[str, Any] = detail(stored_as="tokenizer")

    @classmethod
    def from_spec(cls, name: str, spec: TokeniseSpec, scope: Scope) -> Self:
        card = TokenizerCard.named_by(name, spec, scope, "openai-community/gpt2")
        if spec.language or spec.task:
            card = card.prompted(spec.language, spec.task, scope.index)
        return cls(name=name, tokenizer=card.digest, prompt=card.prompt, card=asdict(card))

    def settle(self, wishes: Wishes) -> Self:
        require_no_records(self.name, self.input_forms)
        self.require_text()
        return self

    @property
    def form(self) -> Form:
        typical = self.given.typical_bytes  # a token takes up to 4 bytes, for about 4 of text
        return Form("int64", [VARIES], listed=True, typical_bytes=typical)

    @property
    def needs(self) -> Needs:
        return Needs(task_rows=None, rejects=bool(self.prompt))

    @property
    def tokenizer_card(self) -> dict[str, Any]:
        return self.card

    def correction(self) -> Callable[[Batch], bool]:
        """Return a test for texts that an early release gave a second BOS or EOS token."""

        def has_doubled(batch: Batch) -> bool:
            frame = _Frame.of(tokenizer := TokenizerCard(**self.card).open())
            ends = [str(tokenizer.id_to_token(token)) for token in frame.start + frame.end]
            texts = [
                text for text in as_texts(self.name, batch.values) if any(e in text for e in ends)
            ]
            return any(frame.once(e.ids) != e.ids for e in tokenizer.encode_batch_fast(texts))

        return has_doubled

    def open(self, device: Device, state: State | None) -> Operation:
        import torch

        from tensorprep.storage.batch import Batch
        from tensorprep.storage.ragged import Ragged

        tokenizer = TokenizerCard(**self.card).open()
        frame = _Frame.of(tokenizer)

        def encoded(texts: list[str]) -> Ragged:
            rows = [*map(frame.once, _ids(tokenizer, frame, texts))]
            lengths = np.fromiter(map(len, rows), np.int64)
            values = np.fromiter(chain.from_iterable(rows), np.int64, lengths.sum())
            return Ragged(torch.from_numpy(values), lengths[:, None])

        def tokenise(batch: Batch, rows: RowInfo) -> Batch:
            texts = as_texts(self.name, batch.values)
            turns = groups_of(np.cumsum([*map(len, texts)]) // _CHARACTERS_AT_ONCE)
            parts = [encoded(texts[turn[0] : turn[-1] + 1]) for turn in turns]
            made = Batch(tokens := Ragged.join(parts), batch.targets)
            if not self.prompt:
                return made
            for row in np.flatnonzero(tokens.sizes > _WHISPER_TOKENS).tolist():
                rows.reject(row, f"it has {tokens.sizes[row]:,} tokens, too many for Whisper")
            return made.take(np.flatnonzero(tokens.sizes <= _WHISPER_TOKENS))

        return Operation(tokenise)
