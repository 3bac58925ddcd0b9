"""`for_trainer` with the real trainers of transformers and TRL."""

import json
import math
import pickle
import sys
from contextlib import ExitStack
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import tensorprep as tp
from tests.chats import SMOL, chatting, conversation, pair, small_model, write_rows
from tests.helpers import GPT2, ROOT, background, refused
from tests.trainers import batches_trained_on, trainer_for


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def chats(run):
    split = {"split": {"train": 0.7, "val": 0.3}}
    return run(chatting([*map(conversation, range(24))], pipeline=split))


def pairs_of(model, rows=None):
    options = {"name": "pairs", "split": {"train": 0.6, "val": 0.4}}
    below = {"logprobs": {"model": model}} if model else None
    return tp.run(
        chatting(rows or [*map(pair, range(1, 11))], below=below, pipeline=options), quiet=True
    )


@torch.no_grad()
def mean_loss(model, rows):
    """Over all labels of some rows, each of which goes through the model alone."""
    total = count = 0
    for row in rows:
        logits, labels = model(row["input_ids"][None]).logits[0, :-1], row["labels"][1:]
        total += cross_entropy(logits, labels, reduction="sum")
        count += (labels != -100).sum()
    return (total / count).item()


@pytest.mark.parametrize("pack", [None, 128])
@pytest.mark.parametrize("kind", ["plain", "sft"])
def test_a_trainers_loss_is_that_of_the_rows_alone(chats, model, kind, pack):
    settings = {"max_steps": 1, "per_device_train_batch_size": 32, "per_device_eval_batch_size": 32}
    settings |= {"max_length": 16} if kind == "sft" else {}  # which must cut nothing
    trainer = trainer_for(kind, model, chats.for_trainer("chat", pack=pack), **settings)
    losses = {"train": trainer.train().training_loss, "val": trainer.evaluate()["eval_loss"]}
    alone = transformers.AutoModelForCausalLM.from_pretrained(model)
    expected = {
        split: mean_loss(alone, (row for row, _ in chats.dataset(split))) for split in losses
    }
    assert losses == pytest.approx(expected, rel=1e-4)


def test_each_epoch_is_packed_anew_and_a_checkpoint_resumes_in_it(chats, model):
    def trainer():
        settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 7}
        return trainer_for("plain", model, chats.for_trainer(pack=128), **settings)

    steps = batches_trained_on(trainer())
    half = len(steps) // 2
    first, second = (
        {tuple(row) for batch in some for row in batch} for some in (steps[:half], steps[half:])
    )
    assert (len(first) == len(second), len(first & second) < 2, half < 7 < len(steps)) == (
        True,
    ) * 3
    assert batches_trained_on(trainer(), resume_from_checkpoint="out/checkpoint-7") == steps[7:]


@pytest.mark.parametrize("is_cached", [True, False])
def test_dpo_needs_no_reference_model_if_its_scores_are_stored(model, is_cached):
    trainer = trainer_for("dpo", model, pairs_of(is_cached and model).for_trainer(), max_steps=2)
    assert (trainer.ref_model is None) == is_cached
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-3)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-3)


def test_dpo_takes_the_stored_scores_of_the_named_reference(model):
    below = {"ours": {"use": "logprobs", "model": model}}
    below["other"] = {"use": "logprobs", "input": "chat", "model": small_model(seed=1)}
    data = tp.run(chatting([*map(pair, range(1, 5))], below=below), quiet=True)
    with refused("Say which is the reference"):
        data.for_trainer()
    trainer = trainer_for("dpo", model, data.for_trainer(reference="other"), max_steps=2)
    assert abs(trainer.train().training_loss - math.log(2)) > 0.01


def test_what_cannot_be_done(chats, model):
    with refused("cannot be changed as a datasets.Dataset can"):
        chats.for_trainer()["train_dataset"].map(lambda row: row)
    with refused("cannot be changed"):
        chats.for_trainer()["train_dataset"].select(range(2))
    with refused("but not `batch_size`"):
        chats.for_trainer(batch_size=4)
    with refused("cannot tell which of a model's arguments 'load' is"):
        chats.for_trainer("load")
    with refused("packed rows would see each other"):
        trainer_for("sft", model, chats.for_trainer(pack=128) | {"data_collator": None})
    with refused("needs a `logprobs` step"):
        trainer_for("dpo", model, pairs_of(None).for_trainer(), precompute_ref_log_probs=True)


def test_examples_travel_to_a_worker(chats):
    examples = chats.for_trainer(pack=128)["train_dataset"]
    torch.testing.assert_close(pickle.loads(pickle.dumps(examples))[1], examples[1])


