import asyncio
import errno
import os
import shutil
import socket
from pathlib import Path

import pytest
import torch
from prefect import flow
from prefect.settings import temporary_settings

import tensorprep as tp
from tensorprep.tasks.core import samples
from tests.helpers import browser_page, cli, computed, eventually, small, write_lines, write_photos

AWKWARD = r"<img src=x onerror=alert(1)> **b** `c` a\|b | www.example.com [d](e).png"


@pytest.fixture
def grown(run, photos):
    """A run with cached rows, new rows and a rejected one."""
    run(small(photos))
    write_photos(photos, 4, start=24)
    (photos / "cat" / AWKWARD).touch()
    return run(small(photos)).summary["flow_run_id"]


def test_the_graph_runs_from_the_scan_to_the_loaders(server, grown):
    states, edges = server.tasks(grown), server.edges(grown)
    cached = [f"{step}: 24 rows cached" for step in ("load", "normalise", "embed")]
    new = [f"{step} 1/1: 4 rows" for step in ("load", "normalise", "embed")]
    chains = [["scan photos", *chain, "build loaders"] for chain in (cached, new)]
    assert edges == {(chain[at], chain[at + 1]) for chain in chains for at in range(4)}
    assert states == dict.fromkeys(chains[1], "Completed") | dict.fromkeys(cached, "Cached")


@pytest.mark.slow
def test_the_artifacts(server, grown):
    artifacts = {found["type"]: found for found in server.of_run("artifacts", grown)}
    assert artifacts["progress"]["data"] == 100
    for part in ("| embed | 4 | 24 |", "4 new rows", "| cat | 14 |", "data:image/jpeg", "is empty"):
        assert part in artifacts["markdown"]["data"]


@pytest.mark.slow
def test_an_unchanged_run_is_cached_and_emits_no_event(run, server, photos):
    first, second = (run(small(photos), name="events").summary for _ in range(2))
    states = server.tasks(second["flow_run_id"])
    assert sorted(states.values()) == ["Cached"] * 3 + ["Completed"] * 2
    third = run(small(write_photos(photos, 1, start=24)), name="events").summary

    def versions():
        about = {"event": {"name": ["tensorprep.version.created"]}, "order": "ASC"}
        about["resource"] = {"id": ["tensorprep.dataset.events"]}
        found = [
            e["payload"]["version"] for e in server.post("/events/filter", filter=about)["events"]
        ]
        return third["version"] in found and found

    assert eventually(versions) == [first["version"], third["version"]]


@pytest.mark.slow
def test_tasks_stay_few_however_many_rows(run, server):
    steps = {"load": {"keep": False}, "same": lambda batch: batch}
    data = run(tp.Pipeline(source=torch.arange(40_000.0), steps=steps))
    assert computed(data) == [40_000] * 2
    assert len(server.tasks(data.summary["flow_run_id"])) == 64 + 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "state"), [(2, "Completed"), pytest.param(99, "Failed", marks=pytest.mark.slow)]
)
def test_passing_faults_are_retried(run, server, photos, monkeypatch, faults, state):
    read_bytes, tries = samples.read_file, []

    def flaky(path):
        if path.endswith("0022.png") and len(tries) < faults:
            tries.append(path)
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(path)

    monkeypatch.setattr(samples, "read_file", flaky)
    if state == "Completed":
        assert computed(run(small(photos), name=f"flaky{faults}")) == [24] * 3
    else:
        with pytest.raises(tp.TensorprepError, match=r"Cannot read .*0022.png: Input/output"):
            run(small(photos), name=f"flaky{faults}")
    (flow_run,) = server.flow_runs(f"flaky{faults}")
    assert (flow_run["state_name"], len(tries)) == (state, min(faults, 4))

    def log():
        lines = server.post("/logs/filter", logs={"flow_run_id": {"any_": [flow_run["id"]]}})
        ends = (own for own in lines if not own["task_run_id"] and "Finished in" in own["message"])
        return any(ends) and str(lines)

    assert "prefect_tasks.py" not in eventually(log)  # as a traceback of ours would have


def test_bad_input_fails_at_once_with_its_cause(server, tmp_path):
    with pytest.raises(tp.TensorprepError) as failure:
        tp.run(tmp_path / "unheard-of")
    (flow_run,) = server.flow_runs("unheard-of")
    assert (flow_run["state_name"], flow_run["state"]["message"]) == ("Failed", str(failure.value))
    (scan,) = eventually(lambda: server.of_run("task_runs", flow_run["id"]))
    assert scan["run_count"] <= 1
    assert not Path(".tensorprep").exists()


@pytest.mark.slow
def test_a_server_that_is_down(flows, photos, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/api"
    (tmp_path / "prefect.toml").write_text(f'[api]\nurl = "{url}"\n')
    assert f"{url} does not answer" in cli("run", photos, code=1).stderr


@pytest.mark.slow
def test_inside_a_flow_and_inside_an_event_loop(server, photos):
    @flow
    def outer():
        return tp.run(small(photos), quiet=True).summary["flow_run_id"]

    async def notebook_cell():
        return tp.run(small(write_photos(photos, 1, start=24)), quiet=True)

    with temporary_settings({"api.url": server.url, "api.auth_string": server.password}):
        assert server.get(f"/flow_runs/{outer()}")["parent_task_run_id"]
    assert computed(asyncio.run(notebook_cell())) == [1] * 3


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
@pytest.mark.slow
def test_the_ui_takes_the_password_and_shows_the_graph_and_the_summary(server, grown):
    server.tasks(grown)
    origin, elsewhere = server.ui.removesuffix("/v2"), []

    def keep_local(route):
        if route.request.url.startswith(origin):
            return route.continue_()
        elsewhere.append(route.request.url)
        return route.abort()

    with browser_page() as page:
        page.route("**/*", keep_local)
        page.goto(f"{server.ui}/runs/flow-run/{grown}")
        (field := page.locator("input[type=password]")).fill("tensorprep:wrong")
        with page.expect_response(lambda response: response.status == 401):
            field.press("Enter")
        field.fill(server.password)
        with page.expect_response(lambda response: "graph-v2" in response.url) as graph:
            field.press("Enter")
        assert len(graph.value.json()["nodes"]) == 8
        page.locator("canvas").first.wait_for()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("photos-summary").first.click()
        page.get_by_role("cell", name="4 new rows").first.wait_for()
        assert page.get_by_role("img", name="Samples").evaluate("image => image.naturalWidth") > 0
        shown = page.get_by_role("cell", name="onerror")
        assert shown.inner_text().replace("\\", "") == f"cat/{AWKWARD}".replace("\\", "")
        assert shown.locator("a, img, strong").count() == 0
    assert elsewhere == []


@pytest.mark.slow
def test_a_run_is_tagged_and_names_its_pipeline_file(run, server, photos):
    file = write_lines("tagged.yaml", ["source: photos", "steps: {load: {size: 8}}"])
    for options in ({"limit": 2}, {}, {}):  # the last has no work, and does without the engine
        run(file, **options)
    runs = server.flow_runs("tagged")
    assert [own["tags"] for own in runs] == [["preview", "tagged"], ["tagged"], ["tagged"]]
    assert {own["parameters"]["pipeline"] for own in runs} == {os.path.abspath(file)}
