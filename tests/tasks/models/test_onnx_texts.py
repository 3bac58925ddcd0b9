import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer

import tensorprep as tp
from tensorprep.tasks.models.card import DEFAULT_TEXT_MODEL
from tests.tasks.models.tiny_models import TEXTS, saved, text_encoder

INCREMENT = """
import json, sys, tensorprep as tp
run = tp.run("lines.txt", quiet=True)
print(json.dumps([run.summary["steps"]["embed"]["computed"], "transformers" in sys.modules]))
"""
AWKWARD = ["Hello", "[SEP] [PAD] x", "\u732b \U0001f642 \u200b", "word " * 300, "a b", "c d", "e f"]


@pytest.mark.slow
def test_the_export_gives_what_encode_gives_in_any_batch(run):
    data = run(tp.Pipeline(source=AWKWARD, steps={"load": {}, "embed": {"truncate": True}}))
    expected = SentenceTransformer(DEFAULT_TEXT_MODEL).encode(AWKWARD, convert_to_tensor=True)
    torch.testing.assert_close(data["embed"][:], expected.cpu(), atol=1e-5, rtol=1e-4)
    alone = torch.cat([data.transform([text]) for text in AWKWARD])
    torch.testing.assert_close(alone, data["embed"][:], atol=1e-6, rtol=1e-5)


@pytest.mark.slow
def test_an_increment_imports_no_transformers(run):
    Path("lines.txt").write_text("one\ntwo\nthree\n")
    run("lines.txt")
    Path("lines.txt").write_text("one\ntwo\nthree\nfour\n")
    assert json.loads(subprocess.check_output([sys.executable, "-c", INCREMENT])) == [1, False]


@pytest.mark.parametrize(
    ("settings", "exports"),
    [
        ({}, 1),
        ({"prompts": {"p": "a dog "}, "default_prompt_name": "p"}, 0),
        ({"truncate_dim": 4}, 0),
    ],
)
def test_a_model_that_does_more_than_its_export_stays_in_torch(run, monkeypatch, settings, exports):
    monkeypatch.setenv("TENSORPREP_CACHE", str(Path("cache").absolute()))
    SentenceTransformer(saved(*text_encoder(), folder="plain"), **settings).save("model")
    data = run(TEXTS, model="model")
    expected = SentenceTransformer("model").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(data["embed"][:], expected.cpu(), atol=1e-5, rtol=1e-4)
    assert [path.suffix for path in Path("cache").glob("onnx/*")] == [
        ".bin" if exports else ".failed"
    ]
