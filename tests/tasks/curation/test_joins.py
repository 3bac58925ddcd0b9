"""Rows look up more columns in other tables."""

import json
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorprep as tp
from tensorprep.tasks.sources.curation.keys import Ambiguity, as_key, match
from tests.helpers import (
    PIXELS_ONLY,
    counts,
    loaded,
    page_rows,
    planned,
    refused,
    said,
    warned,
    write_lines,
    write_tree,
)
from tests.sources import SOURCES, jsonl, loading, put

quick = settings(max_examples=25, derandomize=True, database=None, deadline=None)


def cells(data, column):
    return dict(zip(data.ids, data.meta[column].to_pylist(), strict=True))


def pets(*joins, steps=PIXELS_ONLY, shares=None, **source):
    return tp.Pipeline(source={"path": "set", "join": [*joins]} | source, steps=steps, split=shares)


@pytest.fixture
def tree():
    write_tree("cat/[1,2,3].png", "dog/[4,5,6].png")


def lines(wanted, keys, are_ids=True):
    found = match(*(as_key([pa.array(each)]) for each in (wanted, keys)), are_ids=are_ids)
    return [keys[line] if line >= 0 else None for line in found.lines]


KEYS = st.sampled_from([f"k{n}" for n in range(8)])
SIDES = st.dictionaries(
    KEYS, st.tuples(st.none() | st.integers(-3, 3), st.none() | st.sampled_from(["x", "y, z"]))
)


@quick
@given(st.lists(st.none() | KEYS, min_size=1, max_size=12), SIDES, SIDES, st.sampled_from([2, 99]))
def test_joins_equal_those_of_pandas(keys, first, second, page):
    rows = pd.DataFrame({"text": [f"row {n}" for n in range(len(keys))], "code": keys})
    expected = rows
    for name, side in {"a.csv": first, "b.csv": second}.items():
        frame = pd.DataFrame([(k, *v) for k, v in side.items()], columns=["code", "size", "word"])
        frame.to_csv(name, index=False)
        found = rows.merge(frame.astype(object), how="left", on="code", validate="many_to_one")
        expected = found.combine_first(expected)
    rows.to_csv("rows.csv", index=False)
    joins = [{"path": name, "key": "code"} for name in ("a.csv", "b.csv")]
    with page_rows(page):
        meta = loaded({"path": "rows.csv", "text": "text", "join": joins}).meta
    for column in ("code", "size", "word"):
        assert meta[column].to_pylist() == [None if pd.isna(v) else v for v in expected[column]]


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ("007", "7"),
        ("7", "007"),
        ("7", "7.0"),
        ("Anna Lee", "anna  LEE"),
        ("AB12", "AB 12"),
        ("caf\u00e9", "CAFE\u0301"),
        ("2024-01-31", "2024-01-31 00:00:00"),
        ("cat/1.jpg", "1.jpg"),
        ("cat/1.jpg", "1"),
        ("cat/1.jpg", "cat/1"),
        ("cat/001.JPG", "1"),
        ("cat/my cat.jpg", "My Cat"),
        ("cat/1.jpg", "C:\\pets\\cat\\1.jpg"),
        ("cat/1.jpg", "./cat/1.jpg"),
        ("train/cat/1.jpg", "cat/1.jpg"),
        ("cat/a.b.jpg", "a.b"),
        ("1", "1.jpg"),
    ],
)
def test_keys_match_as_people_type_them(row, key):
    assert lines([row, "other"], ["none", key]) == [key, None]


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ("cat/1.jpg", "dog/1.jpg"),
        ("cat/1.jpg", "1.png"),
        ("3.5", "3"),
        ("70", "7"),
        ("AC/DC", "DC"),
        ("a.org", "a"),
        ("11.jpg", "1.jpg"),
    ],
)
def test_other_keys_do_not(row, key):
    assert lines([row], [key]) == [None]


@quick
@given(
    st.permutations(["7", "007", "07", "a", "A"]), st.integers(1, 5), st.sampled_from(["", ".png"])
)
def test_an_exact_match_wins(words, count, suffix):
    found = lines([word + suffix for word in sorted(words)], words[:count])
    assert found == [word if word in words[:count] else None for word in sorted(words)]


