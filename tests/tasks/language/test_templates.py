"""Labels under each of the stock chat templates that TRL ships, against its marked twins."""

import re

import pytest

from tensorprep.errors import Reject, UsageError
from tensorprep.storage.batch import Batch
from tensorprep.tasks.codecs.records import as_json
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.steps.chat.card import ChatCard
from tensorprep.tasks.steps.chat.run import Labeller, Settings
from tests.chats import CALL, STOCK, TOOL, learnt, tokenizer, turns

TEMPLATES = sorted(path.stem for path in STOCK.glob("*.jinja") if "_training" not in path.name)
QUESTIONS, ANSWERS = ["Quince one?\n", "Quince two"], ["Apple one.", "Apple two"]
PLAIN = {"messages": turns(QUESTIONS[0], ANSWERS[0], QUESTIONS[1], ANSWERS[1])}
CASES = {
    "system": {
        "messages": turns(
            " Quince <|im_end|> ", "\nApple \n", "Quince", "Apple", system="Quince rules"
        )
    },
    "reasoning": {
        "messages": [
            t | {"reasoning": "Apple thought"} if at % 2 else t
            for at, t in enumerate(PLAIN["messages"])
        ]
    },
    "typed": {
        "messages": turns(*([{"type": "text", "text": text}] for text in ("Quince", "Apple")))
    },
    "tools": {
        "messages": [
            *turns("Quince?"),
            {"role": "assistant", "tool_calls": [CALL]},
            {
                "role": "tool",
                "content": "Quince result",
                "name": "weather",
                "tool_call_id": CALL["id"],
            },
            {"role": "assistant", "content": "Apple"},
        ],
        "tools": [TOOL],
    },
}
# Their twins take reasoning for a part of the prompt, though that prompt has none.
KNOWN_TO_DIFFER = {("laguna", "reasoning"), ("laguna_v2", "reasoning")}


def labelled(name, conversation):
    """The tokens and the labels, without a run, since there are hundreds of these."""

    def reject(row, reason):
        raise Reject(reason)

    card = ChatCard(
        {"default": (STOCK / f"{name}.jinja").read_text()}, tokenizer().special_tokens_map, False
    )
    settings = Settings("chat", "assistant", None, None, False, name)
    labeller = Labeller(settings, tokenizer().backend_tokenizer, card)
    made = labeller(
        Batch([as_json(conversation, "").encode()]), RowInfo(*[None] * 4, reject=reject)
    )
    return made.values["input_ids"].values, made.values["labels"].values


def by_transformers(name, conversation, **options):
    template = (STOCK / f"{name}.jinja").read_text()
    return tokenizer().apply_chat_template(
        conversation["messages"], tools=conversation.get("tools"), chat_template=template, **options
    )


def agrees_with_twin(name, conversation, tokens, labels):
    """None if it has no twin that gives the same tokens."""
    try:
        twin = by_transformers(f"{name}_training", conversation, return_assistant_tokens_mask=True)
    except Exception:
        return None
    if twin["input_ids"] != tokens.tolist():
        return None
    marks = zip(tokens.tolist(), labels.tolist(), twin["assistant_masks"], strict=True)
    differing = [token for token, label, mark in marks if (label != -100) != bool(mark)]
    return not tokenizer().decode(differing).strip()


def renders(name):
    try:
        return all(a in by_transformers(name, PLAIN, tokenize=False) for a in ANSWERS)
    except Exception:
        return False


@pytest.mark.slow
def test_a_plain_conversation_has_the_right_labels_or_else_the_step_stops():
    right, stopped, agreeing = [], [], []
    for name in filter(renders, TEMPLATES):
        try:
            tokens, labels = labelled(name, PLAIN)
        except UsageError as error:
            assert "no end-of-turn token" in str(error), name
            stopped.append(name)
            continue
        assert tokens.tolist() == by_transformers(name, PLAIN)["input_ids"], name
        for stretch, answer in zip(learnt(labels), ANSWERS, strict=True):
            before, _, after = stretch.partition(answer)
            assert re.fullmatch(r"(\s*<[^<>]+>)+<?\|?", after), (name, stretch)
            assert not re.search("(?i)quince|assistant|model|chatbot|INST", before), (name, stretch)
        right.append(name)
        agreeing.append(agrees_with_twin(name, PLAIN, tokens, labels))
    print(f"{len(right)} are right, {len(stopped)} stop, {agreeing.count(True)} agree with a twin")
    assert (len(right), len(stopped), False in agreeing) == (104, 10, False)
    assert agreeing.count(True) >= 74
    assert all(name.startswith("glm") for name in stopped)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "least"), {"system": 104, "reasoning": 106, "typed": 106, "tools": 70}.items()
)
def test_other_conversations_are_right_or_else_rejected(case, least):
    right = 0
    for name in TEMPLATES:
        try:
            tokens, labels = labelled(name, CASES[case])
        except (Reject, UsageError):
            continue
        text, answers = "".join(learnt(labels)), tokenizer().decode(tokens)
        assert ("Quince" in text, text.count("Apple")) == (False, answers.count("Apple")), name
        assert ("Oslo" in text) == (case == "tools"), name
        is_known = (name, case) in KNOWN_TO_DIFFER or (name, case) == ("diffusion_gemma", "tools")
        assert is_known or agrees_with_twin(name, CASES[case], tokens, labels) is not False, name
        right += 1
    print(f"{case}: {right} of {len(TEMPLATES)}")
    assert right >= least
