"""Render conversations with a chat template, as transformers' `apply_chat_template` does."""

import json
from contextlib import suppress
from datetime import date
from typing import Any

from jinja2 import TemplateSyntaxError

from tensorprep.errors import Reject
from tensorprep.tasks.codecs.chat.messages import REASONING, Message, reasoning_of, text_of

_PROBE = "A question"


class Template:
    """A chat template in transformers' sandbox, with the form of content that it takes."""

    def __init__(self, source: str, special_tokens: dict[str, Any], day: str | None) -> None:
        # Its public caller takes no function, and so could not fix the date.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            self._compiled = _compile_jinja_template(source)
        except TemplateSyntaxError as error:
            raise Reject(f"line {error.lineno} is no valid Jinja ({error.message})") from None
        self._names = special_tokens | {"documents": None, "tools": None}
        if day:
            self._names["strftime_now"] = date.fromisoformat(day).strftime
        self._takes_texts = self._shows(_PROBE)
        self._takes_parts = self._shows([{"type": "text", "text": _PROBE}])

    def render(self, messages: list[Message], names: dict[str, Any], *, asks: bool = False) -> str:
        """Return the text of some messages, and if it `asks` the prompt for the next answer."""
        given = self._names | names | {"messages": messages, "add_generation_prompt": asks}
        try:
            return str(self._compiled.render(given))
        except Exception as error:  # a template may fail in any of Python's ways
            raise Reject(f"the chat template fails on it ({str(error).strip()[:200]})") from None

    def fitted(self, messages: list[Message]) -> list[Message]:
        """Return the messages with their content and their reasoning as the template takes them."""
        return [*map(self._fitted, messages)]

    def _fitted(self, message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, list):
            for kind in (part["type"] for part in content if part["type"] != "text"):
                raise Reject(f"it has content of the type '{kind}', and only text has tokens")
            if not self._takes_parts:
                message = message | {"content": text_of(message)}
        elif content is not None and self._takes_parts and not self._takes_texts:
            message = message | {"content": [{"type": "text", "text": content}]}
        if reasoning := reasoning_of(message):
            message = {REASONING[1]: reasoning} | message | {REASONING[0]: reasoning}
        return message

    def _shows(self, content: Any) -> bool:
        """Return whether such content is rendered as its text, and not as Python's repr."""
        turns = [{"role": role, "content": content} for role in ("user", "assistant")]
        with suppress(Reject):
            text = self.render(turns, {})
            return text.count(_PROBE) >= len(turns) and f"'{_PROBE}'" not in text.replace('"', "'")
        return False


def spellings(messages: list[Message]) -> list[list[Message]]:
    """Return the messages, and then with their tool calls as some templates need those."""
    if not any("tool_calls" in message for message in messages):
        return [messages]
    filled = [{"content": ""} | message for message in messages]
    return [messages, filled, [*map(_quoted, messages)], [*map(_quoted, filled)]]


def _quoted(message: Message) -> Message:
    def quoted(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [
        call | {"function": quoted(call["function"])} for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