@quick
@given(st.data(), st.sets(st.integers(0, 999), min_size=1, max_size=8))
def test_any_mix_of_spellings_finds_the_same_lines(drawn, numbers):
    ways = ["{}", "{:04}", "{}.JPG", "Set/{}", "x/set/{:03}.jpg", " {} "]
    keys = [drawn.draw(st.sampled_from(ways)).format(number) for number in numbers]
    assert lines([f"set/{number:03}.jpg" for number in numbers], keys[::-1]) == keys


def test_many_rows_share_a_line_of_a_column_but_not_of_a_file():
    assert lines(["Anna", "anna", None], ["Anna"], are_ids=False) == ["Anna", "Anna", None]
    assert lines(["a/1.png", "a/1.png"], ["1"], are_ids=False) == ["1", "1"]
    for wanted, keys in [(["a/1.png", "b/1.png"], ["1"]), (["07"], ["7", "007"])]:
        with pytest.raises(Ambiguity):
            lines(wanted, keys)


def test_case_tells_codes_apart():
    assert lines(["aB3x", "Ab3X", " zY1q"], ["aB3x", "zY1q"], are_ids=False) == [
        "aB3x",
        None,
        "zY1q",
    ]


def test_ignored_keys_and_columns_can_be_used_but_are_not_stored(run):
    write_lines("t.csv", ["text,email,day", "a,HIDDEN1,2024-01-01", "b,hidden2,2024-01-02"])
    side = pd.DataFrame({"email": ["hidden1", "hidden2", "hidden3"], "note": ["x", "hidden", "x"]})
    join = {"data": side.set_index("email"), "key": "email", "columns": {"note": "ignore"}}
    source = {"path": "t.csv", "text": "text", "time": "day", "join": join, "where": "note = 'x'"}
    source |= {"columns": {"email": "ignore", "day": "ignore"}}
    data = run(tp.Pipeline(source=source, steps={"load": {}}))
    assert (data["load"][:], data.meta.column_names) == (["a"], ["id", "split", "label"])
    stored = b"".join(file.read_bytes() for file in Path(".tensorprep").rglob("*.*")).lower()
    assert (b"email" in stored, b"hidden" in stored) == (True, False)


def test_the_run_says_what_a_join_matched(run, tree):
    write_lines("set/meta.csv", ["File,Quality", "cat/1.png,5", "2,4", "03.PNG,1", "9.png,2"])
    data = run(pets({"path": "set/meta.csv", "key": "file"}))
    assert data.meta["quality"].to_pylist() == [5, 4, 1, None, None, None]
    assert (
        "Joined meta.csv by id: 3 of 6 rows matched, 1 in another spelling, such as '03.PNG' for "
        "'cat/3.png'; 1 line matched no row, such as '9.png'. It adds quality."
    ) in said(data.summary)
    assert (warned(data.summary), data.summary["ignored"]) == ("", 0)


def test_two_lines_for_a_row_stop_the_run(tree):
    write_lines("meta.csv", ["file,quality", "1,5", "9,1", "9,2"])
    pipeline = pets({"path": "meta.csv", "key": "file"})
    assert tp.plan(pipeline)["rows"] == 6
    write_lines("meta.csv", ["file,quality", "1,5", "2,1", "1,4"])
    with refused(r"'cat/1.png' matches two lines: meta.csv, line 2 .* meta.csv, line 4"):
        tp.plan(pipeline)


def test_correcting_a_label_computes_nothing(run, tree):
    write_lines("fixes.csv", ["file,label"])
    first = run(pipeline := pets({"path": "fixes.csv", "key": "file"}))
    assert (first.classes, first.labels.tolist()) == (["cat", "dog"], [0, 0, 0, 1, 1, 1])
    write_lines("fixes.csv", ["file,label", "2,dog", "6,fox", "1,"])
    data = run(pipeline)
    assert (data.labels.tolist(), counts(data)) == ([0, 1, 0, 1, 1, 2], {})
    assert (data.splits, data.classes) == (first.splits, ["cat", "dog", "fox"])
    assert "It replaces label in 2 rows" in said(data.summary)


def test_a_joined_column_is_the_label_the_group_and_the_split(run, tree):
    rows = [f"{n},{n * 1.5},p{n // 2},{'test' if n < 2 else 'train'}" for n in range(1, 6)]
    write_lines("meta.csv", ["file,weight,owner,side", *rows])
    join = {"path": "meta.csv", "key": "file"}
    data = run(pets(join, label="weight", split="side"))
    assert (data.labels.tolist(), data.classes) == ([1.5, 3, 4.5, 6, 7.5], [])
    assert data.splits == ["test"] + ["train"] * 4
    assert [row["id"] for row in data.summary["rejected"]] == ["dog/6.png"]
    join["columns"] = {"side": "ignore"}
    for seed in range(4):
        pipeline = pets(join, group="owner", shares={"test": 0.5, "seed": seed})
        splits = run(pipeline, name=f"seed{seed}").splits
        assert (splits[1], splits[3]) == (splits[2], splits[4])


