"""One row to many, and back: own steps that expand, `tiles`, `chunk` and `pool`."""

import itertools
import random
import statistics
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

import tensorprep as tp
from tensorprep.tasks.steps.text.cutting import Cutter
from tests.helpers import (
    GPT2,
    MINILM,
    assert_same,
    command,
    counts,
    gc,
    refused,
    verify,
    write_lines,
    write_photo,
)


@tp.step(expand=True)
def words(text):
    yield from text.strip(".").split()


def length(texts):
    return torch.tensor([[float(len(text))] for text in texts])


def documents(texts, **steps):
    for name, text in texts.items():
        write_lines(f"set/{name}.txt", [text])
    steps = {"load": {}, "words": words, "length": length} | steps
    return tp.Pipeline(source="set", steps=steps)


TEXTS = {"train/a/1": "we few happy few", "train/b/2": "once more", "test/b/3": "unto breaches"}


def test_children_have_their_parents_label_split_and_columns(run):
    def share(lengths, texts):
        return lengths / length(texts)

    pipeline = documents(TEXTS, share={"use": share, "input": ["length", "load"]})
    assert tp.plan(pipeline)["tables"] == {"words": None}
    data = run(pipeline)
    table = data.table("words")
    assert (len(data), data.columns, data.summary["tables"]) == (3, ["load"], {"words": 8})
    assert (table.columns, table.ids[1:3]) == (
        ["words", "length", "share"],
        ["test/b/3.txt#1", "train/a/1.txt#0"],
    )
    assert table.parents == [name.partition("#")[0] for name in table.ids]
    assert (table.splits, table.labels.tolist()) == (
        ["test"] * 2 + ["train"] * 6,
        [1, 1, 0, 0, 0, 0, 1, 1],
    )
    assert (table["load"][-1], table["share"][-1].item()) == ("once more", pytest.approx(4 / 9))
    assert counts(data) == {"load": 3, "words": 3, "length": 7, "share": 7}  # "few" is one row
    assert {split: len(loader.dataset) for split, loader in data.loaders().items()} == {
        "train": 6,
        "test": 2,
    }


@pytest.mark.slow
def test_children_are_keyed_by_their_content(run):
    before = run(documents(TEXTS, pool={}))
    assert before["pool"][:, 0].tolist() == [6, 3.25, 4]
    data = run(pipeline := documents({"train/a/1": "few happy brothers we"}, pool={}))
    assert counts(data) == {"load": 1, "words": 1, "length": 1, "pool": 1}
    assert command("diff", "set")["tables"] == {"words": {"added": 1, "removed": 0}}
    assert_same(data, run(pipeline, store="afresh"), tables=["words"])
    assert data.transform(["a bcd", "ef"]).tolist() == [[2], [2]]
    del before
    gc()
    Path(".tensorprep/index.sqlite").unlink()
    assert (verify()["ok"], counts(run(pipeline))) == (True, {})


def test_a_row_may_have_no_children_unless_they_are_pooled(run):
    data = run(documents(TEXTS | {"train/a/4": "..."}))
    assert (len(data), len(data.table("words")), counts(run(documents({})))) == (4, 8, {})
    pooled = run(documents({}, pool={}))
    assert pooled.summary["rejected"] == [
        {"id": "train/a/4.txt", "reason": "it has no row in 'words' to pool"}
    ]


@pytest.mark.slow
def test_a_filter_on_children_and_one_on_their_parents(run):
    def pipeline(least):
        steps = {"long": {"use": "filter", "min": least}, "pool": {"input": "length"}}
        return documents(TEXTS, **steps, short={"use": "filter", "max": 5.5})

    data = run(pipeline(4))
    assert data.table("words").ids == ["train/a/1.txt#2", "train/b/2.txt#0", "train/b/2.txt#1"]
    assert data["pool"][:, 0].tolist() == [5, 4]
    looser = run(pipeline(3))
    assert counts(looser) == {"pool": 1, "short": 1}
    assert_same(looser, run(pipeline(3), store="afresh"), tables=["words"])


def test_children_of_children(run):
    steps = {"letters": {"use": tp.step(expand=True)(lambda word: [*word]), "input": "words"}}
    steps["code"] = lambda letters: torch.tensor([ord(letter) - 96.0 for letter in letters])
    data = run(
        documents({"1": "ab c", "2": "dd"}, **steps, word={"use": "pool"}, text={"use": "pool"})
    )
    assert data.table("letters").ids[:3] == ["1.txt#0#0", "1.txt#0#1", "1.txt#1#0"]
    assert (data["word"][:].tolist(), data["text"][:].tolist()) == ([1.5, 3, 4], [2.25, 4])


