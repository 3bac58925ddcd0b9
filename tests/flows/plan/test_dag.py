"""Steps with several inputs and outputs, ragged rows, and rows that a step rejects."""

import threading
from pathlib import Path

import pytest
import torch
from PIL import Image

import tensorprep as tp
from tests.helpers import artifacts, command, counts, gc, refused, verify, write_photo

NUMBERS = torch.arange(1.0, 9)[:, None]


def of_numbers(source=NUMBERS, loaders=None, **steps):
    return tp.Pipeline(source=source, steps={"load": {}} | steps, loaders=loaders or {})


def parts(batch, gain=1):
    return {"twice": 2 * gain * batch, "runs": [torch.ones(int(n)) for n in batch]}


def minus(first, second):
    return first - second


@tp.step(per_row=True)
def not_three(row):
    if row == 3:
        raise tp.Reject("it is three")
    return row


@tp.step(expand=True)
def count_up(row):
    return torch.arange(int(row))


def test_named_outputs_and_inputs_in_their_order(run):
    def pipeline(*inputs, gain=1):
        return of_numbers(parts={"use": parts, "gain": gain}, minus={"use": minus, "input": inputs})

    data = run(pipeline("parts.twice", "load"))
    assert data.columns == ["load", "parts.twice", "parts.runs", "minus"]
    assert torch.equal(data["minus"][:], NUMBERS)
    assert {name: v.tolist() for name, v in data["parts"][1].items()} == {
        "twice": [4],
        "runs": [1, 1],
    }
    assert [len(row) for row in data["parts.runs"][2:4]] == [3, 4]
    assert data.transform(torch.tensor([[9.0]])).tolist() == [[9]]

    swapped = run(pipeline("load", "parts.twice"))
    assert torch.equal(swapped["minus"][:], -NUMBERS)
    assert (
        swapped.summary["steps"]["minus"]["reason"]
        == "input: parts.twice, load -> load, parts.twice"
    )
    assert counts(run(pipeline("load", "parts.twice", gain=2))) == {"parts": 8, "minus": 8}
    assert all(torch.load(path, weights_only=True)["metadata"] for path in artifacts("*"))


def test_ragged_rows_are_stored_without_padding_and_come_to_a_step_as_a_list(run):
    def total(rows):
        assert isinstance(rows, list)
        return torch.stack([row.sum() for row in rows])

    data = run(of_numbers(runs=lambda batch: parts(batch)["runs"], total=total))
    assert (data["runs"].shape, data["total"][:].tolist()) == ((8, -1), [*range(1, 9)])
    stored = (torch.load(path, weights_only=True)["data"] for path in artifacts("custom"))
    assert [len(own["values"]) for own in stored if isinstance(own, dict)] == [36]


