import json
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorprep as tp
from tests.helpers import (
    assert_same,
    cli,
    command,
    computed,
    eventually,
    gc,
    refused,
    verify,
    write_lines,
    write_photos,
)

FITTED = {"load": {"size": 8}, "normalise": {"freeze": True}}


def test_a_preview_spreads_over_the_classes_and_keeps_its_rows_but_not_its_fit(run, photos):
    write_photos(photos, 2, start=24, classes=["rare"])
    pipeline = tp.Pipeline(source=photos, steps=FITTED)
    small = tp.preview(pipeline, rows=3, quiet=True)
    assert (sorted(small.labels.tolist()), small.splits) == ([0, 1, 2], ["train"] * 3)
    larger = run(pipeline, limit=8)
    assert Counter(larger.labels.tolist()) == {0: 3, 1: 3, 2: 2}
    assert (computed(larger)[0], larger.summary["preview_of"]) == (5, 26)
    assert tp.open("photos@preview").ids == larger.ids
    assert "only a preview" in command("ls")["datasets"][0]["problem"]
    with refused("only a preview"):
        tp.open("photos")
    for arguments in (["tag", "photos@preview", "latest"], ["copy", "photos@preview", "other"]):
        with pytest.raises(tp.TensorprepError, match="A preview is no version"):
            command(*arguments)

    gc()
    whole = run(pipeline)
    assert computed(whole)[0] == 18
    assert [whole.row(name)["split"] for name in larger.ids] == larger.splits
    assert_same(whole, run(pipeline, store="fresh"))
    assert not torch.equal(whole.stats()["mean"], larger.stats()["mean"])


@pytest.mark.slow
def test_a_preview_leaves_the_dataset_as_it_is(run, server, photos):
    pipeline = tp.Pipeline(source=photos, steps=FITTED, max_removed=0.1, report=True)
    whole = run(pipeline)
    (photos / "cat/empty.png").touch()
    preview = run(pipeline, limit=2)
    assert computed(preview) == [0, 0]  # under the frozen fit
    assert preview.summary["warnings"] == whole.summary["warnings"]
    gc()
    assert (tp.open("photos").version, verify()["ok"]) == (whole.version, True)
    assert [own["version"] for own in command("show", "photos")["history"]] == [whole.version]
    assert not [*Path(".tensorprep/runs/photos").glob("*unannounced*")]


def test_a_preview_of_fields_and_children(run):
    rows = [{"note": f"n{n}", "trace": torch.ones(n + 1, 2), "label": n % 3} for n in range(30)]

    @tp.step(expand=True)
    def points(trace):
        return list(trace * len(trace))

    steps = {"note": {"use": "load"}, "trace": {"use": "load"}, "points": points, "pool": {}}
    data = run(
        tp.Pipeline(source={"data": rows, "fields": ["note", "trace"]}, steps=steps), limit=6
    )
    assert data["note"][:] == [f"n{name}" for name in data.ids]
    assert data["pool"][:, 0].tolist() == [int(name) + 1 for name in data.ids]


def test_debug_runs_on_the_callers_thread(run, server):
    def where(rows):
        return torch.full((len(rows),), threading.current_thread() is threading.main_thread())

    pipeline = tp.Pipeline(source=np.eye(3), steps={"load": {}, "where": where}, runner="dask")
    assert run(pipeline, debug=True)["where"][:].all()


@pytest.mark.slow
def test_the_traceback_is_the_users_and_comes_once(server, photos):
    write_lines("mine.py", ["def half(rows):", "    return inner()", "def inner():", "    {}['k']"])
    write_lines("broken.yaml", ["source: photos", "steps: {load: {}, half: {use: 'mine:half'}}"])
    assert "--debug shows the traceback" in cli("run", "broken.yaml", code=1).stderr.replace(
        "`", ""
    )
    shown = cli("run", "broken.yaml", "--debug", "--json", code=1, traceback=True)
    assert "KeyError" in json.loads(shown.stdout)["error"]
    assert (shown.stderr.count("Traceback"), shown.stderr.count('  File "')) == (1, 2)
    for flow_run in server.flow_runs("broken"):
        query = {"flow_run_id": {"any_": [flow_run["id"]]}}

        def whole_log(query=query):
            lines = [line["message"] for line in server.post("/logs/filter", logs=query)]
            return sum("Finished in state Failed" in line for line in lines) > 1 and "".join(lines)

        log = eventually(whole_log)
        assert (log.count("Traceback"), log.count('  File "')) == (1, 2)

    write_lines("mine.py", ["def half(rows):", "    breakpoint()", "    return rows"])
    asked = cli("run", "broken.yaml", "--debug", "--limit", 1, input="p rows.shape\n" + "c\n" * 9)
    assert "torch.Size([1, 3, 224, 224])" in asked.stderr


def test_a_sample_that_is_all_rejected_tells_why(photos):
    def picky(rows):
        raise tp.Reject("it is dull")

    with pytest.raises(tp.TensorprepError, match=r"(?s)3 of 3 rows are rejected.*it is dull"):
        tp.preview(tp.Pipeline(source=photos, steps={"load": {}, "picky": picky}), 3, quiet=True)


def test_debug_raises_the_steps_own_exception(server):
    def faulty(rows):
        return {}["k"]

    with pytest.raises(KeyError) as raised:
        tp.run(tp.Pipeline(source=np.eye(3), steps={"load": {}, "faulty": faulty}), debug=True)
    assert raised.traceback[-1].name == "faulty"
