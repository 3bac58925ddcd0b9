"""The logprobs step, on a small model."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM

import tensorprep as tp
from tests.chats import SMOL, chatting, conversation, pair, rejections, small_model, turns
from tests.helpers import GPT2, MINILM, counts, refused


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("model"))


@torch.no_grad()
def scores(model, tokens, labels):
    """The log-probabilities of every token of the vocabulary at each label, and the labels."""
    logits = AutoModelForCausalLM.from_pretrained(model)(tokens[None]).logits[0, :-1]
    is_learnt = labels[1:] != -100
    return logits.log_softmax(1)[is_learnt], labels[1:][is_learnt]


def total(model, tokens, labels):
    logprobs, wanted = scores(model, tokens, labels)
    return logprobs.gather(1, wanted[:, None]).sum()


def test_pairs_get_a_sum_for_each_side_and_one_edit_computes_one(run, model):
    rows, below = [*map(pair, range(1, 6))], {"logprobs": {"model": model}}
    data = run(chatting(rows, below=below))
    for side in ("chosen", "rejected"):
        expected = total(model, data[f"chat.{side}_input_ids"][2], data[f"chat.{side}_labels"][2])
        torch.testing.assert_close(data[f"logprobs.{side}"][2], expected)
    rows[1]["chosen"] = "Another answer."
    assert counts(run(chatting(rows, below=below))) == {"load": 1, "chat": 1, "logprobs": 1}


def test_other_weights_in_the_same_folder_compute_every_row_again(run):
    pipeline = chatting([conversation(1)], below={"logprobs": {"model": small_model()}})
    before = run(pipeline)["logprobs"][:]
    small_model(seed=1)
    data = run(pipeline)
    assert (counts(data), data["logprobs"][:].shape) == ({"logprobs": 1}, before.shape)
    torch.testing.assert_close(data["logprobs"][0], total("model", *data["chat"][0].values()))


def test_top_k_has_the_likeliest_tokens_at_each_label(run, model):
    data = run(
        chatting([*map(conversation, range(3))], below={"logprobs": {"model": model, "top_k": 5}})
    )
    expected = scores(model, data["chat.input_ids"][1], data["chat.labels"][1])[0].topk(5)
    assert torch.equal(data["logprobs.top_ids"][1], expected.indices)
    torch.testing.assert_close(data["logprobs.top_logprobs"][1], expected.values)
    inputs, _ = next(iter(data.loader("train", ["chat", "logprobs"], pad=0)))
    at_labels = (inputs["chat.labels"].values[:, 1:] != -100).sum(1)
    assert torch.equal(inputs["logprobs.top_ids"].lengths, at_labels)


def test_plain_tokens_are_all_scored(run, model):
    steps = {"load": {}, "tokenise": {"model": SMOL}, "logprobs": {"model": model}}
    data = run(tp.Pipeline(source=["One two three", "Four five"], steps=steps))
    torch.testing.assert_close(data["logprobs"][0], total(model, *[data["tokenise"][0]] * 2))


def test_a_row_past_the_models_context_is_rejected(run, model):
    rows = [conversation(1), {"messages": turns("Hi", "la " * 300)}]
    (reason,) = rejections(
        run(chatting(rows, below={"logprobs": {"model": model}}), foreseen=False)
    )
    assert reason.endswith("tokens, and the model reads 256")


@pytest.mark.parametrize(
    ("tokens", "scorer", "message"),
    [
        (GPT2, None, "has others: number 0 is '!' to one"),
        pytest.param(MINILM, MINILM, "lacks weights|both directions", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_does_not_fit_stops_the_run(run, model, tokens, scorer, message):
    steps = {"load": {}, "tokenise": {"model": tokens}, "logprobs": {"model": scorer or model}}
    with refused(message):
        run(tp.Pipeline(source=["One two"], steps=steps))
    with refused("scores tokens"):
        run(tp.Pipeline(source=["One two"], steps={"load": {}, "logprobs": {"model": model}}))


def test_labels_alone_are_refused_before_any_work(model):
    pair = {"prompt": "Say hi", "chosen": "Hi there", "rejected": "Go away"}
    scoring = {"logprobs": {"model": model, "input": "chat.chosen_labels"}}
    with refused("scores tokens"):
        tp.plan(chatting([pair], below=scoring))


def test_the_model_is_let_go_after_the_run(run):
    def held():
        gc.collect()
        return sum(type(each).__name__ == "LlamaForCausalLM" for each in gc.get_objects())

    folder = small_model(seed=2)
    before = held()
    data = run(chatting([conversation(1)], below={"logprobs": {"model": folder}}))
    assert (counts(data)["logprobs"], held()) == (1, before)
