"""Find what a model must write in a rendered conversation, under any template.

The conversation is rendered a second time, with a mark around each message's text. That tells where
the messages lie, whatever they say. An answer starts where the template's own prompt for it ends,
and runs up to the last end-of-turn token before the next message.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import count, pairwise, takewhile
from typing import Any, NamedTuple

from tensorprep.errors import Reject
from tensorprep.tasks.codecs.chat.messages import SYSTEM_ROLES, Message, called, text_of
from tensorprep.tasks.steps.chat.template import Template

_MARK = re.compile(r"zq7x(\d+)([se])x7qz")  # plain letters, which no filter escapes
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"  # a control token, whether the tokenizer has it or not
_THINKING = "think|thought|reason|analysis"
_PREFILL = re.compile(_THINKING, re.IGNORECASE)
_CLOSING_TAG = re.compile(rf"\s*(</\w*(?:{_THINKING})\w*>)", re.IGNORECASE)
_USER, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
_PROMPTS_KEPT = 256


class UnsureError(Reject):
    """The template leaves it open which part of a conversation's text is an answer."""


class Span(NamedTuple):
    start: int
    end: int


class Turns:
    """Finds the assistant's turns in the texts of one template."""

    def __init__(self, template: Template, special_tokens: Iterable[str]) -> None:
        """Raise `Reject` if the answer in a plain conversation cannot be found."""
        self._template = template
        others = (token for token in special_tokens if not re.fullmatch(_TAG, token))
        tokens = sorted(filter(str.strip, others), key=len, reverse=True)
        self._tag = re.compile("|".join([*map(re.escape, tokens), _TAG]))
        self._prompt_after = lru_cache(_PROMPTS_KEPT)(self._prompt_after_json)
        marked = [*map(_marked, template.fitted([_USER, _ANSWER] * 2), count())]
        self._asking = self._prompt(marked, 1, {})
        self._enders, plain = self._usual_enders(marked), template.fitted([_USER, _ANSWER])
        self.spans(plain, {}, template.render(plain, {}), [1])

    def spans(
        self, messages: list[Message], names: dict[str, Any], text: str, wanted: list[int]
    ) -> list[Span]:
        """Return where the answers at the `wanted` positions lie in the messages' `text`."""
        marked = [*map(_marked, messages, count())]
        bare, places = _unmarked(self._template.render(marked, names))
        if bare != text:
            raise UnsureError("the chat template rewrites the text of its turns")
        edges, spans = sorted((place, at) for (at, _), place in places.items()), []
        for at in wanted:
            if (begin := places.get((at - 1, "e"))) is None:
                raise UnsureError(f"the chat template leaves out what turn {at + 1} answers")
            start = self._start(text, begin, self._prompt(marked, at, names))
            later = (edges[n] for n in range(bisect_left(edges, (begin + 1,)), len(edges)))
            limit = next((place for place, owner in later if owner != at), len(text))
            said = places.get((at, "e"), start if "tool_calls" in marked[at] else -1)
            if not start <= said <= limit:
                raise UnsureError(f"the chat template moves or drops the text of turn {at + 1}")
            end = self._end(text, Span(said, limit), marked, at, names)
            calls = Counter(called(marked[at])).items()
            if any(text.count(name, start, end) < times for name, times in calls):
                raise UnsureError(f"the chat template leaves out a tool call of turn {at + 1}")
            spans.append(Span(start, end))
        return spans

    def _start(self, text: str, begin: int, prompt: str) -> int:
        """Return where an answer starts, given the `prompt` that would follow `begin` for it."""
        if text.startswith(prompt, begin):
            stub = _CLOSING_TAG.match(text, start := begin + len(prompt))
            return stub.start(1) if stub and prompt[-1:].isspace() else start
        # The prompt opens the model's reasoning, and the template has written this turn without.
        agreed = len(_shared_start(prompt, text[begin : begin + len(prompt)]))
        edges = [*(tag.start() for tag in self._tag.finditer(prompt)), len(prompt)]
        openings = [
            start
            for start, end in pairwise(edges)
            if 0 < start <= agreed and _PREFILL.search(prompt, start, end)
        ]
        if not openings:
            raise UnsureError("the chat template starts an answer otherwise than it asks for one")
        stub = _CLOSING_TAG.match(text, start := begin + openings[0])
        return stub.end() if stub else start

    def _end(
        self, text: str, within: Span, marked: list[Message], at: int, names: dict[str, Any]
    ) -> int:
        enders = self._enders
        if "tool_calls" in marked[at]:  # many templates end those with another token
            whole = self._template.render([*self._before(marked, at), marked[at]], names)
            enders = enders + self._closing(whole)[-1:]
        ends = [end + len(e) for e in enders if (end := text.rfind(e, *within)) >= 0]
        if not ends:
            raise UnsureError(f"the chat template gives turn {at + 1} no end-of-turn token")
        return max(ends)

    def _usual_enders(self, marked: list[Message]) -> list[str]:
        """Return the tokens that end a plain answer: the last of a text, and an earlier one."""
        last = self._closing(_after(self._template.render(marked[:2], {}), 1))
        if not last:
            raise UnsureError(
                "the chat template ends the last answer with no end-of-turn token, so a model "
                "would not learn to stop"
            )
        try:
            between = _MARK.split(_after(self._template.render(marked, {}), 1))[0]
        except Reject:  # it is for single questions
            return last[-1:]
        tags = self._tag.findall(between)
        # If it ends in another way than the last, it is taken to end as the user's turn does.
        like_the_user = _shared_start(self._tag.findall(self._asking), tags)[:1]
        earlier = _shared_start(last, tags) or like_the_user
        return [*last[-1:], *earlier[-1:]]

    def _closing(self, text: str) -> list[str]:
        """Return a text's control tokens, without the prompt that some templates always add."""
        first = self._tag.search(self._asking)
        for prompt in (self._asking, self._asking[first.end() :] if first else ""):
            if tags := text.endswith(prompt) and self._tag.findall(text.removesuffix(prompt)):
                return tags
        return self._tag.findall(text)

    def _prompt(self, marked: list[Message], at: int, names: dict[str, Any]) -> str:
        """Return what follows the message before an answer when the template asks for that one."""
        before = self._before(marked, at)
        return self._prompt_after(json.dumps([before, names]))

    def _prompt_after_json(self, given: str) -> str:
        before, names = json.loads(given)
        last = _MARK.findall(json.dumps(before[-1]))
        text = self._template.render(before, names, asks=True)
        return _MARK.sub("", _after(text, int(last[-1][0]) if last else -1))

    def _before(self, marked: list[Message], at: int) -> list[Message]:
        """Return a short stand-in for the messages before an answer, so time stays linear."""
        system = marked[:1] if marked[0]["role"] in SYSTEM_ROLES else []
        if at <= len(system):
            return system
        first = at - 1
        while first > len(system) and marked[first]["role"] == "tool":
            first -= 1
        # White space at the end of the user's text may be rendered before the prompt.
        question = {"role": "user", "content": "Hi" + _MARK.split(text_of(marked[at - 1]))[-1]}
        is_user = marked[first]["role"] == "user"
        question = question if is_user and first == at - 1 else _USER
        latest = marked[first + is_user : at]
        return [*system, _marked(self._template.fitted([question])[0], len(system)), *latest]