def test_an_endless_expansion_is_refused(run):
    endless = tp.step(expand=True)(lambda text: map(str, itertools.count()))
    with refused("over 100,000 children.*The row is 1.txt"):
        run(documents({"1": "a"}, words=endless))


def test_tiles_cover_an_image_at_its_own_size(run):
    write_photo("set/large.png", 0, (40, 16))
    write_photo("set/small.png", 1, (10, 16))
    data = run(tp.Pipeline(source="set", steps={"load": {}, "tiles": {"size": 16}}))
    large, small = data["load"][:]
    expected = [
        *(large[..., x : x + 16] for x in (0, 16, 24)),
        torch.nn.functional.pad(small, (0, 6)),
    ]
    assert torch.equal(data["tiles"][:], torch.stack(expected))


@pytest.mark.slow
def test_tokens_are_the_tokenizers_own_and_never_cut(run):
    from transformers import AutoTokenizer

    texts = ["Café 猫 <|endoftext|> [SEP] b", "word " * 3000 + "end"]
    steps = {"load": {}} | {
        name: {"use": "tokenise", "model": model, "input": "load"}
        for name, model in {"gpt": GPT2, "bert": MINILM}.items()
    }
    data = run(tp.Pipeline(source=texts, steps=steps))
    for name, model in {"gpt": GPT2, "bert": MINILM}.items():
        expected = AutoTokenizer.from_pretrained(model)(texts).input_ids
        assert [row.tolist() for row in data[name]] == expected
        assert data.transform(texts[:1], name)[0].tolist() == expected[0]


@pytest.mark.slow
def test_chunks_end_between_sentences(run):
    sentences = [f"This is sentence number {number}, and it ends here." for number in range(60)]
    steps = {"load": {}, "chunk": {"tokens": 50, "model": GPT2}}
    chunks = run(tp.Pipeline(source=[" ".join(sentences)], steps=steps))["chunk"][:]
    assert " ".join(chunks) == " ".join(sentences)
    assert all(chunk.startswith("This") and chunk.count("This") <= 4 for chunk in chunks)


@pytest.fixture(scope="module")
def tokenizer():
    (found := Tokenizer.from_pretrained(MINILM)).no_truncation()
    found.no_padding()
    return found


@pytest.mark.parametrize("text", ["猫" * 500, "a" * 90 + "-b" * 400, "so " * 700, "x.\n\n" * 300])
@pytest.mark.parametrize("overlap", [0, 16])
def test_any_text_is_cut_within_the_limit_and_nothing_is_lost(tokenizer, text, overlap):
    chunks = Cutter("chunk", tokenizer, 32, overlap)(text)
    assert max(len(tokenizer.encode(chunk)) for chunk in chunks) <= 32
    whole, joined = ("".join(each.split()) for each in (text, "".join(chunks)))
    assert len(joined) > len(whole) if overlap else joined == whole


@pytest.mark.slow
def test_an_edit_changes_few_chunks_of_any_speech(tokenizer, real_data):
    cut, draws, changed = Cutter("chunk", tokenizer, 256, 32), random.Random(0), []
    for speech in draws.sample(sorted(real_data.glob("text/speeches/*.txt")), 25):
        sentences = (text := speech.read_text()).split(". ")
        sentences.insert(draws.randrange(len(sentences)), "We have planted lemon trees on the moon")
        changed.append(len({*cut(". ".join(sentences))} - {*cut(text)}))
    assert statistics.median(changed) <= 2
    assert max(changed) <= 8


def test_a_step_below_a_pool_waits_for_the_children(run):
    def both(means, texts):
        return means + length(texts)

    plan = tp.plan(
        pipeline := documents(TEXTS, pool={}, both={"use": both, "input": ["pool", "load"]})
    )
    assert plan["steps"]["both"] == {
        "computed": None,
        "reused": None,
        "reason": "its rows are known after words",
    }
    assert run(pipeline)["both"][:, 0].tolist() == [6 + 13, 3.25 + 16, 4 + 9]


def test_a_pool_that_would_mislead_is_refused(run):
    @tp.step(expand=True)
    def parts(row, targeted=False):
        return [(value, value) if targeted else value for value in row]

    rows = torch.tensor([[1.0, 2], [3, 4]])
    steps = {"load": {}, "parts": parts, "filter": {"min": 2}, "pool": {}}
    data = run(tp.Pipeline(source=rows, steps=steps))
    assert data["pool"][:].tolist() == [2, 3.5]
    with refused("the rows that 'filter' keeps"):
        data.transform(rows, "pool")
    with refused("different targets"):
        run(tp.Pipeline(source=rows, steps=steps | {"parts": {"use": parts, "targeted": True}}))
