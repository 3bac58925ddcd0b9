import csv
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

import tensorprep as tp
from tests.helpers import GPT2, artifacts, computed, loaded, planned, reasons, warned, write_lines

DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def assert_matches_sentence_transformers(data, texts):
    expected = SentenceTransformer(DEFAULT_TEXT_MODEL).encode(texts, convert_to_tensor=True)
    cosine = torch.cosine_similarity(data["embed"][:], expected).min()
    print(f"lowest cosine {cosine:.6f}")
    assert cosine >= 0.999


@pytest.mark.slow
def test_only_new_texts_are_embedded(run):
    def run_on(rows):
        with open("t.csv", "w", newline="") as file:
            csv.writer(file).writerows([("Text", "topic"), *rows])
        return run("t.csv", text="text", label="topic")

    rows = [(f"item {n}, " + "very " * (n % 9) + "good", f"t{n % 3}") for n in range(150)]
    rows[:3] = ("NA", "t0"), ("two\nlines", "t1"), ("long " * 200, "t2")
    run_on(rows[:50])
    grown = run_on(rows)
    assert (computed(grown), reasons(grown)[1]) == ([100, 100], "100 new rows")
    rows[5] = rows[5][0], "corrected"
    data = run_on(rows := sorted(rows))
    assert (computed(data), data.summary["warnings"][-1].split()[:2]) == (
        [0, 0],
        ["Class", "numbers"],
    )
    assert data["load"][:] == [text.strip() for text, _ in rows]
    assert [data.classes[label] for label in data.labels] == [label for _, label in rows]
    assert_matches_sentence_transformers(data, [text for text, _ in rows])
    torch.testing.assert_close(data.transform([" NA "])[0], data.row("NA")["embed"])
    assert next(iter(data.loader(column="load", batch_size=2)))[0] == data["load"][:2]


@pytest.mark.slow
def test_word_lists_and_folders(run):
    Path("words.txt").write_text("cat\r\n\r\n cafe\u0301 \r\nnull\r\ncat", "utf-16")
    words = run("words.txt")
    assert words.ids == ["cat", "café", "null"]
    for name, text in {
        "a/1.txt": "cat\n",
        "b/2.TXT": " cafe\u0301 ",
        "b/3.txt": " ",
        "README.txt": "hi",
    }.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_text(text)
    folder = run("docs")
    assert (folder.classes, computed(folder), folder.summary["ignored"]) == (["a", "b"], [0, 0], 1)
    assert folder.summary["rejected"] == [{"id": "b/3.txt", "reason": "the text is empty"}]
    assert torch.equal(folder.row("b/2.TXT")["embed"], words.row("café")["embed"])
    listed = run((["null", "cat"], ["x", "y"]))
    assert (computed(listed), listed.row("cat")["label"]) == ([0, 0], 1)


def test_a_file_of_lines_for_each_split_or_class():
    for split, lines in {"train": "aab", "valid": "c", "test": "d"}.items():
        write_lines(f"set/news.{split}.txt", lines)
    write_lines("set/vocab.txt", "abcd")
    data = loaded("set")
    assert (data["load"][:], data.splits[2:]) == (list("aabcd"), ["train", "val", "test"])
    assert (data.summary["ignored"], data.row("c")["split"]) == (1, "val")

    assert loaded(write_lines("train.txt", "aab")).ids == ["a", "b"]
    for name in ("train_pos", "train_neg", "test_pos", "test_neg"):
        write_lines(f"reviews/{name}.txt", [name, f"{name} again"])
    assert planned("reviews")["classes"] == {"neg": 4, "pos": 4}

    write_lines("names/Czech.txt", ["Novak", "Dvorak", "Cerny"])
    write_lines("names/Irish.txt", ["Byrne", "Walsh"])
    assert (planned("names")["rows"], "`whole_files: false`" in planned("names")["notes"][0]) == (
        2,
        True,
    )
    assert planned({"path": "names", "whole_files": False})["classes"] == {"Czech": 3, "Irish": 2}


def test_lines_with_columns_are_a_table():
    for split in ("train", "test"):
        write_lines(
            f"set/{split}.txt", (f"{split} text {n};{'joy' if n % 2 else 'fear'}" for n in range(6))
        )
    found = planned({"path": "set", "text": 1, "label": 2})
    assert (found["classes"], found["splits"]) == ({"fear": 6, "joy": 6}, {"train": 6, "test": 6})


def test_unlabelled_documents_are_no_class():
    for folder in ("train/pos", "train/neg", "train/unsup", "test/pos"):
        write_lines(f"set/{folder}/0_7.txt", [folder])
    found = planned("set")
    assert (found["classes"], "train/unsup" in warned(found)) == ({"neg": 1, "pos": 2}, True)


@pytest.mark.slow
def test_banking77(run, real_data):
    folder = real_data / "text/banking77"
    data = run(folder, text="text", label="category")
    assert data.summary["splits"] == {"train": 10_003, "test": 3_080}
    files = ((folder / name).open(newline="") for name in ("train.csv", "test.csv"))
    assert_matches_sentence_transformers(
        data, [r["text"] for f in files for r in csv.DictReader(f)]
    )
    train, test = (
        next(iter(data.loader(split, batch_size=len(data)))) for split in ("train", "test")
    )
    accuracy = LogisticRegression(C=10, max_iter=500).fit(*train).score(*test)
    print(f"accuracy {accuracy:.3f}")
    assert accuracy >= 0.90


@pytest.mark.slow
@pytest.mark.parametrize("words", ["a few plain words, ", "汉字"])
def test_the_space_for_texts_is_foreseen(run, words):
    steps = {"load": {}} | ({"tokenise": {"model": GPT2}} if words.isascii() else {})
    pipeline = tp.Pipeline(source=[f"{n} {words * 5}" for n in range(3000)], steps=steps)
    needed = tp.plan(pipeline)["disk"]["needed"]
    run(pipeline)
    assert needed == pytest.approx(sum(path.stat().st_size for path in artifacts("*")), rel=0.3)