def test_a_column_reads_as_a_tensor_while_its_rows_have_one_shape(run):
    ones = tp.step(per_row=True)(lambda row: torch.ones(2 + int(row) // 9))
    even = run(of_numbers(ones=ones))
    assert even["ones"][:].shape == (8, 2)
    assert next(iter(even.loader(batch_size=3)))[0].shape == (3, 2)
    uneven = run(of_numbers(torch.arange(1.0, 10)[:, None], ones=ones))
    assert (counts(uneven)["ones"], [len(row) for row in uneven["ones"][7:]]) == (1, [2, 3])


@pytest.mark.parametrize("per_row", [True, False])
def test_a_rejected_row_leaves_every_column_and_is_not_tried_again(run, per_row):
    def of_batch(batch):
        return torch.stack([*map(not_three, batch)])

    pipeline = of_numbers(
        checked=not_three if per_row else of_batch, other={"use": torch.neg, "input": "load"}
    )
    data = run(pipeline, foreseen=False)
    assert data.summary["rejected"] == [{"id": "2", "reason": "it is three"}]
    assert data["other"][:, 0].tolist() == [-1, -2, -4, -5, -6, -7, -8]
    gc()
    Path(".tensorprep/index.sqlite").unlink()
    again = run(pipeline)
    assert (counts(again), again.version, verify()["ok"]) == ({}, data.version, True)
    assert len(run(of_numbers(other={"use": torch.neg}))) == 8


def test_a_fit_leaves_out_the_rows_that_a_step_above_rejects(run):
    pipeline = tp.Pipeline(
        source=NUMBERS,
        steps={"load": {}, "checked": not_three, "normalise": {}},
        split={"train": 1},
    )
    assert run(pipeline, foreseen=False).stats()["mean"].item() == pytest.approx(33 / 7)


def test_native_sizes_and_aspect_buckets(run):
    sizes = [(90, 30), (40, 40), (33, 64), (31, 60)]
    photos = [write_photo(f"set/{at}.png", at, size) for at, size in enumerate(sizes)]
    steps = {
        "native": {"use": "load", "size": "native"},
        "bucketed": {"use": "load", "size": 32, "buckets": 8},
        "normalise": {},
    }
    data = run(tp.Pipeline(source="set", steps=steps))
    for photo, row in zip(photos, data["native"], strict=True):
        assert bytes(row.permute(1, 2, 0).flatten()) == Image.open(photo).tobytes()
    shapes = [(16, 64), (32, 32), (40, 24), (40, 24)]
    assert [row.shape[1:] for row in data["bucketed"][:]] == shapes
    torch.testing.assert_close(data.transform(photos), data["normalise"][:])


@pytest.mark.slow
def test_a_model_embeds_ragged_images_as_it_does_each_alone(run):
    photos = [write_photo(f"set/{at}.png", at, (40 + 24 * (at % 2), 40)) for at in range(4)]
    steps = {"load": {"size": "native"}, "normalise": {}, "embed": {}}
    data = run(tp.Pipeline(source="set", steps=steps))
    alone = torch.cat([data.transform([photo]) for photo in photos])
    torch.testing.assert_close(data["embed"][:], alone, atol=1e-4, rtol=1e-4)


def test_branches_run_side_by_side(run, monkeypatch):
    """Each load waits for the other to start."""
    from tensorprep.tasks.steps.load.run import Decoder

    both, decode = threading.Barrier(2, timeout=60), Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda *given: (both.wait(), decode(*given))[1])
    source = {"data": {"a": ["x", "y"], "b": ["u", "v"]}, "fields": ["a", "b"]}
    data = run(tp.Pipeline(source=source, steps={"a": {"use": "load"}, "b": {"use": "load"}}))
    assert counts(data) == {"a": 2, "b": 2}


@pytest.mark.slow
def test_the_graph_has_the_edges_of_the_dag(run, server):
    steps = {"left": {"use": torch.neg}, "right": {"use": torch.abs, "input": "load"}}
    data = run(of_numbers(**steps, both={"use": minus, "input": ["left", "right"]}))
    assert server.edges(data.summary["flow_run_id"]) == {
        ("scan data", "load 1/1: 8 rows"),
        ("load 1/1: 8 rows", "left 1/1: 8 rows"),
        ("load 1/1: 8 rows", "right 1/1: 8 rows"),
        ("left 1/1: 8 rows", "both 1/1: 8 rows"),
        ("right 1/1: 8 rows", "both 1/1: 8 rows"),
        ("both 1/1: 8 rows", "build loaders"),
    }


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"a": {"use": abs, "input": "b"}, "b": {"use": abs}}, "in a cycle: a -> b -> a"),
        ({"a": {"use": abs, "input": "a"}}, "in a cycle: a -> a"),
        ({"a": {"use": abs, "input": "b"}, "b": {"use": abs, "input": "load"}}, "Move 'b' up"),
        ({"a": {"use": minus, "input": ["load", "laod"]}}, "Did you mean 'load'"),
        ({"a": {"use": abs, "input": "load.x"}}, "'load' has no output 'x'"),
        ({"a": {"use": not_three, "input": ["load", "load"]}}, "needs a parameter for each"),
        ({"a": {"use": "normalise", "input": ["load", "load"]}}, "takes one input"),
        ({"filter": {}, "a": {"use": abs, "input": "filter"}}, "only drops rows"),
        ({"pool": {}}, "'load' has none"),
        ({"chunk": {}}, "takes text"),
        ({"filter": {"min": 2, "max": 1}}, "min is above max"),
        (
            {
                "a": count_up,
                "b": {"use": count_up, "input": "load"},
                "c": {"use": minus, "input": ["a", "b"]},
            },
            "unrelated tables 'a' and 'b'",
        ),
    ],
)
def test_mistakes_that_a_plan_finds(steps, message):
    with refused(message):
        tp.plan(of_numbers(**steps))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda row: {"a" if row < 5 else "b": row}, "gave {a: .*} for 1, but {b: .*} for 4"),
        (lambda row: row if row < 5 else row[None], "rank 1 for 1, but float32 of rank 2 for 4"),
        (lambda row: None, "To leave a row out, raise tp.Reject"),
        (lambda row: {"a.b": row}, "Name each output"),
    ],
)
def test_rows_of_a_step_must_be_alike(run, function, message):
    with refused(message):
        run(of_numbers(own=tp.step(per_row=True)(function)))


def test_outputs_may_not_change_between_runs_either(run):
    own = tp.step(per_row=True)(lambda row: {"a" if row < 9 else "b": row})
    before = run(of_numbers(own=own))
    with refused("gave rows of {a: .*}, and now of {b: "):
        run(of_numbers(torch.arange(1.0, 10)[:, None], own=own))
    assert command("show", "data")["version"] == before.version


def test_an_unknown_output_is_refused_as_soon_as_the_outputs_are_known(run):
    pipeline = of_numbers(parts=parts, a={"use": abs, "input": "parts.twise"})
    for attempt in (run, tp.plan):
        with refused("no output 'twise'. Did you mean 'twice'"):
            attempt(pipeline)


def test_epochs_must_agree_along_every_input():
    def flips(epochs, above):
        return {"use": "augment", "input": above, "transforms": "RandomInvert", "epochs": epochs}

    join = {"use": torch.maximum, "input": ["load", "one"]}
    steps = {"load": {}, "one": flips(2, "load"), "join": join, "other": flips(3, "join")}
    with refused("Give it `epochs: 2`"):
        tp.plan(tp.Pipeline(source=torch.ones(4, 3, 2, 2), steps=steps))
