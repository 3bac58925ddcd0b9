"""Runs of the command that have no row to compute."""

import json
import shutil
from pathlib import Path

import pytest

import tensorprep as tp
from tests.flows.server.proxy import busy_proxy
from tests.helpers import assert_same, cli, eventually, write_photos

STEPS = "source: photos\nsteps: {load: {size: 32}, normalise: {}, embed: {}}\n"


@pytest.fixture
def pipeline(run, photos, request):
    """Named after the test, since all tests' events meet on one server."""
    (path := Path(f"{request.node.originalname}.yaml")).write_text(STEPS)
    run(path)
    return path


def run_lightly(pipeline, **env):
    done = cli("run", pipeline, "--json", env=env | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"numpy", "torch", "prefect"} == {"numpy"}
    return json.loads(done.stdout)


def announced(server, pipeline, last):
    about = {"event": {"name": ["tensorprep.version.created"]}, "order": "ASC"}
    about["resource"] = {"id": [f"tensorprep.dataset.{pipeline.stem}"]}

    def versions():
        events = server.post("/events/filter", filter=about)["events"]
        return last in (found := [event["payload"]["version"] for event in events]) and found

    return eventually(versions)


@pytest.mark.slow
def test_no_server_is_started(run, server, pipeline, photos, tmp_path):
    versions = [tp.open(pipeline.stem).version]
    for change in (
        lambda: (photos / "cat").rename(photos / "lion"),
        (photos / "dog/0001.png").unlink,
    ):
        change()
        summary = run_lightly(pipeline, PREFECT_HOME=str(tmp_path / "home"))
        assert (summary["flow_run_id"], [*tmp_path.glob("home/*.db")]) == (None, [])
        versions.append(summary["version"])
    assert_same(tp.open(pipeline.stem), tp.run(pipeline, store="fresh", name="other", quiet=True))

    write_photos(photos, 1, start=24)
    versions.append(run(pipeline).version)
    assert announced(server, pipeline, versions[-1]) == versions


@pytest.mark.slow
@pytest.mark.parametrize("is_configured", [False, True])
def test_a_running_server_shows_the_run(server, pipeline, photos, is_configured):
    env = {"PREFECT_API_URL": server.url} if is_configured else {}
    flow_run = run_lightly(pipeline, **env)["flow_run_id"]
    cached = [f"{step}: 24 rows cached" for step in ("load", "normalise", "embed")]
    chain = [f"scan {pipeline.stem}", *cached, "build loaders"]
    assert server.tasks(flow_run) == dict.fromkeys(chain, "Completed") | dict.fromkeys(
        cached, "Cached"
    )
    assert server.edges(flow_run) == {(chain[at], chain[at + 1]) for at in range(4)}
    assert server.get(f"/flow_runs/{flow_run}")["state_name"] == "Completed"
    (page,) = server.of_run("artifacts", flow_run)
    assert all(part in page["data"] for part in ("| embed | 0 | 24 |", "data:image/jpeg"))

    (photos / "cat").rename(photos / f"lion {is_configured}")
    renamed = run_lightly(pipeline, **env)
    assert announced(server, pipeline, renamed["version"])
    assert "data:image/jpeg" in server.of_run("artifacts", renamed["flow_run_id"])[0]["data"]
    shutil.rmtree(photos / "dog")
    fewer = run_lightly(pipeline, **env)
    assert "data:image/jpeg" not in server.of_run("artifacts", fewer["flow_run_id"])[0]["data"]


@pytest.mark.slow
def test_a_busy_server_is_waited_for(server, pipeline):
    with busy_proxy(server, refusals=2) as proxy:
        url = proxy.url.replace("//", f"//{server.password}@")
        done = cli("run", pipeline, "--json", env={"PREFECT_API_URL": url})
    flow_run = json.loads(done.stdout)["flow_run_id"]
    assert server.get(f"/flow_runs/{flow_run}")["state_name"] == "Completed"
    assert len(server.tasks(flow_run)) == 5
    assert "This run is at" in done.stderr
    assert server.auth[1] not in done.stdout + done.stderr


@pytest.mark.slow
def test_new_loaders_are_tried_and_a_failure_is_shown(server, pipeline, photos):
    before = tp.open(pipeline.stem).version
    shutil.move(photos / "cat", photos / "lion")
    pipeline.write_text(STEPS + "loaders: {pack: 8}")
    said = cli("run", pipeline, code=2).stderr
    state = server.flow_runs(pipeline.stem)[-1]["state"]
    assert (state["name"], state["message"] in said, "pack" in said) == ("Failed", True, True)
    assert tp.open(pipeline.stem).version == before
