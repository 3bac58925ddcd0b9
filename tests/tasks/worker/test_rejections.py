"""Rows that a step of the user's rejects, or turns into NaN."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorprep as tp
from tests.helpers import artifacts, assert_same, cli_json, command, counts, gc, refused, verify


@tp.step(per_row=True)
def calibrate(row):
    if not os.access(f"gains/{int(row[0])}", os.R_OK):  # which no trace shows
        raise tp.Reject("it has no gain yet")
    return row


def arrive(*rows):
    Path("gains").mkdir(exist_ok=True)
    for row in rows:
        Path(f"gains/{row}").touch()


def rows(**steps):
    return tp.Pipeline(source=torch.arange(20.0)[:, None], steps={"load": {}} | steps)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [True, False])
def test_a_rejected_row_is_tried_again(run, keep):
    pipeline = rows(mine={"use": calibrate, "keep": keep}, below=lambda batch: torch.stack(batch))
    arrive(*range(3, 20))
    assert len(run(pipeline, foreseen=False)) == 17
    gc()
    stored = artifacts("*")
    assert (counts(run(pipeline)), artifacts("*")) == ({}, stored)
    arrive(1)
    data = run(pipeline, foreseen=False)
    assert (counts(data), verify()["ok"]) == ({"mine": 1, "below": 1}, True)
    fresh = run(pipeline, store="empty", foreseen=False)
    assert_same(data, fresh)
    assert data.summary["rejected"] == fresh.summary["rejected"]


@pytest.mark.slow
def test_a_run_that_failed_over_its_rejections_goes_on_once_they_are_mended(tmp_path):
    np.save("rows.npy", np.arange(20.0)[:, None])
    Path("mine.py").write_text(
        "import os, tensorprep as tp\ndef ready(batch):\n"
        " if not os.path.exists('ready'): raise tp.Reject('too early')\n return batch"
    )
    Path("p.yaml").write_text("source: rows.npy\nsteps: {load: {}, mine: {use: 'mine:ready'}}")
    with pytest.raises(tp.TensorprepError, match="20 of 20 rows are rejected"):
        tp.run("p.yaml", quiet=True)
    Path("ready").touch()
    assert cli_json("run", "p.yaml", env={"PREFECT_HOME": str(tmp_path / "alone")})["rows"] == 20


@tp.step(expand=True)
def words(text):
    return text.split()


@tp.step(per_row=True)
def length(word):
    if not word.isalpha():
        raise tp.Reject("it is no word")
    return len(word)


def test_rejected_children_after_gc_and_copy(run):
    texts = ["one two three", "four ?? 5 ---", "six seven eight", "nine ten eleven twelve"]
    pipeline = tp.Pipeline(source=texts, steps={"load": {}, "words": words, "length": length})
    version = run(pipeline).version
    command("copy", "data", "copy")
    gc()
    for store in (".tensorprep", "copy"):
        again = run(pipeline, store=store)
        assert (again.version, counts(again), len(again.summary["rejected"])) == (version, {}, 3)


def logarithm(batch):
    return batch.log()


@pytest.mark.parametrize(
    "step",
    [
        logarithm,
        tp.step(per_row=True)(lambda row: {"ratio": [0, *(row / row).tolist()]}),
        tp.step(expand=True)(lambda row: [row, 1 / row]),
        {"use": "augment", "transforms": [logarithm], "eval": [logarithm]},
    ],
    ids=["batch", "ragged", "children", "transform"],
)
def test_nan_and_infinity_from_finite_input_reject_the_row(run, step):
    data = run(rows(mine=step), foreseen=False)
    (rejected,) = data.summary["rejected"]
    assert (rejected["id"], len(data)) == ("0", 19)
    assert "'mine' gives NaN or infinity" in rejected["reason"]
    with refused("sample 1: the step 'mine' gives NaN"):
        data.transform(torch.tensor([[1.0], [0.0]]), "mine")


def test_a_step_may_allow_them_and_take_that_back_at_no_cost(run):
    allowed = run(rows(mine={"use": logarithm, "allow_nan": True}))
    assert allowed["mine"][0].item() == -torch.inf
    Path(".tensorprep/index.sqlite").unlink()
    strict = run(rows(mine=logarithm))
    assert counts(strict) == {}
    assert_same(strict, run(rows(mine=logarithm), store="empty", foreseen=False))
    marked = tp.step(allow_nan=True)(lambda batch: batch.log())
    assert len(run(rows(mine=marked))) == 20


def test_a_value_that_was_missing_already_passes(run):
    source = torch.tensor([[1.0, torch.nan], [2.0, 3.0]])
    pipeline = tp.Pipeline(source=source, steps={"load": {}, "mine": logarithm})
    assert [len(run(pipeline)) for _ in range(2)] == [2, 2]
