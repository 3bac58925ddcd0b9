"""Tokenise conversations, and label the tokens of their answers."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
from tokenizers import Tokenizer

from tensorprep.errors import Reject, UsageError
from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.keys import offsets_of
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import to_tensor
from tensorprep.tasks.codecs.chat.layouts import OPTIONS, SIDES, Conversation, conversation_in
from tensorprep.tasks.codecs.chat.messages import SYSTEM_ROLES, Message, reasoning_of, text_of
from tensorprep.tasks.core.operation import RowInfo, one_output
from tensorprep.tasks.core.tokens import IGNORED, LABELS, PAIR, TOKENS
from tensorprep.tasks.steps.chat.card import DEFAULT, FOR_TOOLS, ChatCard
from tensorprep.tasks.steps.chat.encoding import Encoded, Marked, encoder_of
from tensorprep.tasks.steps.chat.template import Template, spellings
from tensorprep.tasks.steps.chat.turns import Span, Turns, UnsureError

_TELLING = 40  # so many characters show whether a text was rendered
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


class Settings(NamedTuple):
    """What a labeller needs of its step."""

    name: str
    loss: str
    max_tokens: int | None
    date: str | None
    is_dated_today: bool
    template_from: str
    has_read_conversations: bool = False  # its input is in their usual form already


class Labeller:
    """Turns a batch of conversations, or of preference pairs, into tokens and labels."""

    def __init__(self, step: Settings, tokenizer: Tokenizer, card: ChatCard) -> None:
        self._step, self._encoder, self._card = step, encoder_of(tokenizer), card
        added = tokenizer.get_added_tokens_decoder().values()
        self._special = [token.content for token in added if token.special]
        self._control = re.compile("|".join(map(re.escape, self._special)) or "(?!)")
        self._templates = {name: self._opened(source) for name, source in card.templates.items()}

    def __call__(self, batch: Batch, rows: RowInfo) -> Batch:
        rendered = dict(self._rendered_rows(batch, rows))
        texts = [text for sides in rendered.values() for text in sides.values()]
        encodings = iter(self._encoder(texts))
        made: dict[int, dict[str, Encoded]] = {}
        for row, sides in rendered.items():
            encoded = {side: next(encodings) for side in sides}
            size = max(len(tokens) for tokens, _ in encoded.values())
            if (most := self._step.max_tokens) and size > most:
                rows.reject(row, f"it has {size:,} tokens, and `max_tokens` is {most:,}")
            else:
                made[row] = encoded
        if made and self._step.is_dated_today:
            rows.notice(
                f"The chat template has written today's date into {{}}, so another day's run "
                f"computes them again. Give '{self._step.name}' `date: {self._step.date}` to "
                "keep them.",
                len(made),
            )
        return self._joined(batch, made)

    def _rendered_rows(
        self, batch: Batch, rows: RowInfo
    ) -> Iterator[tuple[int, dict[str, Marked]]]:
        """Yield the position and the texts of each row that is not rejected."""
        for row, record in enumerate(self._records(batch)):
            notices: set[str] = set()
            try:
                given = record if self._step.has_read_conversations else conversation_in(record)
                yield row, self._sides(given, notices.add)
            except Reject as reason:
                rows.reject(row, str(reason))
            for notice in sorted(notices):
                rows.notice(notice, 1)

    def _opened(self, source: str) -> tuple[Template, Turns | None]:
        step = self._step
        try:
            template = Template(source, self._card.special_tokens, step.date)
            return template, None if step.loss == "all" else Turns(template, self._special)
        except Reject as fault:
            raise UsageError(
                f"The step '{step.name}' cannot tell what a model must write under the template "
                f"of {step.template_from}: {fault}. Name another Jinja file in `template:`, or "
                "learn every token with `loss: all`."
            ) from None

    def _records(self, batch: Batch) -> list[Any]:
        values = one_output(self._step.name, batch.values)
        try:
            return [*map(json.loads, cast(list[bytes], values))]
        except (TypeError, ValueError):
            raise UsageError(
                f"The step '{self._step.name}' takes conversations, such as a list of messages for "
                "each row. Check its `input:`."
            ) from None

    def _sides(self, given: Conversation, notice: Callable[[str], None]) -> dict[str, Marked]:
        """Return a conversation's text, or the two of a pair, by the prefix of their outputs."""
        if "messages" in given:
            return {"": self._rendered(given, given["messages"], 0, notice)}
        prompt, sides = given["prompt"], {}
        for prefix, side in zip(PAIR, SIDES, strict=True):
            text, learnt = self._rendered(given, prompt + given[side], len(prompt), notice)
            # DPOTrainer's sums include the line break that some templates end with.
            end = learnt[-1].end if text[learnt[-1].end :].strip() else len(text)
            sides[prefix] = Marked(text, [*learnt[:-1], Span(learnt[-1].start, end)])
        return sides

    def _rendered(
        self,
        given: Conversation,
        messages: list[Message],
        first: int,
        notice: Callable[[str], None],
    ) -> Marked:
        """Render some messages, of which the answers from the `first` on may be learnt."""
        names = given.get(OPTIONS, {}) | {"tools": given.get("tools")}
        for_tools = names["tools"] and self._templates.get(FOR_TOOLS)
        template, turns = for_tools or self._templates[DEFAULT]
        wanted = self._answers(messages, first) if turns else []
        faults: list[Reject] = []
        for spelled in spellings(template.fitted(messages)):
            try:
                text = template.render(spelled, names)
                learnt = (
                    turns.spans(spelled, names, text, wanted) if turns else [Span(0, len(text))]
                )
            except Reject as fault:
                faults.append(fault)
                continue
            self._check_text(text, messages, names["tools"] or [], notice)
            return Marked(text, learnt)
        raise next((fault for fault in faults if isinstance(fault, UnsureError)), faults[0])

    def _answers(self, messages: list[Message], first: int) -> list[int]:
        answers = [
            at
            for at, message in enumerate(messages)
            if at >= max(first, 1)  # a greeting that opens the text answers nothing
            and message["role"] == "assistant"
            and message.get("weight") != 0
        ]
        if not answers:
            raise Reject("it has no answer to learn")
        return answers[-1:] if self._step.loss == "last" else answers

    def _check_text(
        self, text: str, messages: list[Message], tools: list[Any], notice: Callable[[str], None]
    ) -> None:
        """Tell of what the template has left out, and of control tokens in what people wrote."""
        if not text.isascii() and _HALF_A_CHARACTER.search(text):
            raise Reject("it has half of a character, such as a cut emoji")
        written = (message.get("function_calls") for message in messages)  # as OLMo has them
        if not all(_is_shown(calls, text) for calls in written if isinstance(calls, str)):
            raise Reject("the chat template leaves out its function_calls")
        system = [text_of(message) for message in messages if message["role"] in SYSTEM_ROLES]
        inline = text_of(messages[-1]).rpartition("</think>")[0]
        expected = {
            "system prompt": system,
            "tools": [tool["function"]["name"] for tool in tools],
            "reasoning": [reasoning_of(messages[-1]), inline.rpartition("<think>")[2]],
            "text beside a tool call": [
                text_of(m).rpartition("</think>")[2] for m in messages if "tool_calls" in m
            ],
        }
        for what, parts in expected.items():
            if not all(_is_shown(part, text) for part in parts):
                notice(f"The chat template of '{self._step.name}' leaves out the {what} of {{}}.")
        if any(map(self._control.search, map(text_of, messages))):
            if self._card.escapes_control_tokens:
                raise Reject("a turn spells a control token, which this tokenizer has to escape")
            notice(
                f"In {{}}, a turn spells one of the control tokens, and '{self._step.name}' gives "
                "that token for it, as apply_chat_template does."
            )

    def _joined(self, batch: Batch, made: dict[int, dict[str, Encoded]]) -> Batch:
        if not made:
            return Batch([])
        sides, *others = {tuple(row) for row in made.values()}
        if others:
            raise UsageError(
                f"The step '{self._step.name}' gets both single conversations and preference "
                "pairs. Make a dataset of each kind."
            )
        values: dict[str, Values] = {}
        for side in sides:
            of_side = [row[side] for row in made.values()]
            values[side + TOKENS], values[side + LABELS] = _labelled(of_side)
        return Batch(values, None if batch.targets is None else batch.targets[[*made]])


def _is_shown(part: str, text: str) -> bool:
    """Return whether a text has a part's start or end. Templates may take a switch out of it."""
    part = part.strip()
    return any(end in text for end in (part[:_TELLING], part[-_TELLING:]))


def _labelled(rows: list[Encoded]) -> tuple[Ragged, Ragged]:
    """Return the tokens and the labels of some rows."""
    lengths = np.array([len(row.tokens) for row in rows])
    tokens = np.fromiter(chain.from_iterable(row.tokens for row in rows), np.int64, lengths.sum())
    labels = np.full_like(tokens, IGNORED)
    for row, offset in zip(rows, offsets_of(lengths).tolist(), strict=False):
        for start, end in row.learnt:
            labels[offset + start : offset + end] = tokens[offset + start : offset + end]
    return Ragged(to_tensor(tokens), lengths[:, None]), Ragged(to_tensor(labels), lengths[:, None])
