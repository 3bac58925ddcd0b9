"""Copying, going back, removing, and what a version records of how it was made."""

import os
import shutil
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorprep as tp
from tensorprep.tasks.core.runtime.imports import modules_in
from tests import every_step
from tests.helpers import (
    PIXELS_ONLY,
    artifacts,
    assert_same,
    cli,
    command,
    counts,
    flip,
    gc,
    page_rows,
    refused,
    said,
    verify,
    write_lines,
    write_photos,
)


@pytest.mark.slow
def test_a_copy_opens_and_is_reused(run, tmp_path):
    for n, caption in enumerate([100, 101, 102, 3, 0, 105]):
        every_step.write_row(tmp_path / f"rows/a/{n}.png", n, caption)
    pipeline = every_step.pipeline(tmp_path / "rows", epochs=1)
    with page_rows(4):
        data = run(pipeline, foreseen=False)
        assert data.summary["rejected"]
        command("tag", "rows", "v1")
        assert command("copy", "rows@v1", "other")["files"]
        assert command("copy", "rows@v1", "other")["files"] == 0
        gc("--store", "other")
        assert verify("--store", "other")["ok"]
        assert_same(tp.open("rows@v1", store="other"), data, every_step.TABLES)
        assert not counts(run(pipeline, store="other"))


def test_a_copy_has_no_other_rows_and_no_damage(run, photos):
    run(tp.Pipeline(source=photos, steps=PIXELS_ONLY))
    run(tp.Pipeline(source=photos, steps=PIXELS_ONLY, exclude=["cat/0000.png"]))
    command("copy", "photos", "other")
    assert [len(torch.load(path)["keys"]) for path in artifacts("load", "other")] == [23]
    run(tp.Pipeline(source=np.eye(3), steps={"load": {}}), name="photos", store="taken")
    with pytest.raises(tp.TensorprepError, match="belongs to a ndarray"):
        command("copy", "photos", "taken")
    assert command("copy", "photos", "taken", "--name", "mine")["name"] == "mine"
    flip(artifacts("load")[0])
    with pytest.raises(tp.TensorprepError, match="damaged or missing"):
        command("copy", "photos", "third")
    assert command("ls", "--store", "third")["datasets"] == []


def test_going_back(run, photos):
    write_lines("out.txt", ["cat/0000.png"])
    lines = ["source: photos", "split: {train: 0.5, val: 0.5, seed: 3}", "exclude: out.txt"]
    file = write_lines("p.yaml", [*lines, "steps: {load: {size: 8}, normalise: {freeze: true}}"])
    good = run(file)
    command("tag", "p", "good")
    write_lines("out.txt", ["dog/0001.png"])
    bad = run(file, refit=True)
    assert command("tag", "p@good", "latest")["version"] == tp.open("p").version == good.version
    assert (command("diff", "p")["old"], len(command("show", "p")["history"])) == (bad.version, 2)
    gc()
    assert command("show", "p", "--save", "back")["saved"] == ["back/p.yaml"]
    assert run("back/p.yaml", store="fresh").version == good.version
    assert torch.equal(run(file).stats()["mean"], good.stats()["mean"])


def test_an_edited_step_is_got_back_and_never_run_from_the_store(run, monkeypatch):
    write_lines("gained/__init__.py", [])
    write_lines("gained/gains.py", ["GAIN = 2"])
    lines = [
        "from gained.gains import GAIN",
        "def scale(rows, plus):",
        "    return rows * GAIN + plus",
    ]
    write_lines("gained/steps.py", lines)
    np.save("rows.npy", np.eye(3, dtype="f"))
    steps = "steps: {load: {}, scale: {use: 'gained.steps:scale', plus: 1}}"
    old = run(file := write_lines("p.yaml", ["source: rows.npy", steps])).version
    write_lines("gained/gains.py", ["GAIN = 3"])
    run(file)
    with refused("has changed since this version.*--save FOLDER"):
        tp.open("p", version=old).transform(torch.ones(1, 3))
    with pytest.raises(tp.TensorprepError, match="exists already, and differs"):
        command("show", f"p@{old}", "--save", ".")
    command("show", f"p@{old}", "--save", "served")
    with refused("no folder"):
        tp.open("p", code="mistyped")
    monkeypatch.syspath_prepend(os.getcwd())
    with modules_in(Path("elsewhere")):  # as a server that has imported the edited code itself
        assert import_module("gained.steps").GAIN == 3
    assert Path("served/gained/gains.py").read_text().splitlines()[1:] == ["GAIN = 2"]
    assert tp.open("p", version=old, code="served").transform(torch.ones(1, 3)).tolist() == [
        [3] * 3
    ]
    assert tp.open("p").transform(torch.ones(1, 3)).tolist() == [[4] * 3]
    assert run("served/p.yaml", store="fresh").version == old

    gc()
    (attached,) = Path(".tensorprep/runs/p").glob("?" * 32 + ".json")
    attached.write_text("{}")
    assert [problem["path"] for problem in verify()["problems"]] == [str(attached.resolve())]
    assert "damaged" in command("show", "p")["warnings"][-1]
    run(file)
    assert verify()["ok"]


