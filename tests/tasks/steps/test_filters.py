"""`filter` and `dedupe`."""

from pathlib import Path

import pytest
import torch

import tensorprep as tp
from tests.helpers import artifacts, assert_same, cli, command, counts, gc, refused, verify

NUMBERS = torch.arange(10.0)[:, None]


def filtered(source=NUMBERS, **bounds):
    steps = {"load": {}, "sane": {"use": "filter", **bounds}, "after": torch.neg}
    return tp.Pipeline(source=source, steps=steps, split={"train": 1})


def test_moving_the_bounds_computes_only_the_rows_let_in(run):
    plan = tp.plan(filtered(min=3, max=6))
    assert (plan["rows"], plan["version"], plan["steps"]["after"]["computed"]) == (None,) * 3
    data = run(filtered(min=3, max=6))
    assert (data.ids, data.columns, data.summary["filtered"]) == (
        list("3456"),
        ["load", "after"],
        6,
    )
    assert (len(data["load"]), counts(data)["after"], len(data.dataset("train"))) == (4, 4, 4)

    assert tp.plan(filtered(min=1, max=6))["steps"]["after"] == {
        "computed": 2,
        "reused": 4,
        "reason": "2 rows let in by a filter",
    }
    assert counts(run(filtered(min=1, max=6))) == {"after": 2}
    assert command("diff", "data")["steps"] == {"sane": "min: 3.0 -> 1.0"}
    tight = run(filtered(min=5, max=5))
    assert counts(tight) == {}
    assert_same(tight, run(filtered(min=5, max=5), store="afresh"))


@pytest.mark.slow
def test_each_dropped_row_is_shown_with_its_reason(run, server):
    data = run(filtered(torch.tensor([[0.1], [0.5], [torch.nan], [7]]), min=0.5, max=1))
    reasons = ["load is 0.1, below 0.5", "load is NaN", "load is 7, above 1"]
    rows = [{"id": id, "reason": reason} for id, reason in zip("023", reasons, strict=True)]
    assert command("show", "data")["dropped"] == {"sane": {"count": 3, "rows": rows}}
    assert "sane dropped 3 rows:\n  0: load is 0.1, below 0.5" in cli("show", "data").stdout
    pages = server.of_run("artifacts", data.summary["flow_run_id"])
    assert "above 1" in next(page["data"] for page in pages if page["type"] == "markdown")


def test_without_bounds_rows_stay_if_their_input_is_true(run):
    steps = {"load": {}, "is_odd": lambda batch: batch % 2 == 1, "filter": {}}
    assert run(tp.Pipeline(source=NUMBERS, steps=steps)).ids == list("13579")


def test_gc_keeps_what_the_dropped_rows_need_to_stay_dropped(run):
    run(filtered(min=3))
    gc()
    Path(".tensorprep/index.sqlite").unlink()
    assert (verify()["ok"], counts(run(filtered(min=3)))) == (True, {})
    artifacts("filter")[0].unlink()
    assert counts(run(filtered(min=3))) == {"sane": 10}


def test_a_fit_below_a_filter_stands_on_the_rows_that_stay(run):
    steps = {"load": {}, "before": {"use": "normalise"}, "filter": {"input": "load", "min": 7}}
    steps["after"] = {"use": "normalise", "input": "load"}
    data = run(tp.Pipeline(source=NUMBERS, steps=steps, split={"train": 1}))
    assert [data.stats(name)["mean"].item() for name in ("before", "after")] == [4.5, 8]


def test_a_filter_must_leave_a_row_and_read_one_number(run):
    with pytest.raises(tp.TensorprepError, match="No row is left after 'sane'"):
        run(filtered(min=20))
    with refused("needs one number"):
        tp.plan(filtered(torch.eye(3), min=1))


def test_dedupe_keeps_a_held_out_row_before_a_training_row(run):
    def deduped(train):
        source = {"train": torch.tensor(train), "test": torch.tensor([[1, 0.01, 0]])}
        steps = {"load": {}, "dedupe": {"similarity": 0.99}, "after": torch.neg}
        return run(tp.Pipeline(source=source, steps=steps))

    rows = [[1.0, 0, 0], [0, 1, 0], [0, 2, 0.01], [0, 0, 1]]
    data = deduped(rows)
    assert (data.splits, counts(data)["after"]) == (["train", "train", "test"], 3)
    dropped = data.summary["dropped"]["dedupe"]["rows"]
    assert dropped[0] == {"id": "train:0", "reason": "it is a near copy of test:0"}
    assert counts(deduped(rows)) == {}

    backwards = deduped(rows[::-1])
    assert (counts(backwards), backwards["load"][[1, 0, 2]].tolist()) == (
        {},
        data["load"][:].tolist(),
    )
    gc()
    assert counts(deduped([*rows, [1, 1, 1]])) == {"load": 1, "dedupe": 1, "after": 1}


@pytest.mark.parametrize("rows", [5, 2100])
def test_dedupe_joins_a_chain_of_near_copies(run, rows):
    angles = torch.arange(rows)[torch.randperm(rows, generator=torch.manual_seed(0))] / 1000
    source = torch.cat([torch.stack([angles.cos(), angles.sin()], 1), -torch.ones(1, 2)])
    data = run(tp.Pipeline(source=source, steps={"load": {}, "dedupe": {"similarity": 0.9999}}))
    assert (len(data), data.summary["filtered"]) == (2, rows - 1)


def test_dedupe_finds_blank_rows_and_needs_one_shape(run):
    steps = {"load": {}, "dedupe": {}}
    rows = torch.tensor([[0.0, 0], [1, 0], [0, 0]])
    assert run(tp.Pipeline(source=rows, steps=steps, split={"train": 1})).ids == ["0", "1"]
    with refused("rows of one shape"):
        run(tp.Pipeline(source=[torch.ones(2, 3), torch.ones(3, 2)] * 2, steps=steps))
