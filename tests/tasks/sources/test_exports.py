import json
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import tensorprep as tp
from tests.helpers import command, counts, refused, write_lines

FORMATS = ["pt", "pt.gz", "npz", "safetensors", "parquet"]


def assert_reads_back(run, data, column, suffix):
    path = command("export", data.name, f"{column}.{suffix}", "--column", column)["path"]
    back = run(path, name="back")
    own = data.table(data[column]._table) if data[column]._table else data
    assert (back.ids, back.classes, back.splits) == (own.ids, own.classes, own.splits)
    assert (back.columns, back["load"].dtype) == (["load"], data[column].dtype)
    torch.testing.assert_close(back.labels, own.labels)
    if back["load"].dtype in (str, bytes):
        assert back["load"][:] == data[column][:]
    else:
        torch.testing.assert_close(back["load"][:], data[column][:], atol=0, rtol=0)
    return back


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_table_with_its_features_and_fitted_values(run, suffix):
    lines = [f"r{n},{n * 1.5},{'ab'[n % 2]},{['owl', 'wren', 'tit'][n % 3]}" for n in range(40)]
    source = {"path": write_lines("t.csv", ["name,x,kind,label", *lines]), "id": "name"}
    data = run(tp.Pipeline(source=source))
    back = assert_reads_back(run, data, "normalise", suffix)
    assert back.stats().pop("features") == ["x", "kind=a", "kind=b"]
    assert torch.equal(back.stats()["std"], data.stats()["std"])
    assert not counts(run(f"normalise.{suffix}", name="back"))


@pytest.mark.parametrize("suffix", ["pt", "npz", "safetensors", "parquet"])
def test_each_kind_of_column(run, suffix):
    @tp.step(expand=True)
    def parts(text):
        return [torch.full((1 + n, 2), len(text) / 3).bfloat16() for n in range(2)]

    def pictures(texts):
        return torch.stack([torch.full((3, 5, 3), len(text)).byte() for text in texts])

    steps = {"load": {}, "pictures": pictures, "parts": {"use": parts, "input": "load"}}
    data = run(tp.Pipeline(source=["é" * n for n in range(1, 20)], steps=steps))
    for column in ("load", "pictures", "parts"):
        assert_reads_back(run, data, column, suffix)


def test_raw_cells_stay_readable_and_lost_groups_are_told(run):
    lines = [f"p{n // 4},{2 * n},{'ab'[n % 2]}" for n in range(40)]
    run(tp.Pipeline(source={"path": write_lines("t.csv", ["who,x,kind", *lines]), "group": "who"}))
    back = run(command("export", "t", "cells.npz", "--column", "load")["path"])
    assert (
        command("show", "cells", "--rows", 1)["first_rows"]["cells"][0]["load"] == "x: 0, kind: a"
    )
    with refused("does not keep groups"):
        back.folds(2)


def test_the_loaders_target_is_exported_in_each_format(run):
    @tp.step(per_row=True)
    def notes(row):
        count = int(row)
        found = {"boxes": torch.ones(count % 3, 4), "labels": torch.arange(count % 3)}
        return found | {"mask": torch.full((2, 3), count).byte(), "words": "la" * count}

    source = {"data": (torch.arange(6.0)[:, None], torch.arange(6) % 2)}
    loaders = {"column": "load", "target": "notes.mask"}
    steps = {"load": {}, "notes": notes}
    data = run(tp.Pipeline(source=source, steps=steps, loaders=loaders, split={"train": 1}))
    for suffix in ("pt", "npz", "safetensors", "parquet"):
        assert command("export", data.name, f"masks.{suffix}")["target"] == "notes.mask"
        assert torch.equal(run(f"masks.{suffix}", name="back").labels, data["notes.mask"][:].long())
        command("export", data.name, f"all.{suffix}", "--target", "notes")
        back = run(f"all.{suffix}", name="back")
        assert torch.equal(back.labels, data.labels)
        assert torch.equal(back["load"][:], data["load"][:])
    given = next(iter(data.loader(None, target="notes")))[1]
    for found, target in zip(tp.load("all.pt")["train"]["targets"], given, strict=True):
        assert found.pop("words") == target.pop("words")
        torch.testing.assert_close(found, target)
    assert np.load("all.npz")["train_targets_labels_values"].tolist() == [1, 1, 2, 1, 1, 2]
    assert load_file("all.safetensors")["train.targets.boxes.shapes"][2].tolist() == [2, 4]
    assert pq.read_table("all.parquet")["targets.words"][2].as_py() == "lala"
    assert command("export", data.name, "own.pt", "--column", "notes.mask")["target"] is None
    command("export", data.name, "labels.pt", "--target", "")
    assert torch.equal(tp.load("labels.pt")["train"]["targets"], data.labels)


@pytest.mark.parametrize("suffix", FORMATS)
def test_one_long_text_or_id_pads_no_other(run, suffix):
    rows = [{"id": f"r{n}", "text": f"line {n}"} for n in range(150)]
    rows[7] = {"id": "i" * 20_000, "text": "é" * 30_000}
    source = {"path": write_lines("t.jsonl", map(json.dumps, rows)), "id": "id", "text": "text"}
    data = run(tp.Pipeline(source=source, steps={"load": {}}))
    assert_reads_back(run, data, "load", suffix)
    assert os.path.getsize(f"load.{suffix}") < 4 * os.path.getsize("t.jsonl")
    if suffix == "npz":
        assert {"val_inputs_utf8", "train_inputs_utf8", "test_ids_offsets"} < {*np.load("load.npz")}


def test_texts_of_like_length_are_strings_in_an_npz(run):
    data = run(tp.Pipeline(source=["a", "bb" * 9], steps={"load": {}}, split={"train": 1}))
    command("export", data.name, "few.npz")
    assert np.load("few.npz")["train_inputs"].tolist() == data["load"][:]
