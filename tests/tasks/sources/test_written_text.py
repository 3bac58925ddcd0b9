"""A text comes out as it was written, in whatever file and encoding."""

import csv
from pathlib import Path

import pandas as pd
import pytest

import tensorprep as tp
from tensorprep.tasks.core.files.text import read_text
from tests.helpers import counts, loaded, page_rows, planned, refused, said, write_lines

TEXTS = ["def f(x):\n", "    return x\n\n", " yes", "cafe\u0301\u3000", 'a "b", c\t', "plain"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.parquet", pd.DataFrame.to_parquet),
        ("t.feather", pd.DataFrame.to_feather),
        ("t.json", lambda frame, name: frame.to_json(name, orient="records")),
        ("t.xlsx", lambda frame, name: frame.to_excel(name, index=False)),
        ("t.csv", lambda frame, name: frame.to_csv(name, index=False, quoting=csv.QUOTE_ALL)),
    ],
)
def test_cells(name, write):
    write(frame := pd.DataFrame({"text": TEXTS, "label": [" a", "b "] * 3}), name)
    for source in ({"path": name, "text": "text"}, {"data": frame, "fields": ["text"]}):
        data = loaded(source)
        assert (data["load"][:], data.classes) == (TEXTS, ["a", "b"])
    assert (data.transform(TEXTS), data.row(" yes")["id"]) == (TEXTS, "2")


@pytest.mark.parametrize("rows", [2, 1000])
def test_only_the_padding_of_an_unquoted_cell_goes(rows):
    lines = ["n , text", '1,  " kept " ', "2,  trimmed\xa0 ", ",", '3,"two\n lines\n"'] * 3
    for name in ("set/a.csv", "set/b.csv"):
        write_lines(name, lines)
    with page_rows(rows):
        assert loaded({"path": "set", "text": "text"})["load"][:] == [
            *[" kept ", "trimmed", "two\n lines\n"] * 6
        ]


def test_files_lose_their_mark_and_last_line_end():
    Path("set").mkdir()
    Path("set/a.txt").write_bytes("\ufeff  if x:\r\n\tpass \r\n\r\n".encode())
    assert loaded("set")["load"][:] == ["  if x:\n\tpass \n"]
    assert loaded({"path": "set", "whole_files": False})["load"][:] == ["  if x:", "\tpass "]
    words = loaded(write_lines("words.txt", [" cat", "cat", "cat"]))
    assert (words.ids, words["load"][:]) == (["cat", "'cat'"], [" cat", "cat"])


def test_padding_changes_a_rows_key_and_not_its_split(run):
    texts = [f"text {n}" for n in range(60)]
    before = run(tp.Pipeline(source=texts, steps={"load": {}}))
    padded = [f"{text}\n" for text in texts[:40]] + texts[40:] + [" text 0"]
    after = run(tp.Pipeline(source=padded, steps={"load": {}}))
    assert (counts(after), after.splits) == ({"load": 41}, [*before.splits, before.splits[0]])


@pytest.mark.parametrize("title", [[], ["Transcripts", ""]])
@pytest.mark.parametrize("mark", "|\t")
def test_stray_quotes_join_no_rows(mark, title):
    texts = ['"Well, she said', "one", 'and so on."', "two", "three"]
    lines = [*title, f"id{mark}text", *(f"A{n}{mark}{text}" for n, text in enumerate(texts))]
    assert loaded({"path": write_lines("t.csv", lines), "text": "text"})["load"][:] == texts


def test_a_stray_quote_among_real_ones_stops_the_run():
    lines = ["n,text", '1,"a, b"', '2,"never', "3,fine", '4,15"', "5,last"]
    with refused("line 3 of t.csv would join"):
        planned({"path": write_lines("t.csv", lines), "text": "text"})
    lines[2:5] = ['2,"\nstarts below"']
    assert planned({"path": write_lines("t.csv", lines), "text": "text"})["rows"] == 3


def table(words, encoding):
    lines = ["x,label", *(f"{n * 0.37:.2f},{words[n % len(words)]}" for n in range(300))]
    Path("t.csv").write_bytes("\r\n".join(lines).encode(encoding))
    return "t.csv"


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ["Genève", "Bern"]),
        ("cp1252", ["µg/m³", "°C", "m²"]),
        ("cp1252", ["São Paulo", "Málaga", "Århus", "Köln"]),
        ("cp1252", ["città", "perché", "più"]),
        ("cp1252", ["è qui", "à Paris"]),
        ("cp1252", ["£5 off", "it\u2019s"]),
        ("cp1252", ["Tromsø", "Acme™", "½", "España"]),
        ("cp949", ["고양이", "개"]),
    ],
)
def test_code_pages_that_are_read(encoding, words):
    plan = planned(table(words, encoding))
    assert (sorted(plan["classes"]), f"read as {encoding}" in said(plan)) == (sorted(words), True)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["да", "нет"]),
        ("cp1251", ["Київ", "Львів"]),
        ("cp1250", ["Łódź", "Kraków"]),
        ("cp1250", ["Gdańsk", "Poznań"]),
        ("cp1250", ["mężczyzna", "kobieta"]),
        ("cp932", ["東京", "大阪"]),
        ("cp932", ["男", "女"]),
        ("cp932", ["はい", "いいえ"]),
    ],
)
def test_code_pages_that_have_to_be_named(encoding, words):
    with refused(f"`encoding: {encoding}`"):
        planned(table(words, encoding))
    assert sorted(planned({"path": "t.csv", "encoding": encoding})["classes"]) == sorted(words)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_down_and_across_the_edge_of_a_piece(encoding):
    text = "plain\n" * (2**20 // 6) + "abcédaire\n" + "plain\n" * 9
    Path("t.txt").write_text(text, encoding)
    assert read_text("t.txt", None)[0] == text


@pytest.mark.parametrize("mark", ",|\t")
def test_a_writer_that_quotes_is_believed(mark):
    texts = ['say "x"', f"a{mark}b", f"Hi{mark} all\nthanks", "plain"] * 3
    pd.DataFrame({"text": texts, "label": "a"}).to_csv("t.csv", sep=mark, index=False)
    assert loaded({"path": "t.csv", "text": "text"})["load"][:] == texts


def test_a_sample_of_utf8_that_ends_inside_a_character():
    Path("t.txt").write_text(text := "猫と犬\n" * 2**19)
    assert read_text("t.txt", None) == (text, None)
