"""The examples that train language models, on real files."""

import json
import math
import shutil
from pathlib import Path

import pytest

from tests.chats import write_rows
from tests.helpers import counts, example

pytestmark = pytest.mark.slow


def losses(trainer):
    trainer.args.save_strategy = "no"
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_chat(run, real_data):
    own = example("chat")
    data = run(own.pipeline(str(real_data / "chat/sharegpt.json")))
    assert len(data) == 500
    assert all(0.5 < loss < 4 for loss in losses(own.trainer(data, steps=2)))


def test_preferences(run, real_data):
    own, rows = (
        example("preferences"),
        json.loads((real_data / "chat/preferences.json").read_text()),
    )
    data = run(own.pipeline(write_rows(sorted(rows, key=lambda row: len(str(row)))[:6])))
    trainer = own.trainer(data, steps=1)
    assert trainer.ref_model is None
    assert losses(trainer) == pytest.approx([math.log(2)], abs=1e-3)  # it is its own reference


def test_corpus_mix(run, real_data):
    own, benchmark = example("corpus_mix"), real_data / "chat/gsm8k_test.jsonl"
    Path("speeches").mkdir()
    for path in sorted((real_data / "text/speeches").glob("*.txt"))[:12]:
        shutil.copy(path, "speeches")
    question = json.loads(benchmark.read_text().splitlines()[4])["question"]
    Path("speeches/copy.txt").write_text(f"{path.read_text()} Thank you.")
    Path("speeches/quiz.txt").write_text(f"My fellow citizens. {question}")
    pipeline = own.pipeline("speeches", str(real_data / "text/banking77/train.csv"), str(benchmark))
    data = run(pipeline)
    dropped = {step: dict(rows) for step, rows in data._version.dropped.items()}
    assert {"speeches/copy.txt", f"speeches/{path.name}"} & dropped["dedupe"].keys()
    assert dropped["decontaminate"]["speeches/quiz.txt"].endswith("gsm8k_test.jsonl, line 5")
    assert all(2 < loss < 6 for loss in losses(own.trainer(data, steps=2)))
    assert counts(run(pipeline)) == {}
