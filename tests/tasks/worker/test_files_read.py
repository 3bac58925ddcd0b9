"""A row is computed again when a file that it read has changed, and no other row is."""

import functools
import json
import os
import shutil
import sqlite3
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import torch

import tensorprep as tp
from tensorprep.tasks.worker.rekeying import Rekeyer
from tests.helpers import artifacts, assert_same, command, counts, gc, reasons, refused, verify

ROWS = 12


@pytest.fixture(autouse=True)
def _gains(_own_folder):
    Path("gains").mkdir()
    for n in range(ROWS):
        Path(f"gains/{n}.txt").write_text("1")


def gain(row):
    return float(Path(f"gains/{int(row[0])}.txt").read_text())


@tp.step(per_row=True)
def by_row(row):
    return row * gain(row)


def by_batch(batch):
    return (
        batch
        * torch.tensor([np.loadtxt(f"gains/{int(n)}.txt").item() for n in batch[:, :1]])[:, None]
    )


def on_threads(batch):
    with ThreadPoolExecutor(2) as pool:
        return batch * torch.tensor([*pool.map(gain, batch)])[:, None]


def rows(**steps):
    source = torch.stack([torch.arange(float(ROWS)), torch.ones(ROWS)], 1)
    return tp.Pipeline(source=source, steps={"load": {}} | steps, split={"train": 1})


def gains_in(data, column="mine"):
    return data[column][:][:, 1].tolist()


def with_gain(row, value):
    return [value if n == row else 1 for n in range(ROWS)]


@pytest.mark.slow
@pytest.mark.parametrize("step", [by_row, by_batch, on_threads])
def test_only_the_row_that_read_a_changed_file_is_computed(run, step):
    pipeline = rows(mine=step, below=lambda batch: torch.stack([*batch]))
    first = run(pipeline, foreseen=False)
    assert (counts(first), counts(run(pipeline))) == (dict.fromkeys(first.columns, ROWS), {})
    Path("gains/7.txt").write_text("3")
    second = run(pipeline)
    assert (counts(second), gains_in(second, "below")) == ({"mine": 1, "below": 1}, with_gain(7, 3))
    assert reasons(second)[1:] == ["1 row whose files changed"] * 2
    assert gains_in(tp.open("data", version=first.version), "below") == [1] * ROWS
    assert_same(second, run(pipeline, store="empty", foreseen=False))
    Path("gains/7.txt").write_text("1")
    back = run(pipeline)
    assert (back.version, counts(back)) == (first.version, {})


@tp.step(expand=True)
def repeated(row):
    return [row] * int(gain(row))


def noisy(image):
    return image + gain([torch.randint(2, [])]) + torch.rand([])


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        {"mine": {"use": by_row, "keep": False}, "normalise": {}},
        {"mine": repeated, "pool": {}},
        {"mine": {"use": "augment", "transforms": [noisy], "epochs": 3}},
        {"mine": by_batch, "drawn": lambda batch, seeds: batch + seeds[:, None] % 7},
        {"mine": by_batch, "big": lambda b: b[:, 1] < 2, "filter": {}, "last": lambda b: b | True},
    ],
    ids=["unstored", "expansion", "epochs", "seeds", "filter"],
)
def test_any_place_in_the_graph_gives_what_an_empty_store_would(run, steps):
    first = run(pipeline := rows(**steps), foreseen=False)
    Path("gains/1.txt").write_text("3")
    second = run(pipeline, foreseen=False)
    assert first.version != second.version
    assert_same(second, run(pipeline, store="empty", foreseen=False), second.summary["tables"])
    command("copy", "data", "copy")
    del first
    gc()
    assert verify()["ok"]
    assert counts(run(pipeline)) == counts(run(pipeline, store="copy")) == {}


@pytest.mark.parametrize("is_there", [lambda path: True, os.path.exists, Path.is_file])
def test_a_file_that_was_looked_for_and_a_folder_that_was_listed(run, is_there):
    @tp.step(per_row=True)
    def optional(row):
        with suppress(FileNotFoundError):
            if is_there(path := Path(f"extra/{int(row[0])}")):
                return row * float(path.read_text())
        return row

    listed = {"use": lambda batch: batch * len(os.listdir("gains")), "input": "load"}
    run(pipeline := rows(mine=optional, listed=listed), foreseen=False)
    Path("extra").mkdir()
    Path("extra/4").write_text("5")
    assert counts(data := run(pipeline)) == {"mine": 1}
    assert gains_in(data) == with_gain(4, 5)
    Path("gains/new.txt").touch()
    assert gains_in(run(pipeline), "listed") == [ROWS + 1] * ROWS


CACHED = """
import functools, pathlib

@functools.cache
def gain(name):
    return float(pathlib.Path(f"gains/{name}.txt").read_text())

def shared(batch):
    return batch * gain(0)

def shared_too(batch):
    return batch * gain(0) + 0

def if_there(batch):
    def or_one(name):
        try:
            return gain(name)
        except FileNotFoundError:
            return 1
    return batch * batch.new_tensor([[or_one(int(n) % 3)] for n in batch[:, 0]])

def by_group(batch, groups):
    return batch * batch.new_tensor([[gain(int(n) % groups)] for n in batch[:, 0]])
"""


def test_a_file_that_is_read_once_and_then_held_counts_for_every_row(run):
    Path("held.py").write_text(CACHED)
    steps = {"mine": {"use": "held:shared"}, "other": {"use": "held:shared_too", "input": "load"}}
    run(rows(**steps), foreseen=False)
    assert counts(run(rows(**steps))) == {}
    Path("gains/0.txt").write_text("2")
    data = run(rows(**steps))
    assert gains_in(data) == gains_in(data, "other") == [2] * ROWS


