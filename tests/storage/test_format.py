"""What the first release stored. Never change format-1/ or a literal here: migrate instead."""

import datetime
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorprep as tp
from tests.helpers import assert_same, command, computed, gc, said, verify
from tests.storage.released import resumable, snapshot

STORED = Path(__file__).parent / "format-1"


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def test_it_opens_whole():
    assert verify("--store", "store")["ok"]
    first = tp.open("photos", store="store", version="first")
    assert (first.version, first.classes) == ("fd21e0e1269c", ["cat", "dog"])
    assert first["named"][:2] == ["é6543", "é5616"]
    assert next(iter(first.loader(column="named")))[1].tolist() == [10, 10, 10, 11, 11, 11]
    assert [int(first["augment"].at_epoch(epoch)[2].sum()) for epoch in (0, 1)] == [6318, 5922]
    assert first.stats()["mean"].tolist() == pytest.approx([0.5510, 0.4555, 0.6087], abs=1e-4)
    table = tp.open("table", store="store")
    assert table["normalise"][3].tolist() == [0, 1, 0, 0, 1]
    assert table.transform([{"size": None, "colour": "red"}]).tolist() == [[0, 1, 0, 0, 1]]
    saved = tp.load("saved.pt")
    assert (saved["x"].tolist(), saved["day"]) == ([0, 1, 2], datetime.date(2026, 1, 31))


@pytest.mark.parametrize(
    ("name", "version"), [("photos", "83ced4a22059"), ("table", "f4cacc3f320f")]
)
def test_its_rows_are_reused_and_are_what_a_new_run_gives(run, name, version):
    again = run(f"{name}.yaml", name=name)
    assert (again.version, set(computed(again))) == (version, {0})
    assert_same(again, run(f"{name}.yaml", store="new"))


def formats_in(store):
    """The format that the store's marker states, and those that its `.pt` files state."""
    files = (torch.load(path, weights_only=True) for path in Path(store).rglob("*.pt"))
    marker = json.loads(Path(store, "tensorprep-store.json").read_text())
    return marker["format"], {file["metadata"]["format"] for file in files}


def test_reading_keeps_its_format_and_even_an_idle_run_raises_it(run):
    assert len(tp.open("table", store="store")["normalise"][:]) == 12
    assert verify("--store", "store")["ok"]
    assert formats_in("store") == (1, {1})
    assert set(computed(run("table.yaml", name="table"))) == {0}
    assert formats_in("store") == (3, {1})


def test_only_the_newest_format_is_written(run):
    run("table.yaml", store="new")
    tp.save(torch.ones(1), "new/saved.pt")
    assert formats_in("new") == (3, {3})


@pytest.mark.slow
def test_keys_and_splits(run):
    def first_key(source):
        store = Path(tempfile.mkdtemp(dir="."))
        run(tp.Pipeline(source=source, steps={"load": {}}), store=store)
        manifest = torch.load(next(store.glob("versions/*.pt")), weights_only=True)
        return manifest["keys"][0].numpy().tobytes().hex()

    assert [*map(first_key, ("photos", "table.csv", ["text"], np.ones((1, 2), np.float32)))] == [
        "e536375f1d6fbf90bb2dbfcb7834b5e6",
        "d43aadb4e418833e441b4c7b55eda2d5",
        "831c6831fdc9a309a4c66cc3cb2fa374",
        "b5a63a329aed2d6f652c59d4548ea618",
    ]
    run("photos")
    assert {name: step["key"] for name, step in command("show", "photos")["steps"].items()} == {
        "load": "daa4194562a60f84a5c71908ae4e72a6",
        "normalise": "226d41fd9b65b3bd372dac9549323d9a",
        "embed": "00f766a076f6f8e30c30812a8afb2f3c",
    }
    splits = [["train", "val", "test"].index(split) for split in run("table.csv").splits]
    assert splits == [0, 0, 2, 0, 1, 0, 0, 0, 1, 0, 0, 0]


def assert_equal(found, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
    elif isinstance(expected, dict):
        assert_equal([*found.items()], [*expected.items()])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair)
    else:
        assert found == expected


