"""`dedupe` by words, its increments, and `decontaminate`."""

import random
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse.csgraph import connected_components

import tensorprep as tp
from tests.chats import SMOL, turns, write_rows
from tests.helpers import counts, gc, refused, verify, warned

WORDS = [f"w{number}" for number in range(5000)]


def deduped(source, name="rows", **settings):
    steps = {"load": {}, "dedupe": settings or {"jaccard": 0.8}}
    return tp.Pipeline(source=source, steps=steps, name=name, split={"train": 1}, max_removed=1)


def groups_in(data, count):
    """For each of the source's rows, the least row of its group."""
    kept_for = {
        int(row): int(reason.rpartition(" ")[2])
        for row, reason in data._version.dropped.get("dedupe", ())
    }
    return as_least([kept_for.get(row, row) for row in range(count)])


def as_least(numbers):
    _, least, places = np.unique(numbers, return_index=True, return_inverse=True)
    return least[places]


def corpus(seed, count, boilerplate=0):
    """Texts with chains of edited copies, which may all start alike."""
    draw, texts = random.Random(seed), []
    for _ in range(count):
        words = WORDS[:boilerplate] + draw.choices(WORDS, k=draw.randint(8, 60))
        if texts and draw.random() < 0.5:
            words = draw.choice(texts).split()
            words[draw.randrange(len(words))] = draw.choice(WORDS)
        texts.append(" ".join(words))
    return texts


def exact_pairs(texts, least):
    sets = [{*zip(*(text.split()[at:] for at in range(5)), strict=False)} for text in texts]
    pairs = combinations(range(len(texts)), 2)
    return [
        (a, b) for a, b in pairs if len(sets[a] & sets[b]) >= least * len(sets[a] | sets[b]) - 1e-9
    ]


@pytest.mark.parametrize(
    ("least", "boilerplate"), [(0.8, 0), (0.5, 0), (0.3, 0), (0.8, 80), (1, 0)]
)
def test_it_finds_the_pairs_of_the_exact_index_and_no_others(run, least, boilerplate):
    texts = corpus(0, 400, boilerplate)
    texts += texts[:3]
    found, pairs = (
        groups_in(run(deduped(texts, jaccard=least)), len(texts)),
        np.array(exact_pairs(texts, least)).T,
    )
    assert (found[pairs[0]] == found[pairs[1]]).mean() >= 0.99
    near = np.zeros((len(texts),) * 2, bool)
    near[*pairs] = True
    exact = connected_components(near, directed=False)[1]
    assert (exact[found] == exact).all()


def vectors(seed, count):
    """Chains of near vectors, in more dimensions than their summaries have."""
    draw, rows = np.random.default_rng(seed), []
    for _ in range(count):
        is_copy = rows and draw.random() < 0.5
        rows.append(
            rows[draw.integers(len(rows))] + draw.normal(0, 0.2, 100)
            if is_copy
            else draw.normal(size=100)
        )
    return np.array(rows, np.float32)


def test_vectors_are_grouped_as_by_all_their_cosines(run):
    rows = vectors(0, 2500)
    unit = rows.astype(float) / np.linalg.norm(rows.astype(float), axis=1, keepdims=True)
    exact = connected_components(unit @ unit.T >= 0.98 - 1e-5, directed=False)[1]
    assert (groups_in(run(deduped(rows, similarity=0.98)), len(rows)) == as_least(exact)).all()


@pytest.mark.parametrize("kind", ["texts", "boilerplate", "vectors"])
def test_after_any_edits_it_compares_the_new_rows_and_gives_what_a_fresh_run_gives(run, kind):
    pool = (
        vectors(1, 200) if kind == "vectors" else np.array(corpus(1, 200, 80 * (kind != "texts")))
    )
    settings, draw = (
        {"similarity": 0.98} if kind == "vectors" else {"jaccard": 0.8},
        np.random.default_rng(0),
    )
    is_in = draw.random(len(pool)) < 0.7
    before = set()
    for turn in range(4):
        is_in ^= draw.random(len(pool)) < 0.08
        data, now = run(deduped(pool[is_in], **settings)), {row.tobytes() for row in pool[is_in]}
        assert counts(data)["dedupe"] == len(now - before)
        fresh = tp.run(deduped(pool[is_in], **settings), store=f"fresh {turn}", quiet=True)
        assert (data.version, data._version.dropped) == (fresh.version, fresh._version.dropped)
        before = now
        del data
        gc()
    assert not verify()["problems"]


def test_a_removed_link_parts_its_group(run):
    chain = [" ".join(WORDS[start : start + 100]) for start in (0, 8, 16)]
    assert len(run(deduped(chain))) == 1
    data = run(deduped(chain[::2]))
    assert (len(data), counts(data)) == (2, {})


def test_another_threshold_signs_no_text_again(run):
    texts = corpus(0, 30)
    assert counts(run(deduped(texts))).keys() == {"load", "dedupe_minhash", "dedupe"}
    data = run(deduped(texts, jaccard=0.5))
    assert (counts(data).keys(), data.columns) == ({"dedupe"}, ["load"])


def test_case_and_punctuation_do_not_count_and_any_script_has_words(run):
    poem = "床前明月光疑是地上霜举头望明月低头思故乡白日依山尽黄河入海流欲穷千里目更上一层楼"
    texts = [
        "Hello, World!",
        "hello world",
        "hello there",
        "!!",
        "??",
        "किताब",
        "कुतुब",
        poem,
        poem + "啊",
    ]
    assert groups_in(run(deduped(texts)), len(texts)).tolist() == [0, 0, 2, 3, 4, 5, 6, 7, 7]