@pytest.mark.slow
def test_two_ranks_share_each_epoch(chats, model):
    pairs = pairs_of(model)
    env = {
        "PYTHONPATH": str(ROOT),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    env |= {"OMP_NUM_THREADS": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with ExitStack() as stack:
        command = [sys.executable, "-m", "tests.trainers", model]
        ranks = [
            stack.enter_context(background(command, env | {"RANK": r, "LOCAL_RANK": r}))
            for r in "01"
        ]
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    seen = [pickle.loads(Path(f"rank-{rank}").read_bytes()) for rank in "01"]
    examples = chats.for_trainer(pack=128)["train_dataset"]
    for epoch in range(2):
        examples.set_epoch(epoch)
        packed = {tuple(example["input_ids"].tolist()) for example in examples}
        for kind, expected in {
            "plain": packed,
            "sft": packed,
            "dpo": pairs.dataset("train"),
        }.items():
            steps = math.ceil(len(expected) / 2)
            found = {
                tuple(batch[0]) for rank in seen for batch in rank[kind][epoch * steps :][:steps]
            }
            assert [len(rank[kind]) for rank in seen] == [2 * steps] * 2
            assert len(found) == len(expected) if kind == "dpo" else found == expected


def one_step(model, given):
    trainer = trainer_for("plain", model, given, max_steps=1, learning_rate=0.1)
    before = [weights.clone() for weights in model.parameters()]
    assert math.isfinite(trainer.train().training_loss)
    assert not all(map(torch.equal, before, model.parameters()))
    return given["data_collator"](given["train_dataset"].__getitems__([0, 1]))


def test_an_image_model(run, photos):
    data = run(tp.Pipeline(source=photos, steps={"load": {"size": 32}, "normalise": {}}))
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=2)
    batch = one_step(transformers.ResNetForImageClassification(config), data.for_trainer())
    inputs, labels = next(iter(data.loader("train", batch_size=2, shuffle=False)))
    torch.testing.assert_close(batch, {"pixel_values": inputs, "labels": labels})
    with refused("normalised images"):
        data.for_trainer("load")


def test_a_text_classifier(run):
    rows = [{"text": "word " * (n + 1), "label": "ab"[n % 2]} for n in range(6)]
    steps = {"load": {}, "tokenise": {"model": GPT2}}
    data = run(
        tp.Pipeline(
            source={"path": write_rows(rows), "text": "text"}, steps=steps, split={"train": 1}
        )
    )
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, pad_token_id=50256)
    batch = one_step(transformers.GPT2ForSequenceClassification(config), data.for_trainer())
    assert (batch["labels"].tolist(), batch["attention_mask"].tolist()) == (
        [0, 1],
        [[1, 1, 0], [1, 1, 1]],
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_a_speech_model(run, name):
    is_whisper, noise = "whisper" in name, np.random.default_rng(0)
    sounds = [(noise.normal(0, 0.1, 8000 + 800 * n).astype(np.float32), 16000) for n in range(3)]
    rows = [{"audio": sound, "text": "YES " * (n + 1)} for n, sound in enumerate(sounds)]
    steps = {"audio": {"use": "load", "seconds": 0.63 if is_whisper else None}}
    steps |= {"spectrogram": {}} if is_whisper else {}
    steps |= {"text": {"use": "load"}, "tokenise": {"model": name if is_whisper else GPT2}}
    source = {"data": rows, "fields": {"audio": {"as": "audio"}, "text": None}}
    data = run(tp.Pipeline(source=source, steps=steps, split={"train": 1}))
    given = data.for_trainer("spectrogram" if is_whisper else "audio", target="tokenise")
    config = transformers.AutoConfig.from_pretrained(name)
    if is_whisper:
        config.num_mel_bins, frames = data["spectrogram"].shape[-2:]
        config.max_source_positions = frames // 2
        batch = one_step(transformers.WhisperForConditionalGeneration(config), given)
        assert data["tokenise"][0][0] == config.decoder_start_token_id != batch["labels"][0, 0]
    else:
        config.update({"num_hidden_layers": 1, "vocab_size": 50257, "mask_time_prob": 0})
        batch = one_step(transformers.Wav2Vec2ForCTC(config), given)
        assert batch["attention_mask"].sum(1).tolist() == [8000, 8800]
    assert batch["labels"][0, -1] == -100


@pytest.mark.slow
def test_smollm2_gives_a_packed_batch_the_loss_of_its_rows(run, real_data):
    rows = json.loads((real_data / "chat/sharegpt.json").read_text())[::60]
    data, model = (
        run(chatting(rows)),
        transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
    )
    ((packed, targets),) = data.loader("train", "chat", pack=512)
    with torch.no_grad():
        loss = model(**packed.kwargs, labels=targets).loss.item()
    alone = mean_loss(model, (row for row, _ in data.dataset()))
    print(f"{len(data)} rows in {len(targets)} sequences: {loss:.7f} packed, {alone:.7f} alone")
    assert loss == pytest.approx(alone, rel=1e-4)


@pytest.mark.slow
def test_smollm2s_log_probabilities_are_those_of_dpo_trainer(real_data):
    rows = json.loads((real_data / "chat/preferences.json").read_text())
    data = pairs_of(SMOL, sorted(rows, key=lambda row: len(str(row)))[:6])
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    given = {"train_dataset": datasets.Dataset.from_list(data["load"][:])}
    theirs = trainer_for("dpo", model, given, precompute_ref_log_probs=True).train_dataset
    for side in ("chosen", "rejected"):
        ours, expected = data[f"logprobs.{side}"][:], torch.tensor([*theirs[f"ref_{side}_logps"]])
        print(f"{side}: off by {(ours / expected - 1).abs().max():.1e} of their size at most")
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=0)