@pytest.mark.parametrize("name", sorted(path.stem for path in STORED.glob("kinds/*.yaml")))
def test_each_kind_of_source_and_step(run, name, monkeypatch):
    monkeypatch.chdir("kinds")
    pinned, data = torch.load("pinned.pt", weights_only=True)[name], tp.open(name, store="store")
    assert_equal(snapshot(data), pinned["snapshot"])
    (loader := resumable(data)).load_state_dict(pinned["state"])
    assert_equal([*loader, *loader], pinned["rest"])

    again = run(f"{name}.yaml", store="store", name=name, foreseen=False)
    assert (set(computed(again)), again.summary["rejected"]) == ({0}, pinned["rejected"])
    assert_equal(snapshot(again), pinned["snapshot"])
    if "int8" in data.columns:
        assert_only_int8_has_a_new_key(data, run(f"{name}.yaml", store="new", foreseen=False))
    elif name != "frozen":  # its fit is that of fewer rows
        assert_same(data, run(f"{name}.yaml", store="new", foreseen=False))


def assert_only_int8_has_a_new_key(old, new):
    """A new calibration uses all 8 bits, and the first release's used 7."""
    assert (new.ids, new.splits, new.classes) == (old.ids, old.splits, old.classes)
    for name in old.columns:
        assert (new._run.steps[name].key != old._run.steps[name].key) == (name == "int8")
        margin = 0.05 if name == "int8" else 1e-4
        torch.testing.assert_close(new[name][:], old[name][:], atol=margin, rtol=margin)
    for data, number in ((old, 1), (new, 3)):
        state = data._store.catalog.state_path("embed", data._run.steps["int8"].key)
        assert torch.load(state, weights_only=True)["metadata"]["format"] == number


def test_gc_leaves_every_kind_whole(monkeypatch):
    monkeypatch.chdir("kinds")
    assert gc("--store", "store")["files_merged"] > 0
    assert formats_in("store") == (3, {1, 3})
    assert verify("--store", "store")["ok"]
    for name, pinned in torch.load("pinned.pt", weights_only=True).items():
        assert_equal(snapshot(tp.open(name, store="store")), pinned["snapshot"])


def test_a_file_that_decodes_better_is_computed_alone_and_keeps_its_split(run, monkeypatch):
    monkeypatch.chdir("misread")
    old = tp.open("photos", store="store")
    assert torch.equal(old.transform(["photos/a/00.png"], "load")[0], old.row("a/00.png")["load"])
    new = run("photos.yaml", store="store", name="photos")
    assert (computed(new), len(new)) == ([9, 9], 13)  # eight profiles, and one file without its end
    for name in old.ids:
        before, after = old.row(name), new.row(name)
        assert (after["split"], after["drawn"]) == (before["split"], before["drawn"])
        assert torch.equal(after["load"], before["load"]) == (name[2:] > "08")
    (why,) = new.summary["warnings"]
    assert re.search("older tensorprep.*8 images.*can be read: a/unended.jpg", why)
    assert_same(new, run("photos.yaml", store="new"))


@pytest.mark.parametrize(("name", "why"), [("wrapped", "only wrap"), ("counted", "'passengerid'")])
def test_a_corrected_reading_says_why_once(run, name, why, monkeypatch):
    monkeypatch.chdir("misread")
    options = {"store": "store", "name": name, "keep_splits": True}  # a column is dropped
    first, second = (said(run(f"{name}.yaml", **options).summary) for _ in range(2))
    assert re.search(f"older tensorprep.*{why}", first)
    assert "older tensorprep" not in second


def test_a_step_that_holds_our_names_keeps_its_key(run):
    held = [getattr(tp, name) for name in ("Pipeline", "load", "open", "run", "save", "source")]
    step = {"use": lambda batch, held: batch, "held": held}
    run(tp.Pipeline(source=np.ones((9, 2), np.float32), steps={"load": {}, "own": step}))
    assert command("show", "data")["steps"]["own"]["key"] == "274638a6ecfa17980e8d2b04dfb82dd8"