def test_a_long_system_prompt_makes_no_copies_and_another_one_keeps_rows_apart(run):
    rules = " ".join(WORDS[:500])
    each = [("Hi you", "Hello"), ("Bye now", "Farewell"), ("hi, you", "Hello!")]
    rows = [{"messages": turns(*texts, system=rules)} for texts in each]
    path = write_rows([*rows, {"messages": turns(*each[0], system="Other rules")}])
    assert groups_in(run(deduped(path)), 4).tolist() == [0, 1, 0, 3]


def test_only_what_turns_say_is_compared(run):
    rows = [
        {"messages": [turn | {"country": f"land {n}", "time": n} for turn in turns("Hi", text)]}
        for n, text in enumerate(["Hello", "Hello", "Go away"])
    ]
    assert groups_in(run(deduped(write_rows(rows))), 3).tolist() == [0, 0, 2]


def test_the_numbers_in_records_count(run):
    rows = [{"doc": {"a": n, "b": [n * 77]}} for n in (0, 1, 2, 1)] + [
        {"doc": {key: []}} for key in "ab"
    ]
    source = {"path": write_rows(rows), "fields": {"doc": {"as": "record"}}}
    assert groups_in(run(deduped(source)), 6).tolist() == [0, 1, 2, 1, 4, 5]


def test_mistakes(run):
    with refused("`jaccard: 0.8`"):
        run(deduped(["a text"], similarity=0.9))
    with refused("compares words"):
        run(deduped(np.eye(3), jaccard=0.9))
    with refused("not both"):
        deduped(["a text"], jaccard=0.9, similarity=0.9)
    steps = {"load": {}, "chat": {"model": SMOL}, "dedupe": {"jaccard": 0.8}}
    with refused("compares words.*`load`"):
        run(tp.Pipeline(source=[{"messages": turns("a b", "c")}], steps=steps))


QUESTION = "Janet's ducks lay 16 eggs per day, and she eats three of them for breakfast."
CLEAN = "Nothing of the kind is said in this text, which is long enough to have a run."


def cleaned(source, against="test.jsonl", **settings):
    steps = {"load": {}, "decontaminate": {"against": against, **settings}}
    return tp.Pipeline(source=source, steps=steps, name="rows", split={"train": 1}, max_removed=1)


def test_a_row_that_quotes_the_benchmark_is_dropped_and_the_match_is_named(run):
    write_rows(
        [{"question": "Short?", "answer": "No"}, {"question": QUESTION, "answer": "9"}],
        "test.jsonl",
    )
    twelve = " ".join(re.findall(r"\w+", QUESTION)[:12])
    texts = [CLEAN, f"Well: {QUESTION.upper().replace(',', ' -')}", f"{twelve} more"]
    data = run(cleaned(texts))
    quote = "janet s ducks lay 16 eggs per day and she eats three of"
    assert data._version.dropped["decontaminate"] == [
        ["1", f'it shares "{quote}" with test.jsonl, line 2']
    ]
    assert "No text has 13 words in 1 row of the benchmark" in warned(data.summary)
    assert counts(run(cleaned([*texts, "New"]))) == {"load": 1, "decontaminate": 1}
    assert run(cleaned(texts, words=12)).ids == ["0"]
    write_rows([{"question": CLEAN}], "test.jsonl")
    assert run(cleaned(texts)).ids == ["1", "2"]


@pytest.mark.parametrize(
    "against", ["a.parquet", "b.csv", "c.txt", "d.json", ".", ["b.csv", "c.txt"]]
)
def test_every_text_of_a_benchmark_counts(run, against):
    Path("set").mkdir()
    pd.DataFrame({"n": [1], "choices": [{"text": ["no", QUESTION]}]}).to_parquet("set/a.parquet")
    pd.DataFrame({"n": [1], "answer": [QUESTION]}).to_csv("set/b.csv", sep=";", index=False)
    Path("set/c.txt").write_text(QUESTION.replace(" and ", "\nand "))
    write_rows([[{"messages": turns("Hi", QUESTION)}]], "set/d.json")
    paths = [f"set/{name}" for name in ([against] if isinstance(against, str) else against)]
    rows = [{"messages": turns(text, "Yes")} for text in (QUESTION, CLEAN)]
    assert run(cleaned(rows, paths)).ids == ["1"]


def test_a_benchmark_without_a_header_or_as_any_json(run):
    Path("bare.csv").write_text(f'"{QUESTION}",a,b,A\nAnother question?,c,d,B\n')
    write_rows([{"17": {"text": QUESTION, "more": ["a"]}}], "nested.json")
    write_rows([[QUESTION]], "list.json")
    write_rows([{QUESTION: "Four"}], "keys.json")
    for against in ("bare.csv", "nested.json", "list.json", "keys.json"):
        assert run(cleaned([QUESTION, CLEAN], against)).ids == ["1"]


def test_a_benchmark_that_could_drop_nothing_stops_the_run(run):
    with refused("does not exist"):
        run(cleaned([CLEAN]))
    write_rows([{"question": "Too short"}], "test.jsonl")
    with refused("has 13 words.*Lower `words:`"):
        run(cleaned([CLEAN]))