def test_failures_are_shown_until_a_run_succeeds(run, photos):
    pipeline = tp.Pipeline(source=photos, steps=PIXELS_ONLY)
    version = run(pipeline).version
    shutil.move(photos, "away")
    for target in (pipeline, pipeline, "mistyped"):
        with refused("does not exist"):
            tp.run(target, quiet=True)
    (listed,) = command("ls")["datasets"]
    assert (listed["version"], listed["failure"]["runs"]) == (version, 2)
    assert "does not exist" in command("show", "photos")["failure"]["error"]
    assert "The last 2 runs failed" in cli("ls").stdout
    shutil.move("away", photos)
    run(pipeline)
    assert command("show", "photos")["failure"] is None


@pytest.mark.slow
def test_rm_asks_first(run, photos):
    run(tp.Pipeline(source=photos, steps=PIXELS_ONLY), name="kept")
    write_photos(photos, 2, start=24)
    run(tp.Pipeline(source=photos, steps=PIXELS_ONLY))
    command("tag", "photos", "v1")
    for answer in ("", "n\n"):
        assert "(1 version; tags: v1)" in cli("rm", "photos", input=answer, code=1).stderr
    assert len(tp.open("photos@v1")) == 26
    cli("rm", "photos", input="y\n")
    gc()
    assert ([own["name"] for own in command("ls")["datasets"]], verify()["ok"]) == (["kept"], True)
    assert sum(len(torch.load(path)["keys"]) for path in artifacts("load")) == 24
    with pytest.raises(tp.TensorprepError, match="No dataset 'photos'"):
        command("rm", "photos", "--yes")
    command("rm", "kept", "--yes")
    gc()
    assert artifacts("load") == []


def test_a_saved_pipeline_gives_its_version_or_does_not_run(run):
    lines = ["def remap(rows, table, more=None):", "    return rows + table.get(0, 9)"]
    write_lines("mine.py", lines)
    np.save("rows.npy", np.arange(300.0)[:, None])
    steps = {"load": {}, "remap": {"use": "mine:remap", "table": {0: 1, "1e3": "007"}}}
    data = run(tp.Pipeline(source="rows.npy", steps=steps, exclude=[*map(str, range(200))]))
    command("show", "rows", "--save", "saved")
    assert run("saved/rows.yaml", store="fresh").version == data.version
    (circle := []).append(circle)
    for number, more in enumerate([(1, 2), circle, np.eye(2)]):
        steps["remap"]["more"] = more
        run(tp.Pipeline(source="rows.npy", steps=steps))
        command("show", "rows", "--save", number)
        with refused("given-in-python"):
            run(f"{number}/rows.yaml")


def test_an_open_version_outlives_its_record(run):
    source = write_lines("t.csv", ["x,kind", *(f"{n},{'ab'[n % 2]}" for n in range(9))])
    runs = [run(tp.Pipeline(source=source, max_removed=share)) for share in (0.1, 0.2, 0.3)]
    gc()
    assert "kind: a" in runs[1]._repr_html_()


def test_a_file_that_was_edited_after_its_import_is_told():
    file = write_lines("late.py", ["def twice(rows):", "    return rows * 2"])
    (spec := spec_from_file_location("late", file)).loader.exec_module(
        late := module_from_spec(spec)
    )
    pipeline = tp.Pipeline(source=np.eye(3), steps={"load": {}, "twice": late.twice})
    assert "other code" not in said(tp.plan(pipeline))
    write_lines(file, ["def twice(rows):", "    return rows * 300"])
    assert "runs other code than" in said(tp.plan(pipeline))
