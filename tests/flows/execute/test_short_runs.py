"""Runs that find no server: short ones need none, and longer ones compute while theirs starts."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorprep as tp
from tests.helpers import assert_same, cli, eventually, gc, ui_process, write_lines, write_photos

pytestmark = pytest.mark.slow

STEPS = "source: photos\nsteps: {load: {size: 32}, normalise: {}, embed: {}}\n"
# It is slow until the flow has begun, however long a server takes to start.
WAITING = """
import os, time
import tensorprep as tp

@tp.step(per_row=True, spot_check=False, version="1")
def waiting(row):
    os.write(2, b"row %d\\n" % row[0])
    context = __import__("sys").modules.get("prefect.context")
    if row[0] >= 4 and not (context and context.TaskRunContext.get()):
        time.sleep(0.5)
    return row * 2
"""


@pytest.fixture
def alone(tmp_path):
    """The environment of a run that finds no server."""
    return {"PREFECT_HOME": str(tmp_path / "home")}


def run_alone(pipeline, env, *options):
    """Return the summary, and which of the slow imports the run has made."""
    done = cli("run", pipeline, "--json", *options, env=env | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    return json.loads(done.stdout), imported & {"torch", "prefect"}


def untold():
    return sorted(Path(".tensorprep/runs").glob("*/*.untold.json"))


def more_photos(start, count):
    write_photos(Path("photos"), count, start)


def more_cells(start, count):
    rows = (
        f"{n * 0.5},{n % 7 or ''},{'ab'[n % 2]},{'xy'[n % 3 > 0]}" for n in range(start + count)
    )
    write_lines("rows.csv", ["a,b,kind,label", *rows])


def more_texts(start, count):
    write_lines(
        "rows.txt", [f"Question {n}. " * (300 if n % 9 == 7 else 1) for n in range(start + count)]
    )


def more_arrays(start, count):
    np.save("rows.npy", np.random.default_rng(0).random((start + count, 4), np.float32))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="only torch can use an accelerator")
@pytest.mark.parametrize(
    ("settings", "add"),
    [
        (STEPS, more_photos),
        ("source: rows.csv", more_cells),
        ("source: rows.txt", more_texts),
        ("source: rows.npy", more_arrays),
    ],
    ids=["photos", "table", "texts", "arrays"],
)
def test_a_few_new_rows_need_neither_torch_nor_prefect(run, alone, settings, add):
    Path("p.yaml").write_text(settings)
    add(0, 24)
    run("p.yaml")
    add(24, 4)
    summary, imported = run_alone("p.yaml", alone)
    assert (summary["steps"]["load"]["computed"], summary["flow_run_id"]) == (4, None)
    assert (imported, [*Path("home").glob("*.db")]) == (set(), [])
    assert_same(data := tp.open("p"), fresh := run("p.yaml", store="fresh"))
    if add is more_photos:
        assert torch.equal(data["load"][:], fresh["load"][:])
    for path in Path(".tensorprep/artifacts").rglob("*.pt"):
        assert torch.load(path, weights_only=True)["metadata"]["checksum"]


def test_the_next_run_tells_its_server_of_the_short_ones(run, server, photos, alone):
    Path("short.yaml").write_text(STEPS)
    run("short.yaml")
    before = datetime.now(UTC)
    more_photos(24, 2)
    version = run_alone("short.yaml", alone)[0]["version"]
    Path("short.yaml").write_text(STEPS + "loaders: {pack: 8}")
    cli("run", "short.yaml", env=alone, code=2)
    Path("short.yaml").write_text(STEPS)
    shutil.copy(untold()[0], kept := Path("note"))
    first_note, after = untold()[0], datetime.now(UTC)
    gc()

    more_photos(26, 2)
    run("short.yaml")
    shutil.copy(kept, first_note)  # as if that run had been killed before it removed the note
    cli("run", "short.yaml", env={"PREFECT_API_URL": server.url})
    flow_runs = server.flow_runs("short")
    states = [flow_run["state_name"] for flow_run in flow_runs]
    assert (sorted(states), untold()) == (["Completed"] * 4 + ["Failed"], [])
    short, failed = (r for r in flow_runs if "without a server" in (r["state"]["message"] or ""))
    assert "pack" in failed["state"]["message"]
    assert server.tasks(short["id"])["embed 1/1: 2 rows"] == "Completed"
    assert ("load 1/1: 2 rows", "normalise 1/1: 2 rows") in server.edges(short["id"])
    (page,) = server.of_run("artifacts", short["id"])
    assert all(part in page["data"] for part in (version, "| embed | 2 | 24 |", "It ran without"))
    logs = server.post("/logs/filter", logs={"flow_run_id": {"any_": [short["id"]]}})
    times = [datetime.fromisoformat(log["timestamp"]) for log in logs]
    assert before < min(times) < max(times) < after


def test_the_ui_lists_the_short_runs_of_every_store(run, photos, alone, tmp_path, monkeypatch):
    Path("p.yaml").write_text(STEPS)
    for store in (".tensorprep", "gone"):
        run("p.yaml", store=store)
        run_alone("p.yaml", alone, "--store", store)
    shutil.rmtree("gone")
    (note,) = (path.absolute() for path in untold())
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with ui_process(alone) as server:
        eventually(lambda: not note.exists())
        assert [flow_run["state_name"] for flow_run in server.flow_runs("p")] == ["Completed"]
    assert [*tmp_path.glob("elsewhere/*"), *tmp_path.glob("gone")] == []


def test_a_long_run_is_taken_over_by_a_flow_and_any_run_can_be_one(alone):
    Path("steps.py").write_text(WAITING)
    Path("p.yaml").write_text(
        "source: rows.npy\nsteps: {load: {}, waiting: {use: 'steps:waiting'}}"
    )
    np.save("rows.npy", np.arange(4.0)[:, None])
    first = run_alone("p.yaml", alone)[0]
    np.save("rows.npy", np.arange(250.0)[:, None])
    done = cli("run", "p.yaml", "--json", env=alone)
    long, asked = json.loads(done.stdout), run_alone("p.yaml", alone, "--flow")[0]

    assert [step["computed"] for step in long["steps"].values()] == [246, 246]
    assert tp.open("p")["waiting"][:].flatten().tolist() == [2 * n for n in range(250)]
    assert done.stderr.count("row ") < 246 + 30  # each task also checks some rows
    with ui_process(alone) as server:
        ids = [summary["flow_run_id"] for summary in (first, long, asked)]
        assert ([flow_run["id"] for flow_run in server.flow_runs("p")], untold()) == (ids, [])
        tasks = server.tasks(long["flow_run_id"])
    early, late = (
        int(t.split(": ")[1].split()[0])
        for t in sorted(tasks, reverse=True)
        if t.startswith("waiting") and "cached" not in t
    )
    assert (early + late, min(early, late) > 0) == (246, True)
    assert tasks["load: 246 rows computed before the flow"] == "Completed"
    assert tasks["waiting: 4 rows cached"] == "Cached"
