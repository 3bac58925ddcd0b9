"""Rows with several classes each take room for the classes that they have, and not for all."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorprep as tp
from tests.helpers import assert_same, command, counts, gc, page_rows, verify, write_lines

WIDTH, ROWS = 30, 40
NAMES = [f"t{n:02}" for n in range(WIDTH)]


def tags_in(row):
    """Some rows have none, some one twice, and those from 32 on no label at all."""
    return None if row >= 32 else [NAMES[n * row % WIDTH] for n in (1, 7, 11)] * (row != 30)


def tag_count(batch, labels):
    return labels.clamp(min=0).sum(1)


def tagged(classes=None, tags=tags_in):
    splits = ["train"] * 32 + ["test"] * 8
    rows = ({"x": n / 7, "label": tags(n), "split": splits[n]} for n in range(ROWS))
    source = {"path": write_lines("rows.jsonl", map(json.dumps, rows)), "classes": classes}
    return tp.Pipeline(source=source, steps={"load": {}, "count": tag_count})


def multi_hot(classes):
    def cell(row, name):
        return -(name in NAMES) if tags_in(row) is None else name in tags_in(row)

    return torch.tensor([[cell(row, name) for name in classes] for row in range(ROWS)]).float()


@pytest.mark.parametrize("rows_in_a_page", [3, 20, 1000])
@pytest.mark.parametrize("classes", [None, ["unused", *reversed(NAMES)]])
def test_users_get_multi_hot_rows(run, classes, rows_in_a_page):
    expected = multi_hot(classes or NAMES)
    with page_rows(rows_in_a_page):
        made = run(tagged(classes))
        gc()
        assert verify()["ok"]
        for data in (made, tp.open("rows")):
            assert torch.equal(data.labels, expected)
            batches = data.loader(None, "load", batch_size=7, shuffle=False)
            assert torch.equal(torch.cat([targets for _, targets in batches]), expected)
            assert torch.equal(data.dataset("train")[-1][1], expected[31])
            assert torch.equal(data.dataset("test").targets, expected[32:])
            assert torch.equal(data.row("9")["label"], expected[9])
            assert torch.equal(data["count"][:], expected.clamp(min=0).sum(1))
        assert not counts(run(tagged(classes)))
    in_classes = dict(zip(made.classes, (expected > 0).sum(0).tolist(), strict=True))
    assert made.summary["classes"] == in_classes
    back = run(command("export", "rows", "back.npz")["path"])
    assert (back.classes, torch.equal(back.labels, expected)) == (made.classes, True)


def test_ids_and_keys_are_those_of_the_dense_labels_of_format_2():
    from tensorprep.storage.format.version import column_keys
    from tensorprep.storage.keys import mix

    source = tagged(["unused", *NAMES]).source
    data = tp.run(tp.Pipeline(source=source, steps={"load": {}}), quiet=True)
    assert data.version == "fa3067be2b08"
    rows = data._version.rows
    keys = column_keys(rows.keys, ("label",), rows.labels, np.zeros(ROWS))
    assert keys.tobytes() == mix(rows.keys, "label", data.labels.numpy()).tobytes()


@pytest.mark.parametrize("most_cells", [0, 10**6])
def test_another_tag_is_another_version(run, monkeypatch, most_cells):
    monkeypatch.setattr("tensorprep.storage.format.version._MOST_CELLS_HASHED", most_cells)
    first = run(tagged())
    edited = tagged(tags=lambda row: ["t04"] if row == 30 else tags_in(row))
    second = run(edited)
    assert counts(second) == {"count": 1}
    assert second.version != first.version
    assert command("diff", "rows")["relabelled"] == [{"id": "30", "from": [], "to": ["t04"]}]
    assert_same(second, run(edited, store="fresh"))


@pytest.mark.parametrize("rows_in_a_page", [500, 10_000])
def test_the_store_and_the_memory_grow_with_the_labels_given(rows_in_a_page):
    def run_with(rows):
        lines = (f"{n / 7},k{n}|k{(3 * n) % rows}" for n in range(rows))
        source = {"path": write_lines(f"of{rows}.csv", ["x,label", *lines]), "label_separator": "|"}
        steps, split = {"load": {}, "same": torch.clone}, {"stratify": True}
        pipeline = tp.Pipeline(source=source, steps=steps, split=split, store=f"store{rows}")
        tp.run(pipeline, quiet=True)
        next(iter(tp.open(f"of{rows}", store=f"store{rows}").loader("train")))

    run_with(50)  # for the imports
    tracemalloc.start()
    try:
        with page_rows(rows_in_a_page):
            run_with(4000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4000 * 4000  # a quarter of the matrix
    assert sum(path.stat().st_size for path in Path("store4000").rglob("*.pt")) < 4000 * 250
