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
    if not any(turn["role"] in _ASKERS for turn in shared):
        shared = []  # such as a tool call, which is part of both answers
    if may_be_answered and prompt and not asks(prompt):
        prompt = _unanswered(prompt, [chosen[-1], rejected[-1]], shared)
    if not (prompt := _merged(prompt, shared)):
        raise Reject("it has no prompt, and its chosen and rejected answers start with none")
    chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
    if any(answer[0]["role"] in _ASKERS for answer in (chosen, rejected)):
        raise Reject("its chosen and its rejected answer have different prompts")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _unanswered(
    messages: list[Message], answers: list[Message], shared: list[Message]
) -> list[Message]:
    """Return a pair's messages without their last answer, which is there for supervised tuning."""
    if text_of(messages[-1]).strip() in (text_of(answer).strip() for answer in answers):
        return messages[:-1]
    if shared and shared[-1] not in messages:  # they are its history
        return messages
    raise Reject("its messages end with an answer that is neither its chosen nor its rejected one")


def _merged(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """Join a pair's prompt and the turns that both answers start with, which may repeat it."""
    (system, prompt), (own_system, shared) = _system_apart(prompt), _system_apart(shared)
    if shared:
        starts = range(len(prompt) + 1)
        before = next(at for at in starts if prompt[at:] == shared[: len(prompt) - at])
        if before == len(prompt) and asks(prompt) and shared[0]["role"] == "user":
            # A single question only names the pair, as TRL takes it.
            if len(prompt) > 1 and prompt != shared[-len(prompt) :]:
                raise Reject("its prompt differs from the one that both its answers start with")
            before = 0
        prompt = prompt[:before]
    return (own_system or system) + prompt + shared


def _system_apart(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    system = [*takewhile(lambda turn: turn["role"] in SYSTEM_ROLES, messages)]
    return system, messages[len(system) :]