@pytest.mark.parametrize("groups", [3, 40])
def test_files_that_are_held_for_some_rows_each(run, groups):
    Path("held.py").write_text(CACHED)
    for n in range(ROWS, groups):
        Path(f"gains/{n}.txt").write_text("1")
    source = torch.stack([torch.arange(60.0), torch.ones(60)], 1)
    steps = {"load": {}, "mine": {"use": "held:by_group", "groups": groups}}
    run(pipeline := tp.Pipeline(source=source, steps=steps), foreseen=False)
    Path("gains/2.txt").write_text("5")
    data = run(pipeline, foreseen=False)
    assert gains_in(data) == [5 if n % groups == 2 else 1 for n in range(60)]
    gc()
    Path("gains/unused.txt").write_text("1")
    assert counts(run(pipeline)) == {}
    Path("gains/1.txt").write_text("7")
    with refused("reads gains/1.txt, which has changed|other values"):
        tp.open("data").transform(source[1:2])


def test_a_cache_whose_first_file_is_missing(run):
    Path("held.py").write_text(CACHED)
    Path("gains/0.txt").unlink()
    run(pipeline := rows(mine={"use": "held:if_there"}), foreseen=False)
    Path("gains/1.txt").write_text("3")
    assert gains_in(run(pipeline, foreseen=False)) == [1, 3, 1] * (ROWS // 3)


def test_a_files_size_and_a_file_that_a_library_reads_by_itself(run):
    def mine(batch):
        table = pyarrow.csv.read_csv("gains.csv")
        return batch * table["gain"][0].as_py() * gain([0]) * os.path.getsize("sized")

    for in_table, size in ((1, 1), (2, 1), (2, 5)):
        Path("gains.csv").write_text(f"gain\n{in_table}\n")
        Path("sized").write_text("." * size)
        assert gains_in(run(rows(mine=mine), foreseen=False)) == [in_table * size] * ROWS


def test_a_file_that_all_rows_share_leaves_the_batches_whole(run):
    def mine(batch):
        with open("calls.log", "a") as log:
            print(len(batch), file=log)
        return batch * gain([0])

    run(tp.Pipeline(source=torch.rand(200, 2), steps={"load": {}, "mine": mine}), foreseen=False)
    assert len(Path("calls.log").read_text().split()) < 20


def test_a_notebook_that_holds_an_outdated_file_is_told(run):
    held = functools.cache(lambda: float(Path("gains/0.txt").read_text()))
    run(pipeline := rows(mine=lambda batch: batch * held()), foreseen=False)
    Path("gains/0.txt").write_text("2")
    with refused("gains/0.txt has changed, but the step 'mine' still holds"):
        run(pipeline, foreseen=False)
    held.cache_clear()
    assert gains_in(run(pipeline)) == [2] * ROWS


def test_a_steps_own_output_and_libraries_files_are_no_inputs(run):
    @tp.step(per_row=True)
    def mine(row):
        import this  # noqa: F401

        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["touch", f"{folder}/made"], check=True)
            Path(folder, "made").read_text()
        Path("scratch.json").write_text(json.dumps(row.tolist()))
        Path(np.__file__).read_text()
        return json.loads(Path("scratch.json").read_text())

    run(rows(mine=mine))
    assert len({path.parent for path in artifacts("custom")}) == 1  # no traces beside its rows


def test_a_named_file_that_python_does_not_open_counts_too(run):
    def set_gain(value):
        with closing(sqlite3.connect("gains.db")) as database:
            database.execute(f"PRAGMA user_version = {value}")

    def mine(batch):
        with closing(sqlite3.connect("gains.db")) as database:
            return batch * database.execute("PRAGMA user_version").fetchone()[0]

    for value in (2, 3):
        set_gain(value)
        assert gains_in(run(rows(mine=mine), foreseen=False)) == [value] * ROWS


def test_a_file_that_never_comes_to_rest_stops_the_run(run, monkeypatch):
    flush = Rekeyer.flush

    def flush_and_edit(rekeyer):
        flush(rekeyer)
        Path("gains/3.txt").write_text(str(gain([3]) + 1))

    monkeypatch.setattr(Rekeyer, "flush", flush_and_edit)
    with pytest.raises(tp.TensorprepError, match="'mine' reads for the row 3 keep changing"):
        run(rows(mine=by_row), foreseen=False)


def test_rows_from_before_traces_are_computed_again_only_if_they_read_files(run, monkeypatch):
    pipeline = rows(plain=lambda batch: batch + 0, mine={"use": by_row, "version": 1})
    with monkeypatch.context() as earlier:
        earlier.setattr("tensorprep.tasks.code.opened_files._EVENTS", {})
        run(pipeline)
    shutil.rmtree(".tensorprep/probes")
    Path("gains/7.txt").write_text("3")
    data = run(pipeline, foreseen=False)
    assert (counts(data), gains_in(data)) == ({"mine": ROWS}, with_gain(7, 3))
    assert counts(run(pipeline)) == {}


def test_transform_refuses_a_file_that_is_not_the_versions(run):
    data = run(rows(mine={"use": by_row, "version": 1}), foreseen=False)
    samples = data["load"][:]
    assert torch.equal(data.transform(samples), data["mine"][:])
    Path("gains/5.txt").write_text("3")
    assert torch.equal(data.transform(samples[:5]), data["mine"][:5])
    with refused("'mine' reads gains/5.txt, which has changed"):
        data.transform(samples[5:6])


def test_transform_refuses_other_values_whatever_their_cause(run):
    Path("level").symlink_to("1")
    data = run(rows(mine={"use": lambda b: b * int(os.readlink("level")), "version": 1}))
    Path("level").unlink()
    Path("level").symlink_to("2")
    with refused("'mine' now gives other values than this version holds"):
        data.transform(data["load"][:1])
