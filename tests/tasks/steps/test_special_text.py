"""Special tokens that a text has already, and sentences in other scripts."""

import re
import shutil

import pytest

import tensorprep as tp
from tensorprep.tasks.steps.text import chunk, cutting, tokenise
from tests.helpers import GPT2, MINILM, counts

SENTENCES = {
    "Armenian": "Սա {} նախադասություն է\u0589 ",  # noqa: RUF001
    "Urdu": "یہ جملہ {} ہے\u06d4 ",
    "Amharic": "ይህ {} ነው።",
    "Japanese": "「これは{}です。」",
    "Russian": "Это, т. е. фраза {}. ",  # noqa: RUF001
}


def pipeline(texts, **steps):
    return tp.Pipeline(source=texts, steps={"load": {}} | steps)


def test_no_special_token_comes_twice(run):
    texts = ["a b", "[CLS] a b", "a b [SEP]", "[CLS]a b[SEP]\n", "a [SEP] b"]
    rows = [row.tolist() for row in run(pipeline(texts, tokenise={"model": MINILM}))["tokenise"]]
    assert rows == [[101, 1037, 1038, 102]] * 4 + [[101, 1037, 102, 1038, 102]]


@pytest.mark.slow
@pytest.mark.parametrize("script", SENTENCES)
def test_chunks_end_between_sentences(run, script):
    sentences = [SENTENCES[script].format(n) for n in range(40)]
    chunks = run(pipeline(["".join(sentences)], chunk={"tokens": 120, "model": GPT2}))["chunk"][:]
    whole = f"({SENTENCES[script].strip().format('[0-9]+')} ?)+"
    assert len(chunks) > 3 and all(re.fullmatch(whole, piece) for piece in chunks)


@pytest.mark.parametrize("is_affected", [False, True])
def test_what_an_older_release_stored_is_computed_again_only_if_wrong(
    run, monkeypatch, is_affected
):
    texts = [f"Sentence {n} is café. " * 9 for n in range(40)]
    texts += ["[CLS] " + "".join(map(SENTENCES["Urdu"].format, range(40)))] * is_affected
    steps = {
        "tokenise": {"model": MINILM},
        "chunk": {"tokens": 40, "model": MINILM, "input": "load"},
    }
    with monkeypatch.context() as older:
        older.setattr(tokenise._Frame, "once", lambda _, ids: ids)
        older.setattr(cutting.Cutter.__call__, "__defaults__", (chunk._FORMER_SENTENCE_END,))
        run(pipeline(texts, **steps))
    shutil.rmtree(".tensorprep/probes")
    data = run(pipeline(texts[:3], **steps), foreseen=False, max_removed=1)
    assert [*counts(data)] == ["tokenise", "chunk"] * is_affected
