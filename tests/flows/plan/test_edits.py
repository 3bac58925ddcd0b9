"""An edit of the source moves no test row into train, and undoes no exclusion."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tensorprep as tp
from tests.helpers import PIXELS_ONLY, command, write_lines, write_photo

EDITS = {
    "added": lambda t: t.assign(z=t.x * t.y),
    "removed": lambda t: t.drop(columns="x"),
    "few values left": lambda t: t.drop(columns=["x", "y"]),
    "reordered": lambda t: t[t.columns[::-1]],
    "rescaled": lambda t: t.assign(y=t.y * 2),
    "all rescaled": lambda t: t.assign(x=t.x + 1, y=t.y * 2, kind=t.kind.str.upper()),
    "some cells": lambda t: t.assign(x=t.x.where(t.index % 3 > 0)),
    "renamed and added": lambda t: t.rename(columns={"x": "width"}).assign(z=1.5),
    "added and sorted": lambda t: t.assign(z=1.5).sort_values("x").iloc[5:],
    "corrected and cut": lambda t: t.assign(y=t.y + 100 * (t.index < 24)).drop(index=50),
}


def table(rows=120, seed=0):
    random = np.random.default_rng(seed)
    columns = {"x": random.random(rows).round(6), "y": random.integers(0, 50, rows)}
    words = {name: random.choice(["a", "b"], rows) for name in ("kind", "label")}
    return pd.DataFrame(columns | words)


def written(rows):
    rows.to_csv("t.csv", index=False)
    return rows


def stop(target, **options):
    with pytest.raises(tp.TensorprepError) as stopped:
        tp.run(target, quiet=True, **options)
    return str(stopped.value)


def splits_by_row(rows, data):
    return dict(zip(rows.index, data.splits, strict=True))


@pytest.mark.parametrize(
    ("edit", "has_ids"), [*((edit, False) for edit in EDITS), ("added and sorted", True)]
)
def test_the_printed_setting_moves_no_row(run, edit, has_ids):
    rows = written(table().assign(**{"id": range(120)} if has_ids else {}))
    file = write_lines("t.yaml", lines := ["source: t.csv", "steps: {load: {}}"])
    before, stored = splits_by_row(rows, run(file)), sorted(Path().rglob("*.pt"))
    rows = written(EDITS[edit](rows))
    setting = re.search("To move none, put `(.*?)`", stop(file))[1]
    assert sorted(Path().rglob("*.pt")) == stored
    after = splits_by_row(rows, run(write_lines(file, [*lines, setting])))
    assert after.items() <= before.items()


@pytest.mark.slow
def test_kept_splits_last_through_growth_until_they_are_given_up(run):
    rows = written(table())
    before = splits_by_row(rows, run("t.csv"))
    rows = written(rows.rename(columns={"x": "width"}))
    assert splits_by_row(rows, run("t.csv")) == before
    rows = written(rows.assign(z=1.5))
    assert "--keep-splits" in stop("t.csv")
    command("run", "t.csv", "--keep-splits")
    more = table(40, 1).rename(columns={"x": "width"}).assign(z=2.5).set_axis(range(200, 240))
    rows = written(pd.concat([more, rows[::-1]]))
    data = run("t.csv", keep_splits=True)
    assert splits_by_row(rows, data).items() >= before.items()
    assert run("t.csv", keep_splits=True).version == data.version
    assert "The previous version kept its splits" in stop("t.csv")
    assert run("t.csv", keep_splits=False).version == run("t.csv", store="empty").version


def test_a_table_that_is_replaced_has_a_way_on(run):
    written(table())
    run("t.csv")
    written(table(100, seed=1))
    for keep in (None, True):
        assert "If the rows have been replaced, use `keep_splits: false`" in stop(
            "t.csv", keep_splits=keep
        )
    assert len(run("t.csv", keep_splits=False)) == len(run("t.csv")) == 100


def test_naming_an_id_moves_no_row_but_new_groups_cannot_be_kept(run):
    rows = written(table().assign(who=[f"p{n}" for n in range(120)], site=np.arange(120) // 6))

    def pipeline(keep=None, **roles):
        source = {"path": "t.csv", "columns": {"who": "ignore", "site": "ignore"}} | roles
        return tp.Pipeline(source=source, steps={"load": {}}, keep_splits=keep)

    before = splits_by_row(rows, run(pipeline()))
    assert "`id:`, which has changed" in stop(pipeline(id="who"))
    assert splits_by_row(rows, run(pipeline(True, id="who"))) == before
    assert "must share a split" in stop(pipeline(True, id="who", group="site"))


def test_photos_that_are_all_saved_again_keep_their_splits(run, photos):
    before = run(tp.Pipeline(source=photos, steps=PIXELS_ONLY))
    for path in photos.glob("*/*"):
        write_photo(path, int(path.stem), size=(24, 20))
    assert "changed in 24 rows" in stop(tp.Pipeline(source=photos, steps=PIXELS_ONLY))
    after = run(tp.Pipeline(source=photos, steps=PIXELS_ONLY, keep_splits=True))
    assert after.splits == before.splits


def test_an_array_that_is_rescaled_keeps_its_splits(run):
    np.save("a.npy", rows := np.arange(120.0).reshape(60, 2))
    before = run("a.npy").splits
    np.save("a.npy", rows / 255)
    assert "`keep_splits: true`" in stop("a.npy")
    assert run("a.npy", keep_splits=True).splits == before


def excluding(ids, source="t.csv"):
    return tp.Pipeline(source=source, steps={"load": {}}, exclude=ids, keep_splits=True)


def pasted(message):
    return json.loads(re.search("Write `exclude: (.*?)`", message)[1])


def test_an_exclusion_stays_with_its_line(run):
    rows = written(table(40))
    run(excluding(ids := ["10", "11", "30"]))
    good = sorted(rows.x.drop([10, 11, 30]))
    rows = written(pd.concat([table(1, seed=1).assign(x=2.0), rows], ignore_index=True))
    assert (ids := pasted(stop(excluding(ids)))) == ["11", "12", "31"]
    assert sorted(run(excluding(ids))["load"][:, 0].tolist()) == [*good, 2]
    rows = written(rows.assign(z=1.5))
    assert len(run(excluding(ids))) == 38
    rows = written(rows.drop(31))
    assert (ids := pasted(stop(excluding(ids)))) == ["11", "12"]
    assert len(run(excluding(ids))) == 38
    written(rows.assign(z=2.5).iloc[1:])
    assert "the new ids of the rows that were 11, 12" in stop(excluding(ids))


def test_an_exclusion_stays_with_its_file(run, photos):
    (photos / "cat/copy.png").write_bytes((photos / "cat/0002.png").read_bytes())
    run(excluding(ids := ["cat/0000.png", "cat/copy.png"], photos))
    (photos / "cat/copy.png").unlink()
    (photos / "cat/0000.png").rename(photos / "dog/moved.png")
    assert pasted(stop(excluding(ids, photos))) == ["cat/copy.png", "dog/moved.png"]


def test_an_id_and_a_column_that_come_in_one_edit(run):
    rows, steps = written(table()), {"load": {}}
    before = splits_by_row(rows, run(tp.Pipeline(source="t.csv", steps=steps, exclude=[])))
    rows = written(rows.assign(tag=[f"p{n}" for n in range(120)], z=1.5))
    pipeline = tp.Pipeline(source={"path": "t.csv", "id": "tag"}, steps=steps)
    assert "would move" in stop(pipeline)
    assert splits_by_row(rows, run(pipeline, keep_splits=True)) == before


def test_other_shares_or_another_file_excuse_no_new_column(run):
    def pipeline(file="t.csv", **settings):
        return tp.Pipeline(source=file, steps={"load": {}}, name="t", **settings)

    rows, shares = written(table()), {"train": 0.75, "val": 0.15, "test": 0.1}
    run(pipeline())
    rows.assign(z=1.5).to_csv("t2.csv", index=False)
    assert "would move" in stop(pipeline("t2.csv"))
    written(rows.assign(z=1.5))
    assert "would move" in stop(pipeline(split=shares))
    assert "`split:` has changed" in stop(pipeline(split=shares, keep_splits=True))


@pytest.mark.parametrize(
    ("path", "message"), [("texts", "can be recognised"), ("texts/t.txt", "60 rows have gone")]
)
def test_texts_that_are_all_rewritten_and_shifted(run, path, message):
    Path("texts").mkdir()
    write_lines("texts/t.txt", texts := [f"Text {n}" for n in range(60)])
    run(pipeline := tp.Pipeline(source={"path": path, "whole_files": False}, steps={"load": {}}))
    write_lines("texts/t.txt", [text.lower() for text in texts[1:]])
    assert message in stop(pipeline)
