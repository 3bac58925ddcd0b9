"""Several sources in one dataset."""

from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch

import tensorprep as tp
from tests.helpers import (
    PIXELS_ONLY,
    assert_same,
    command,
    counts,
    loaded,
    planned,
    refused,
    said,
    write_lines,
    write_photos,
)
from tests.sources import SOURCES, jsonl, loading, put

LOAD = {"load": {}}


def test_classes_go_by_name_and_rows_keep_their_splits_and_their_work(run):
    write_photos(Path("a"), 12, classes=("cat", "dog"))
    write_photos(Path("b"), 12, start=12, classes=("ant", "dog"))
    alone = [run(tp.Pipeline(source=name, steps=PIXELS_ONLY)) for name in "ab"]
    data = run(tp.Pipeline(source={"parts": {"a": "a", "b": "b"}}, steps=PIXELS_ONLY))
    assert (data.classes, counts(data)) == (["ant", "cat", "dog"], {})
    assert data.ids == [f"{part.name}/{row}" for part in alone for row in part.ids]
    assert [data.classes[label] for label in data.labels] == [row.split("/")[1] for row in data.ids]
    assert data.splits == alone[0].splits + alone[1].splits
    assert torch.equal(data.where("part = 'b'")["load"][:], alone[1]["load"][:])
    assert data.meta.column_names == ["id", "split", "label", "part"]


@pytest.mark.parametrize("kind", SOURCES)
def test_any_kind_of_source_is_a_part(run, kind):
    source = {"path": "set"} | SOURCES[kind](Path("set"))
    pipeline = loading(source)
    both = tp.Pipeline(source={"parts": {"x": source, "y": source}}, steps=pipeline.steps)
    data, alone = run(both, foreseen=False), run(pipeline, foreseen=False)
    assert (counts(alone), data.splits, data.classes) == ({}, alone.splits * 2, alone.classes)
    assert torch.equal(data.labels, torch.cat([alone.labels] * 2))


def corpus(**source):
    put("web.jsonl", jsonl({"body": f"web {n}", "year": 2000 + n, "site": n} for n in range(5)))
    write_lines("books/train.csv", ["text,year,site", "book 0,1900.5,shelf", "book 1,,"])
    write_lines("books/test.csv", ["text,year,site", "web 1,1800,shelf"])
    parts = {
        "web": {"path": "web.jsonl", "text": "body"},
        "books": {"path": "books", "text": "text"},
    }
    return {"parts": parts} | source


def test_metadata_is_laid_together_and_own_splits_stay():
    data = loaded(corpus())
    assert data.ids[4:6] == ["web/4", "books/train.csv:0"]
    assert data.meta["year"].to_pylist()[4:] == [2004, 1900.5, None, 1800]
    assert data.meta["site"].to_pylist()[4:] == ["4", "shelf", None, "shelf"]
    assert (data.splits[5:], data.splits[1]) == (["train", "train", "test"], "test")
    assert "Splits come from the source in books, and are drawn" in said(data.summary)


def test_a_join_and_a_condition_apply_to_all_parts():
    write_lines("m.csv", ["row,good", "web/1,yes", "web/3,no", "books/test.csv:0,yes"])
    join = {"path": "m.csv", "key": "row"}
    data = loaded(corpus(join=join, label="good", where="good IS NOT NULL AND year <> 2001"))
    assert (data["load"][:], data.labels.tolist()) == (["web 3", "web 1"], [0, 1])


def shops(**source):
    write_lines("a.csv", ["text,sku,size,email", "a,A1,01,hidden-1"])
    write_lines("b.csv", ["text,sku,size,email", "bb,1.10,1e3,hidden-2", "c,2.50,5,hidden-3"])
    parts = {name: {"path": f"{name}.csv", "text": "text"} for name in source.pop("names", "ab")}
    return {"parts": parts} | source


