"""A long text is tokenised in windows, which changes no token and no chunk."""

import random
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

import tensorprep as tp
from tensorprep.tasks.steps.text import long_texts, tokenise
from tests.helpers import GPT2, MINILM, refused

WINDOW = 2048
BITS = [
    "the",
    "then",
    "a",
    "aa",
    "Don't",
    "é",
    "e\u0301",
    "漢字",
    "🙂",
    "12345",
    ".",
    "!?",
    "[SEP]",
]
BITS += ["<|endoftext|>", "\n", "\n\n", "\t", *[" "] * 12]
WORDS = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def prose(length, seed=0):
    return "".join(random.Random(seed).choices(BITS, k=length // 2))


@cache
def tokenizer_of(kind):
    """Two of the Hub, and small ones that are set up like Llama 2's, Llama 3's and T5's."""
    if kind in (GPT2, MINILM):
        (loaded := AutoTokenizer.from_pretrained(kind).backend_tokenizer).no_truncation()
        loaded.no_padding()
        return loaded
    is_unigram = kind == "unigram"
    made = Tokenizer(models.Unigram() if is_unigram else models.BPE())
    if kind == "no words":
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    elif is_unigram:
        made.normalizer, made.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    else:
        made.pre_tokenizer = pre_tokenizers.Split(Regex(WORDS), "isolated")
    trainer = trainers.UnigramTrainer if is_unigram else trainers.BpeTrainer
    lines = [prose(200, seed) + "7" * 9 + "\n" + " " * 9 + "\n" for seed in range(50)]
    special = {"special_tokens": ["<|endoftext|>", "<unk>"]}
    special |= {"unk_token": "<unk>"} if is_unigram else {}
    made.train_from_iterator(lines, trainer(vocab_size=150, show_progress=False, **special))
    return made


class Watched:
    """A tokenizer that notes the longest text that it was given."""

    def __init__(self, tokenizer):
        self._tokenizer, self.longest = tokenizer, 0

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode(self, text, **options):
        self.longest = max(self.longest, len(text))
        return self._tokenizer.encode(text, **options)


@pytest.mark.parametrize("kind", [GPT2, MINILM, "no words", "digits in threes", "unigram"])
def test_windows_give_the_tokens_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(long_texts, "WINDOW", WINDOW)
    runs = ["a" * 5001, "7" * 5002, f"\n{' ' * 5000}\n", "漢字" * 2500, "🙂" * 2500, "thena" * 999]
    awkward = [prose(1900 + 97 * n, n) + run + prose(3000) for n, run in enumerate(runs)]
    for text in ["", *runs, *awkward, prose(40_000)]:
        whole = tokenizer_of(kind).encode(text, add_special_tokens=False)
        parts = long_texts.tokens_of(watched := Watched(tokenizer_of(kind)), text)
        ids, ends = (np.concatenate(each).tolist() for each in zip(*parts, strict=True))
        assert (ids, ends) == (whole.ids, [end for _, end in whole.offsets])
    assert watched.longest <= 4 * WINDOW


@pytest.mark.parametrize("model", [GPT2, MINILM])
def test_chunks_and_tokens_do_not_depend_on_the_windows(model):
    steps = {"load": {}, "tokenise": {"model": model}}
    steps["chunk"] = {"input": "load", "model": model, "tokens": 32, "overlap": 4}
    pipeline = tp.Pipeline(source=["short", prose(12_000), "brief"], steps=steps)
    whole = tp.run(pipeline, store="whole", quiet=True)
    with patch.object(long_texts, "WINDOW", WINDOW), patch.object(tokenise, "_LONG_TEXT", WINDOW):
        windowed = tp.run(pipeline, store="windowed", quiet=True)
    assert windowed["chunk"][:] == whole["chunk"][:]
    assert [row.tolist() for row in windowed["tokenise"]] == [r.tolist() for r in whole["tokenise"]]


def test_too_many_chunks_are_refused_before_the_text_is_read_to_its_end(monkeypatch):
    monkeypatch.setattr("tensorprep.tasks.core.operation.MAX_CHILDREN", 100)
    steps = {"load": {}, "chunk": {"model": GPT2, "tokens": 8}}
    watching = patch.object(long_texts._Window, "of", wraps=long_texts._Window.of)
    with watching as windows, refused("over 100 children"):
        tp.run(tp.Pipeline(source=["word " * 200_000], steps=steps), quiet=True)
    assert windows.call_count < 5