def _marked(message: Message, at: int) -> Message:
    """Return a message with marks inside the white space around its text, which may be trimmed."""
    if (content := message.get("content")) is None:
        return message
    if isinstance(content, list):
        parts = [_marked(message | {"content": part["text"]}, at)["content"] for part in content]
        return message | {"content": [{"type": "text", "text": text} for text in parts]}
    text, is_answer = content.strip(), message["role"] == "assistant"
    if is_answer and not text:
        return message
    # Templates look for `<think>` at the start of an answer.
    opening = "" if is_answer else f"zq7x{at}sx7qz"
    before, _, after = content.partition(text) if text else ("", "", content)
    return message | {"content": f"{before}{opening}{text}zq7x{at}ex7qz{after}"}


def _unmarked(text: str) -> tuple[str, dict[tuple[int, str], int]]:
    """Return a text without its marks, and each message's first start and last end in that."""
    pieces, places, length = _MARK.split(text), dict[tuple[int, str], int](), 0
    for piece, at, edge in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        length += len(piece)
        if edge == "e" or (int(at), edge) not in places:
            places[int(at), edge] = length
    return "".join(pieces[::3]), places


def _after(text: str, at: int) -> str:
    """Return what follows the message at a position."""
    _, mark, rest = text.rpartition(f"zq7x{at}ex7qz")
    if not mark:
        raise UnsureError("the chat template leaves out the text of a turn")
    return rest


def _shared_start(one: Iterable[str], other: Iterable[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [item for item, _ in pairs]
