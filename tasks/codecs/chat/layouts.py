"""Read a conversation from any of the layouts that people save one in.

A conversation is `{"messages": [...]}`, and a preference pair is `{"prompt": [...], "chosen":
[...], "rejected": [...]}`. Either may have `tools` and `chat_template_kwargs` too.
"""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any, TypeAlias

from tensorprep.errors import Reject
from tensorprep.tasks.codecs.chat.messages import (
    SYSTEM_ROLES,
    Message,
    asks,
    is_turn,
    messages_of,
    parsed,
    text_of,
    tools_of,
)
from tensorprep.tasks.codecs.chat.pairs import pair_of

Conversation: TypeAlias = dict[str, Any]

SIDES = ("chosen", "rejected")
OPTIONS = "chat_template_kwargs"
_ASKING = ("instruction", "question", "input", "context")  # all that a row has make its prompt
# The titles that each part goes by, with the usual one first.
_TITLES = {
    "messages": ("messages", "conversations", "conversation"),
    "completion": ("completion", "output", "response"),
    "chosen": ("chosen", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response"),
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
} | {part: (part,) for part in ("prompt", *_ASKING, "history", OPTIONS)}
TITLES = tuple(dict.fromkeys(title for titles in _TITLES.values() for title in titles))
BESIDE = ("system", "tools", OPTIONS)  # what any layout may have too
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):(?: |$)")  # in Anthropic's transcripts
_TRANSCRIPT = re.compile(r"\s*Human: .*\n\nAssistant:", re.DOTALL)
_START_OF_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def parts_among(titles: Container[str], lists: Container[str]) -> dict[str, str]:
    """Return the title of each part of a conversation, or {} if these titles hold none.

    `lists` are the titles whose values are turns, and not texts.
    """
    found = titles_of(titles, _TITLES)
    answers = SIDES if all(side in found for side in SIDES) else ("completion",)
    has_prompt = found.keys() & {"prompt", *_ASKING[:3]}
    if found.get("messages", "") in lists:
        wanted = ["messages", *answers]
    elif answers == SIDES or ("completion" in found and has_prompt):
        wanted = ["history", "prompt", *_ASKING, *answers]
    else:
        return {}
    return {part: found[part] for part in (*wanted, *BESIDE) if part in found}


def titles_of(titles: Container[str], parts: Iterable[str]) -> dict[str, str]:
    """Return the title that each of some parts has among these, if it has any."""
    return {part: t for part in parts for t in reversed(_TITLES[part]) if t in titles}


def turns_in(value: Any) -> list[Any] | None:
    """Return the turns that a value is or spells, or None if it is a plain text or the like."""
    if isinstance(value, list) or value is None:
        return value
    turns = [value] if is_turn(value) else parsed(value)
    return turns if isinstance(turns, list) and any(map(is_turn, turns)) else None


def conversation_in(record: Any) -> Conversation:
    """Return the conversation in a list of turns or in a dict of any layout, or raise `Reject`."""
    if not isinstance(record, Mapping):
        return conversation_of({"messages": record})
    named = {str(key).lower(): value for key, value in record.items() if value is not None}
    lists = {title for title in _TITLES["messages"] if turns_in(named.get(title)) is not None}
    if not (parts := parts_among(named, lists)):
        raise Reject("it has neither messages, nor a prompt and its completion, nor a pair")
    return conversation_of({part: named[title] for part, title in parts.items()})


def conversation_of(parts: Mapping[str, Any]) -> Conversation:
    """Return the conversation that has these parts, or raise `Reject`."""
    if isinstance(request := parts.get("input"), Mapping) and "messages" in request:  # OpenAI's
        parts = {part: parts[part] for part in parts if part != "input"} | dict(request)
    history, prompt = _history(parts.get("history")), _prompt(parts)
    if "chosen" in parts:
        sides = [_turns(parts, side, "assistant") for side in SIDES]
        found = pair_of(history + prompt, *sides, may_be_answered="messages" in parts)
        found["prompt"] = _with_system(found["prompt"], parts)
    elif "messages" in parts and not (_is_filled(parts.get("completion")) and asks(prompt)):
        if not prompt:
            raise Reject("it has no messages")
        found = {"messages": _with_system(prompt, parts)}
    else:
        given = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
        answer = _turns(parts, "completion", "assistant")
        found = {"messages": _with_system(history + given + answer, parts)}
    if tools := _is_filled(parts.get("tools")) and tools_of(parts["tools"]):
        found["tools"] = tools
    if _is_filled(parts.get(OPTIONS)):
        if not isinstance(options := parsed(parts[OPTIONS]), Mapping):
            raise Reject(f"its {OPTIONS} are no JSON object")
        found[OPTIONS] = dict(options)
    return found