@pytest.mark.parametrize("names", ["ab", "b"])
def test_keys_and_texts_stay_as_they_are_written(names):
    write_lines("j.csv", ["sku,found", "1.10,ten", "1.1,one"])
    meta = loaded(shops(join={"path": "j.csv", "key": "sku"}, names=names)).meta
    assert meta["found"].to_pylist()[-2:] == ["ten", None]
    assert meta["size"].to_pylist() == (["01", "1e3", "5"] if names == "ab" else [1000, 5])


@pytest.mark.parametrize("inside", [False, True])
def test_a_condition_reads_texts_and_ignored_columns_which_are_not_stored(run, inside):
    source = shops(where="length(text) = 1 AND email NOT LIKE '%3'")
    for holder in source["parts"].values() if inside else [source]:
        holder["columns"] = {"email": "ignore"}
    data = run(tp.Pipeline(source=source, steps=LOAD))
    assert (data["load"][:], data.meta.column_names[3:]) == (["a"], ["part", "sku", "size"])
    assert len(data.where("text = 'a'")) == 1
    stored = b"".join(file.read_bytes() for file in Path(".tensorprep").rglob("*.*"))
    assert (b"email" in stored, b"hidden-" in stored) == (True, False)


def test_roles_beside_the_parts_take_columns_out_of_their_features(run):
    for name, n in {"a": 1, "b": 2}.items():
        write_lines(
            f"{name}.csv", ["x,zip,y,shop,day,note", f"{n}.5,{n},c{n},s{n},2024-01-0{n},hi"]
        )
    roles = {"label": "y", "group": "shop", "time": "day"}
    roles |= {"columns": {"note": "ignore", "zip": "category"}}
    data = run(tp.Pipeline(source={"parts": {"a": "a.csv", "b": "b.csv"}} | roles, steps=LOAD))
    alone = run(tp.Pipeline(source={"path": "a.csv"} | roles, steps=LOAD))
    assert (data.classes, data.meta.column_names[3:]) == (["c1", "c2"], ["part", "shop", "day"])
    assert (data["load"][:1].tolist(), counts(alone)) == (alone["load"][:].tolist(), {})


def test_the_saved_pipeline_gives_the_version_again_and_a_part_may_go(run):
    data = run(tp.Pipeline(source=corpus(), steps={"load": {}}))
    (saved,) = command("show", "data", "--save", "again")["saved"]
    assert_same(tp.run(saved, store="other", quiet=True), data)
    books = {"parts": {"books": corpus()["parts"]["books"]}}
    assert len(run(tp.Pipeline(source=books, steps={"load": {}}))) == 3


def test_parts_in_memory_and_behind_a_url(tmp_path):
    fsspec.filesystem("memory").pipe(
        f"{tmp_path.name}/t.jsonl", b'{"text": "far", "label": ["b", "c"]}'
    )
    near = [{"text": "near", "label": "a"}]
    parts = {"far": {"path": f"memory://{tmp_path.name}/t.jsonl"}, "near": {"data": near}}
    data = loaded({"parts": {name: part | {"text": "text"} for name, part in parts.items()}})
    assert (data["load"][:], data.labels.tolist()) == (["far", "near"], [[0, 1, 1], [1, 0, 0]])


ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"parts": {"a": ONES, "b": ["text"]}}, "'b' are text.*but those of 'a' are array"),
        (
            {"parts": {"a": pd.DataFrame({"x": [0.5]}), "b": pd.DataFrame({"y": [0.5]})}},
            r"features \(y as a number\), but",
        ),
        ({"parts": {"a": ONES, "b": ONES[:, :2]}}, "Give all parts the same fields"),
        (
            {"parts": {"a": (ONES, np.arange(2)), "b": ONES}},
            "'a' has classes, but 'b' has no labels",
        ),
        ({"parts": {"a": "nowhere"}}, "In the part 'a': The source .* does not exist"),
        ({"parts": {"a": {"path": "x", "txet": "y"}}}, "source.parts.a: unknown key 'txet'"),
        ({"parts": {"a/b": "x"}}, "cannot name a part"),
        ({"parts": {"a": "x"}, "text": "body"}, "Set it in each part"),
    ],
)
def test_mistakes(source, message):
    with refused(message):
        planned(source)
