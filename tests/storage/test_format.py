"""What the first release stored. Never change format-1/ or a literal here: migrate instead."""

import datetime
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorprep as tp
from tensorprep.storage.store import Store
from tensorprep.storage.verify import verify
from tensorprep.tasks.sources.scan import sample_keys
from tests.helpers import assert_same, computed, plan_of


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path, dirs_exist_ok=True)


def test_it_opens_whole():
    assert verify(Store("store"))["ok"]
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


def test_row_keys():
    keys = [plan_of(name).source.keys[0] for name in ("photos", "table.csv")]
    keys += [*sample_keys(["text"]), *sample_keys(np.ones((1, 2), np.float32))]
    assert [key.tobytes().hex() for key in keys] == [
        "e536375f1d6fbf90bb2dbfcb7834b5e6",
        "d43aadb4e418833e441b4c7b55eda2d5",
        "831c6831fdc9a309a4c66cc3cb2fa374",
        "b5a63a329aed2d6f652c59d4548ea618",
    ]


def test_step_keys():
    assert {name: step.node.key for name, step in plan_of("photos").steps.items()} == {
        "load": "daa4194562a60f84a5c71908ae4e72a6",
        "normalise": "226d41fd9b65b3bd372dac9549323d9a",
        "embed": "00f766a076f6f8e30c30812a8afb2f3c",
    }


def test_splits():
    assert plan_of("table.csv").source.splits.tolist() == [0, 0, 2, 0, 1, 0, 0, 0, 1, 0, 0, 0]