@pytest.mark.parametrize(
    "fields",
    [{"caption": "caption"}, ["image", "caption"], {"image": "**/*.png", "caption": None}],
)
def test_correcting_a_caption_computes_that_rows_text_steps(run, tree, fields):
    captions = {n: f"A pet, number {n} " for n in range(1, 7)}
    steps = {"image": {"use": "load", "size": 8}, "caption": {"use": "load"}}
    steps["length"] = lambda texts: torch.tensor([*map(len, texts)])

    def corrected():
        put("captions.jsonl", jsonl({"file": n, "caption": c} for n, c in captions.items()))
        return run(pets({"path": "captions.jsonl", "key": "file"}, fields=fields, steps=steps))

    first = corrected()
    assert first["caption"][:] == [*captions.values()]
    captions[3] = "A cat"
    data = corrected()
    assert (counts(data), data["length"][2], data.splits) == (
        {"caption": 1, "length": 1},
        5,
        first.splits,
    )


def test_a_later_join_wins_and_may_go_by_an_earlier_ones_column(run, tree):
    write_lines("meta.csv", ["file;by;price", "1;Anna;1,5", "2;bo;1.234,5", "3;Cy;2"])
    write_lines("fixes.csv", ["file,price,by", "2,1.234,", "4,7,Anna"])
    people = pd.DataFrame({"name": ["Anna", "Bo"], "id": [11, 12], "country": ["NA", "FR"]})
    files = [{"path": name, "key": "file"} for name in ("meta.csv", "fixes.csv")]
    data = run(pets(*files, {"data": people, "key": "name", "matches": "by"}))
    assert data.meta["price"].to_pylist() == [1.5, 1.234, 2, 7, None, None]
    assert data.meta["country"].to_pylist() == ["NA", "FR", None, "NA", None, None]
    assert (data.meta["joined_id"][1].as_py(), data.ids[1]) == (12, "cat/2.png")


def test_a_join_corrects_a_tables_own_features_and_adds_those_that_are_named(run):
    write_lines(
        "t.csv", ["id;size;colour;label", *(f"r{n};{n},5;red;{'ab'[n % 2]}" for n in range(6))]
    )
    first = run(tp.Pipeline(source={"path": "t.csv", "id": "id"}, steps={"load": {}}))
    write_lines("fixes.csv", ["id,size,label,age,note", "R2,9.25,b,3,checked"])
    source = {"path": "t.csv", "id": "id", "join": {"path": "fixes.csv", "key": "id"}}
    data = run(tp.Pipeline(source=source, steps={"load": {}}))
    assert (data["load"][:, 0].tolist()[1:4], counts(data)) == ([1.5, 9.25, 3.5], {"load": 1})
    assert (data.labels[2], data.splits) == (1, first.splits)
    assert data.meta.column_names == ["id", "split", "label", "age", "note"]
    assert loaded(source | {"columns": {"age": "number"}})["load"].shape == (6, 3)


def test_a_key_of_several_columns_and_a_query():
    rows = [
        {"text": f"t{n}", "shop": "ab"[n % 2], "day": f"2024-01-0{n // 2 + 1}"} for n in range(4)
    ]
    with sqlite3.connect("w.db") as database:
        database.execute("create table weather (shop, day, rain)")
        database.execute(
            "insert into weather values ('A', '2024-01-02', 3), ('b', '2024-01-01', 4)"
        )
    join = {"path": "sqlite:///w.db", "query": "select * from weather", "key": ["shop", "day"]}
    data = loaded({"data": rows, "text": "text", "join": [join]})
    assert data.meta["rain"].to_pylist() == [None, 4, 3, None]


