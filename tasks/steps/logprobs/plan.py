"""Find the model of a logprobs step, and key the step by its weights."""

from __future__ import annotations

import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt

from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.card import Card, Wishes
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import Operation
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.step import Needs, Scope, Step, detail, transient
from tensorprep.tasks.core.tokens import LABELS, not_tokens
from tensorprep.tasks.models.files import folder_digest, model_files
from tensorprep.tasks.steps.text.tokenizer import TokenizerCard, TokenizerSpec

_SPACE = "language models"
_loading = threading.Lock()
_ROWS_AT_ONCE = 4  # each is a pass of its own, so this only says how soon they reach the disk
_models: dict[tuple[str, str, Device], Any] = {}  # only the one in use


class LogprobsSpec(TokenizerSpec):
    top_k: PositiveInt | None = Field(None, description="Keep so many of each token's likeliest.")
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"


class Logprobs(Step):
    kind = "logprobs"
    spec = LogprobsSpec

    weights: str  # the card's digest
    precision: str
    top_k: int | None
    own_tokenizer: dict[str, Any] = detail()
    card: Card = transient()

    @classmethod
    def from_spec(cls, name: str, spec: LogprobsSpec, scope: Scope) -> Self:
        tokenizer = TokenizerCard.named_by(name, spec, scope, "the model that training starts from")
        card, given = _card(tokenizer, scope), spec.model_dump(include={"precision", "top_k"})
        return cls(
            name=name, weights=card.digest, card=card, own_tokenizer=asdict(tokenizer), **given
        )

    @classmethod
    def from_record(cls, record: StepRecord, **transients: Any) -> Self:
        return super().from_record(record, card=Card(**record.model), **transients)

    def settle(self, wishes: Wishes) -> Self:
        if self.given.dtype not in (None, "int64") or (self.inputs[0][1] or "").endswith(LABELS):
            raise not_tokens(self.name)
        return self

    @property
    def form(self) -> Form:
        return Form(listed=bool(self.top_k))

    @property
    def needs(self) -> Needs:
        is_low = self.precision != "fp32"
        return Needs(model=self.card, accelerator=True, rejects=True, low_precision=is_low)

    def open(self, device: Device, state: State | None) -> Operation:
        from tensorprep.tasks.steps.logprobs.run import Scorer, language_model, require_same_tokens

        if above := self.above[0].tokenizer_card:
            require_same_tokens(
                self.name, TokenizerCard(**above), TokenizerCard(**self.own_tokenizer)
            )
        with _loading:
            if (model := _models.get(which := (self.weights, self.precision, device))) is None:
                _models.clear()
                model = _models[which] = language_model(self.card, self.precision, device)
        scorer = Scorer(self.name, model, self.top_k, device)
        return Operation(scorer, _ROWS_AT_ONCE, threadsafe=False)

    def release(self) -> None:
        """Free the model, since training may follow in this process."""
        _models.clear()


def _card(tokenizer: TokenizerCard, scope: Scope) -> Card:
    """Return the card of the model that has this tokenizer, at the same commit."""
    request = digest([tokenizer.name, tokenizer.commit])
    if tokenizer.commit and (known := scope.index.get(_SPACE, request)):
        return Card(**known)
    folder = Path(tokenizer.name)
    if tokenizer.commit:
        from tensorprep.tasks.models.hub import hub_folder

        folder = hub_folder(tokenizer.name, tokenizer.commit)
    files = model_files(folder, weights=True, text=False)
    found = folder_digest(folder, files, scope.index)
    card = Card(tokenizer.name, "transformers", found, commit=tokenizer.commit, files=files)
    if tokenizer.commit:
        scope.index.put(_SPACE, {request: asdict(card)})
    return card
