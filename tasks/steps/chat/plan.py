"""Key a chat step by its tokenizer and its template."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import Operation
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import quoted
from tensorprep.tasks.core.step import Needs, Scope, Step, detail
from tensorprep.tasks.core.tokens import LABELS, TOKENS
from tensorprep.tasks.steps.chat.card import DEFAULT, ChatCard
from tensorprep.tasks.steps.text.tokenizer import TokenizerCard, TokenizerSpec

_EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CLOCK = "strftime_now"  # through which a template reads the date
_ROWS_IN_A_TASK = 2**14
_ROWS_AT_ONCE = 128  # the objects of many more would set off full garbage collections


class ChatSpec(TokenizerSpec):
    template: Path | None = Field(None, description="A Jinja file, in place of the model's own.")
    loss: Literal["assistant", "last", "all"] = Field("assistant", description="What is learnt.")
    max_tokens: PositiveInt | None = Field(None, description="Longer rows are rejected.")
    date: datetime.date | None = Field(None, description="For a template that writes the date.")


class Chat(Step):
    kind = "chat"
    spec = ChatSpec
    kind_version = 2

    tokenizer: str  # the card's digest
    templates: str  # the digest of their texts
    loss: str
    max_tokens: int | None
    date: str | None  # if a template writes it
    is_dated_today: bool = detail(False)
    has_read_conversations: bool = detail(False)  # its input comes straight from the source
    card: dict[str, Any] = detail(stored_as="tokenizer")
    chat_card: dict[str, Any] = detail()
    template_from: str = detail()  # a file or a model, for messages

    @classmethod
    def from_spec(cls, name: str, spec: ChatSpec, scope: Scope) -> Self:
        card = TokenizerCard.named_by(name, spec, scope, _EXAMPLE)
        chat = ChatCard.of(card, scope.index)
        if spec.template:
            if not (path := scope.folder / spec.template.expanduser()).is_file():
                raise UsageError(f"The template {path} of '{name}' is no file. Check the path.")
            chat = chat._replace(templates={DEFAULT: read_text(str(path), None)[0]})
        if DEFAULT not in chat.templates:
            raise UsageError(
                f"{card.name} has no chat template. Choose an instruction-tuned `model:` for "
                f"'{name}', or name a Jinja file in `template:`."
            )
        is_dated = any(_CLOCK in template for template in chat.templates.values())
        return cls(
            name=name,
            tokenizer=card.digest,
            templates=digest(chat.templates),
            date=(spec.date or datetime.date.today()).isoformat() if is_dated else None,
            is_dated_today=is_dated and not spec.date,
            has_read_conversations=scope.codec.model_step == cls.kind
            and not scope.is_below_own_code,
            card=asdict(card),
            chat_card=chat._asdict(),
            template_from=str(spec.template or card.name),
            **spec.model_dump(include={"loss", "max_tokens"}),
        )

    @classmethod
    def template(cls, field: Form, model: str | None) -> list[str]:
        return ["chat:", f"  model: {quoted(model or _EXAMPLE)}", "  # max_tokens: 2048"]

    def settle(self, wishes: Wishes) -> Self:
        if self.given.dtype and self.given.content != "record":
            raise UsageError(
                f"The step '{self.name}' takes conversations, and '{self.references[0]}' gives "
                f"{self.given}. If they lie in columns with other titles, name those in the "
                "source, as in `fields: {chat: {column: [question, answer], as: chat}}`. For plain "
                "texts, use `tokenise`."
            )
        return self

    @property
    def form(self) -> Form:
        return Form(listed=True, typical_bytes=2 * self.given.typical_bytes)

    @property
    def needs(self) -> Needs:
        return Needs(rejects=True, task_rows=_ROWS_IN_A_TASK, parallel_from=_ROWS_IN_A_TASK // 2)

    @property
    def tokenizer_card(self) -> dict[str, Any]:
        return self.card

    def open(self, device: Device, state: State | None) -> Operation:
        from tensorprep.tasks.steps.chat.run import Labeller, Settings

        card, chat = TokenizerCard(**self.card), ChatCard(**self.chat_card)
        settings = Settings(*(getattr(self, name) for name in Settings._fields))
        return Operation(Labeller(settings, card.open(), chat), most_rows=_ROWS_AT_ONCE)

    def in_words(self, output: str, value_of: Callable[[str], Any]) -> str | None:
        from tensorprep.tasks.steps.chat.marking import marked_text

        if not output.endswith(LABELS):
            return None
        tokens = value_of(output.removesuffix(LABELS) + TOKENS).tolist()
        return marked_text(TokenizerCard(**self.card).open(), tokens, value_of(output).tolist())