def test_joined_records_and_lists(run, tree):
    rows = [{"file": n, "doc": {"n": n}, "tags": ["a", "b"][: n % 2 + 1]} for n in range(1, 7)]
    put("meta.jsonl", jsonl(rows))
    put("fixes.jsonl", jsonl([{"file": 2, "doc": {"m": [1]}, "tags": ["c"]}]))
    joins = ({"path": name, "key": "file"} for name in ("meta.jsonl", "fixes.jsonl"))
    steps = {"image": {"use": "load"}, "doc": {"use": "load"}}
    data = run(pets(*joins, label="tags", fields={"doc": {"as": "record"}}, steps=steps))
    assert data["doc"][:3] == [{"n": 1}, {"m": [1]}, {"n": 3}]
    assert data.meta["label"].to_pylist()[:3] == [["a", "b"], ["c"], ["a", "b"]]
    assert json.loads(data.meta["doc"][1].as_py()) == {"m": [1]}


@pytest.mark.parametrize("kind", SOURCES)
def test_any_kind_of_source_is_joined_and_filtered(run, kind):
    source = {"path": "set"} | SOURCES[kind](Path("set"))
    whole = run(loading(source), foreseen=False)
    ranks = pd.DataFrame({"row": whole.ids, "rank": np.arange(len(whole))})
    ranks.to_csv("ranks.csv", index=False)
    join = {"path": "ranks.csv", "key": "row", "matches": "id"}
    data = run(loading(source | {"join": join, "where": "rank % 3 > 0"}), foreseen=False)
    kept = [row for row in range(len(whole)) if row % 3]
    assert (cells(data, "rank"), counts(data)) == ({whole.ids[row]: row for row in kept}, {})
    assert data.meta.select(["split", "label"]) == whole.meta.select(["split", "label"]).take(kept)


@pytest.mark.parametrize(
    ("join", "message"),
    [
        ({"path": "nowhere.csv", "key": "a"}, "nowhere.csv does not exist"),
        ({"path": "side.csv", "key": "nmae"}, "side.csv has no column 'nmae'.*'name'"),
        ({"path": "side.csv", "key": "name"}, "no column 'name'.*`matches:`.*id, text, who"),
        ({"path": "side.csv", "key": "name", "matches": "woh"}, "Did you mean 'who'"),
        ({"path": "side.csv"}, "key: this setting is required"),
        ("side.csv", "needs its key"),
        ({"query": "select 1", "key": "a"}, "needs a `path`"),
    ],
)
def test_mistakes(join, message):
    write_lines("rows.csv", ["text,who", "Hello,1", "Bye,0"])
    write_lines("side.csv", ["name,age", "0,5"])
    with refused(message):
        planned({"path": "rows.csv", "text": "text", "join": [join]})


def test_dates_with_two_readings_stop_only_what_reads_them(run, tree):
    write_lines("meta.csv", ["file,taken", "1,01/02/2024", "2,03/04/2024"])
    join = {"path": "meta.csv", "key": "file"}
    with refused("the join's `day_first: true`"):
        run(pets(join)).where("taken > '2024-03-01'")
    with refused("the join's `day_first: true`"):
        run(pets(join, where="taken > '2024-03-01'"))
    assert run(pets(join | {"day_first": True})).where("month(taken) = 4").ids == ["cat/2.png"]


def test_a_line_that_cannot_be_read_is_rejected_and_a_useless_join_is_pointed_out(tree):
    write_lines("meta.csv", ["file,quality", "x,1", "y,2", "1,2,3", "z,4"])
    summary = tp.plan(pets({"path": "meta.csv", "key": "file"}))
    assert [row["id"] for row in summary["rejected"]] == ["meta.csv, line 4"]
    assert "its keys are like 'x', and the rows' like 'cat/1.png'" in warned(summary)


def test_a_table_that_names_its_files_by_number_is_never_joined_by_position(tree):
    write_lines("set/list.csv", ["image_id,label", "3,a", "1,b", "2,a"])
    write_lines("meta.csv", ["row,quality", "1,5"])
    source = {"path": "set", "label": "label", "join": {"path": "meta.csv", "key": "row"}}
    with refused("`matches:` to one of the rows' columns: image_id"):
        planned(source)
    source["join"]["matches"] = "image_id"
    assert cells(loaded(source), "quality") == {"3": None, "1": 5, "2": None}


def test_rows_without_a_group_are_pointed_out(tree):
    write_lines("meta.csv", ["file,owner", *(f"{n},p{n // 2}" for n in range(1, 5))])
    plan = tp.plan(pets({"path": "meta.csv", "key": "file"}, group="owner"))
    assert any("`group` is empty in 2 rows" in warning for warning in plan["warnings"])
