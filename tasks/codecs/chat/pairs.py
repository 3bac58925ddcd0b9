"""Tell a preference pair's prompt from its two answers, either of which may repeat it."""

from itertools import takewhile
from typing import Any

from tensorprep.errors import Reject
from tensorprep.tasks.codecs.chat.messages import SYSTEM_ROLES, Message, asks, text_of

_ASKERS = ("user", *SYSTEM_ROLES)


def pair_of(
    prompt: list[Message], chosen: list[Message], rejected: list[Message], *, may_be_answered: bool
) -> dict[str, Any]:
    """Return the whole prompt and the two answers without it, or raise `Reject`."""
    if chosen == rejected:
        raise Reject("its chosen and its rejected answer are the same")
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = [one for one, _ in takewhile(lambda both: both[0] == both[1], pairs)]
    if not (any(turn["role"] in _ASKERS for turn in shared) or _ends_with(prompt, shared)):
        shared = []  # such as a tool call, which is part of both answers
    chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
    if may_be_answered and prompt and not asks(prompt):
        prompt = _unanswered(prompt, [chosen, rejected], shared)
    if not (prompt := _merged(prompt, shared)):
        raise Reject("it has no prompt, and its chosen and rejected answers start with none")
    if any(answer[0]["role"] in _ASKERS for answer in (chosen, rejected)):
        raise Reject("its chosen and its rejected answer have different prompts")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _unanswered(
    messages: list[Message], answers: list[list[Message]], shared: list[Message]
) -> list[Message]:
    """Return a pair's messages without their last answer, which is there for supervised tuning."""
    if lengths := [len(answer) for answer in answers if _ends_with(messages, answer)]:
        return messages[: -max(lengths)]
    if shared and _gist(shared)[-1] not in _gist(messages):  # they are its history
        return messages
    raise Reject("its messages end with an answer that is neither its chosen nor its rejected one")


def _merged(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """Join a pair's prompt and the turns that both answers start with, which may repeat it."""
    (system, prompt), (own_system, shared) = _system_apart(prompt), _system_apart(shared)
    if system and own_system and _gist(system) != _gist(own_system):
        raise Reject("its prompt and its answers have different system prompts")
    given, repeated = _gist(prompt), _gist(shared)
    before = next(at for at in range(len(given) + 1) if given[at:] == repeated[: len(given) - at])
    if before == len(prompt) and asks(prompt) and shared and shared[0]["role"] == "user":
        said = "\n".join(map(text_of, shared))  # the prompt may be a later question of these
        if not all(line.strip() in said for turn in prompt for line in text_of(turn).splitlines()):
            raise Reject("its prompt has text that the conversations in its answers lack")
        before = 0
    return (own_system or system) + prompt[:before] + shared


def _ends_with(messages: list[Message], end: list[Message]) -> bool:
    return _gist(messages[-len(end) :]) == _gist(end)


def _gist(messages: list[Message]) -> list[tuple[str, str, Any]]:
    """Return what two copies of the same turns agree in, however each was saved."""
    return [(turn["role"], text_of(turn).strip(), turn.get("tool_calls")) for turn in messages]


def _system_apart(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    system = [*takewhile(lambda turn: turn["role"] in SYSTEM_ROLES, messages)]
    return system, messages[len(system) :]
