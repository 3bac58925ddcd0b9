"""Bring the turns of a conversation into the form that transformers' chat templates take."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from tensorprep.errors import Reject

Message: TypeAlias = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
REASONING = ("reasoning_content", "thinking", "reasoning")  # the keys that may hold it
_ROLES = {role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool")}
_ROLES |= dict.fromkeys(("human", "prompter"), "user")
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "ipython", "tool_response"), "tool")
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's; the turn's text is the call
_WEIGHTS = ("weight", "train", "loss")  # 0 or false keeps a turn from being learnt
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")


def parsed(value: Any) -> Any:
    """Return the list or dict that a text spells as JSON or as pandas does, or else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _from_repr):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _from_repr(text: str) -> Any:
    return ast.literal_eval(text.replace("}\n {", "}, {"))  # NumPy writes no commas


def is_turn(value: Any) -> bool:
    """Return whether a value is a dict that says who speaks."""
    return isinstance(value, Mapping) and any(str(k).lower() in ("role", "from") for k in value)


def messages_of(turns: list[Any], where: str) -> list[Message]:
    """Return the turns as messages. `where` names their column, for the cause of a rejection."""
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        try:
            message = _message(turn)
        except Reject as fault:
            raise Reject(f"turn {number} of its {where} {fault}") from None
        last = messages[-1] if messages else {}
        is_bare_call = message.keys() - {"weight"} == {"role", "tool_calls"}
        is_alike = all(message.get(key) == last.get(key) for key in ("role", "weight"))
        if is_bare_call and is_alike:
            # Some layouts give each call a turn of its own, though the model writes them in one.
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
        elif message["role"] not in SYSTEM_ROLES or message["content"]:
            messages.append(message)
    return messages


def tools_of(given: Any) -> list[dict[str, Any]]:
    """Return the JSON schema of each tool, under the key `function`."""
    tools = [*map(parsed, _as_list(parsed(given)))]
    functions = [t.get("function", t) if isinstance(t, Mapping) else None for t in tools]
    if not all(isinstance(f, Mapping) and isinstance(f.get("name"), str) for f in functions):
        raise Reject("its tools are no list of JSON schemas, each with a name")
    return [
        dict(tool)
        if "function" in tool
        else {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        for tool in tools
    ]


def text_of(message: Message) -> str:
    """Return all that a message says in its content."""
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def asks(messages: list[Message]) -> bool:
    """Return whether the messages end where an answer is due."""
    return bool(messages) and messages[-1]["role"] != "assistant"


def called(message: Message) -> list[str]:
    """Return the name of the tool in each of a message's calls."""
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


def reasoning_of(message: Message) -> str:
    return next((str(message[key]) for key in REASONING if message.get(key)), "")


def _message(turn: Any) -> Message:
    if type(turn) is dict and len(turn) == 2 and turn.get("role") in ("user", "assistant"):
        content = turn.get("content")  # most turns are so plain, and a file may have millions
        if type(content) is str and content and not content.isspace():
            return {"role": turn["role"], "content": content}
    if not is_turn(turn):
        raise Reject("has no role")
    rest = {str(key).lower(): value for key, value in turn.items() if value is not None}
    speaker = str(rest.pop("role", None) or rest.pop("from", "")).strip().lower()
    content = next((rest.pop(key) for key in ("content", "value", "text") if key in rest), None)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if speaker in _CALLING_ROLES:
        speaker, content, calls = "assistant", None, content
    if speaker not in _ROLES:
        raise Reject(f"has the role '{speaker[:40]}', and not system, user, assistant or tool")
    message: Message = {"role": _ROLES[speaker]}
    if isinstance(content, list) and content and all(map(_is_part, content)):
        message |= _typed(content)
    elif content is not None:
        message["content"] = _as_text(content, is_result=message["role"] == "tool")
    if calls and (calls := _as_list(parsed(calls))):
        message["tool_calls"] = [*map(_call, calls)]
    elif "content" not in message:
        raise Reject("has no content")
    elif message["role"] == "assistant" and not text_of(message).strip():
        raise Reject("is an empty answer")
    if {str(rest.pop(key, 1)).lower() for key in _WEIGHTS} & {"0", "0.0", "false"}:
        message["weight"] = 0
    return message | rest


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and "type" in value


def _typed(parts: list[Any]) -> Message:
    """Return typed content, with any reasoning moved to where templates look for it."""
    content, thoughts = [], []
    for part in parts:
        kind, text = part["type"], part.get("text")
        if kind in _REASONING_PARTS:
            thoughts.append(_as_text(part.get(kind) or text or ""))
        elif kind in _TEXT_PARTS:
            content.append({"type": "text", "text": _as_text(text)})
        else:
            content.append({key: value for key, value in part.items() if value is not None})
    return {"content": content} | ({REASONING[0]: "".join(thoughts)} if thoughts else {})


def _as_text(content: Any, *, is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    if is_result or isinstance(content, int | float):
        return json.dumps(content, ensure_ascii=False, default=str)
    raise Reject("has content that is neither a text nor a list of typed parts")


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise Reject("has a tool call that is no JSON object with a name")
    # OpenAI's files have them as a text, which most templates would quote a second time.
    arguments = parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, Mapping):
        raise Reject(f"calls {function['name'][:40]} with arguments that are no JSON object")
    named = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": dict(arguments)}
    return named | {"type": "function", "function": function}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