def _prompt(parts: Mapping[str, Any]) -> list[Message]:
    """Return the messages before any completion."""
    if "messages" in parts:
        if (given := turns_in(parts["messages"])) is None and _is_filled(parts["messages"]):
            raise Reject("its messages are no list of turns, each with a role and content")
        return messages_of(given or [], "messages")
    filled = [part for part in ("prompt", *_ASKING) if _is_filled(parts.get(part))]
    spoken = [part for part in filled if _has_turns(parts[part], part)]
    turns: list[Message] = []
    for part in reversed(spoken):  # a context comes before the prompt, unless that repeats it
        later = _turns(parts, part, "user")
        turns = later if later[: len(turns)] == turns else turns + later
    texts = [_passages(parts[part], part) for part in filled if part not in spoken]
    if turns:
        said = "\n".join(map(text_of, turns))
        return _with_question(turns, "\n\n".join(_not_in(said, texts)))
    if "prompt" in filled:
        texts = [texts[0], *_not_in(texts[0], texts[1:])]
    if not texts and "chosen" in parts:  # then both answers start with it
        return []
    return _turns({"prompt": "\n\n".join(texts)}, "prompt", "user")


def _not_in(prompt: str, texts: list[str]) -> list[str]:
    """Return the texts that a prompt is not made of. It may have a single word by chance."""
    has_all = len(texts) > 1 and all(text in prompt for text in texts)
    return [] if has_all else [t for t in texts if t not in prompt or len(t.split()) < 2]


def _has_turns(value: Any, part: str) -> bool:
    if isinstance(value, str):
        return _is_transcript(value, part) or _is_broken_list(value)
    return any(map(is_turn, turns_in(value) or ()))


def _is_transcript(text: str, part: str) -> bool:
    return part in ("prompt", *SIDES) and bool(_TRANSCRIPT.match(text))


def _is_broken_list(text: str) -> bool:
    return bool(_START_OF_TURNS.match(text)) and parsed(text) is text


def _passages(value: Any, part: str) -> str:
    """Return a text or a number as it is, and a list of texts joined by blank lines."""
    if isinstance(value, str | int | float):
        return str(value)
    if not (isinstance(value, list) and all(isinstance(passage, str) for passage in value)):
        raise Reject(f"its {part} is neither a text, nor a list of texts or of turns")
    return "\n\n".join(value)


def _with_question(turns: list[Message], text: str) -> list[Message]:
    """Add a text to the user's last turn, or as a new turn if another speaker's ends them."""
    if not text:
        return turns
    if (last := turns[-1])["role"] == "user" and isinstance(last["content"], str):
        return [*turns[:-1], last | {"content": f"{last['content']}\n\n{text}"}]
    return [*turns, {"role": "user", "content": text}]


def _history(given: Any) -> list[Message]:
    rounds = parsed(given) if _is_filled(given) else []
    if isinstance(rounds, list) and all(map(is_turn, rounds)):
        return messages_of(rounds, "history")
    if not (isinstance(rounds, list) and all(isinstance(r, list) and len(r) == 2 for r in rounds)):
        raise Reject("its history is no list of prompts with their answers")
    roles = ("user", "assistant")
    turns = [{"role": roles[at], "content": both[at]} for both in rounds for at in (0, 1)]
    return messages_of(turns, "history")


def _turns(parts: Mapping[str, Any], part: str, role: str) -> list[Message]:
    """Return the messages of one part. A plain text is one message with that role."""
    if not _is_filled(value := parts.get(part)):
        raise Reject(f"its {part} is empty")
    turns = None if isinstance(value, str) else turns_in(value)
    if isinstance(value, str) and _is_broken_list(value):
        raise Reject(f"its {part} starts as a list of turns, but is cut or is no JSON")
    if isinstance(value, str) and _is_transcript(value, part):
        asking = "\n\nAssistant:" if part == "prompt" else ""
        _, *said = _SPEAKER.split(value.rstrip().removesuffix(asking))
        pairs = zip(said[::2], said[1::2], strict=True)
        turns = [{"role": speaker, "content": text} for speaker, text in pairs]
    return messages_of(turns or [{"role": role, "content": value}], part)


def _with_system(messages: list[Message], parts: Mapping[str, Any]) -> list[Message]:
    if not _is_filled(parts.get("system")):
        return messages
    system = _turns(parts, "system", "system")
    if messages[0]["role"] in SYSTEM_ROLES and messages[0]["content"] != system[0]["content"]:
        raise Reject("it has a system turn, and another system prompt beside its messages")
    return messages if messages[0]["role"] in SYSTEM_ROLES else system + messages


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})
