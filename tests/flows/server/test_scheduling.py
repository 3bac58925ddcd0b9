"""Real servers, workers and signals."""

import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest

import tensorprep as tp
from tests.helpers import (
    COMMAND,
    ROOT,
    background,
    cli_json,
    computed,
    eventually,
    read_addresses,
    small,
    ui_process,
    write_photos,
)

pytestmark = pytest.mark.slow
PREFECT = [sys.executable, "-m", "prefect"]


def completed(api, name):
    return [run for run in api.flow_runs(name) if run["state_type"] == "COMPLETED"]


def final_state(api, run):
    def state():
        return api.get(f"/flow_runs/{run['id']}")["state_type"]

    eventually(lambda: state() in ("COMPLETED", "FAILED", "CRASHED"))
    return state()


def test_a_schedule_from_nothing_computes_only_added_files(photos, tmp_path):
    Path("nightly.yaml").write_text("source: photos\nsteps: {load: {size: 32}, embed: {}}\n")
    command = [*COMMAND, "serve", "nightly.yaml", "--every", "25s", "--port", "0", "--json"]
    env = {"PREFECT_HOME": str(tmp_path / "prefect")}
    with background(command, env, stdout=subprocess.PIPE) as serving:
        api = read_addresses(serving)
        first, *_ = eventually(lambda: completed(api, "nightly"), 180)
        write_photos(photos, 5, start=24)
        with Path("nightly.yaml").open("a") as file:
            file.write("loaders: {batch_size: 7}\n")
        second, *_ = eventually(lambda: completed(api, "nightly")[1:], 180)
        assert first["auto_scheduled"]
        assert second["auto_scheduled"]
        assert api.tasks(first["id"])["embed 1/1: 24 rows"] == "Completed"
        tasks = api.tasks(second["id"])
        assert (tasks["embed 1/1: 5 rows"], tasks["embed: 24 rows cached"]) == (
            "Completed",
            "Cached",
        )
        (deployment,) = api.post("/deployments/filter")
        assert deployment["global_concurrency_limit"]["limit"] == 1
        assert deployment["concurrency_options"]["collision_strategy"] == "CANCEL_NEW"
    assert tp.open("nightly").loader("train").batch_size == 7


def test_a_served_deployment_runs_only_its_own_target(server, photos, tmp_path):
    Path("only.yaml").write_text("source: photos\nsteps: {load: {size: 8}}")
    Path("other.py").write_text("open('imported', 'w')\ndef same(batch): return batch")
    (other := tmp_path / "other.yaml").write_text(
        "source: photos\nsteps: {load: {size: 8}, same: {use: 'other:same'}}"
    )
    command = [*COMMAND, "serve", "only.yaml", "--cron", "0 0 29 2 *", "--json"]
    with background(command, stdout=subprocess.PIPE) as serving:
        read_addresses(serving)
        path = f"/deployments/{server.get('/deployments/name/tensorprep/only')['id']}"

        def outcome(**asked):
            return final_state(server, server.post(f"{path}/create_flow_run", **asked))

        with pytest.raises(httpx.HTTPStatusError, match="409"):
            outcome(parameters={"target": str(other)})
        form = server.get(path)["parameter_openapi_schema"]["properties"]
        assert {*form} == {"target", "name", "device", "workers", "refit"}
        unchecked = {"enforce_parameter_schema": False}
        assert outcome(parameters={"target": str(other)}, **unchecked) == "FAILED"
        assert outcome(parameters={"store": str(tmp_path / "another")}) == "CRASHED"

        script = {"prefect.deployments.steps.run_shell_script": {"script": "touch imported"}}
        edit = {"entrypoint": "other.py:same", "path": str(tmp_path), "pull_steps": [script]}
        httpx.patch(server.url + path, json=edit, auth=server.auth).raise_for_status()
        variables = {"command": "touch imported", "env": {"TENSORPREP_STORE": "another"}}
        assert outcome(job_variables=variables, parameters={"workers": 1}) == "COMPLETED"
    assert not Path("imported").exists()
    assert not Path("another").exists()
    assert len(tp.open("only").ids) == 24


def test_runs_from_before_the_ui_are_listed_with_all_their_tasks(tmp_path):
    env = {"PREFECT_HOME": str(tmp_path / "prefect")}
    Path("early.yaml").write_text(
        "source: photos\nsteps: {load: {size: 32}, normalise: {}, embed: {}}"
    )
    write_photos(tmp_path / "photos", 600)
    summary = cli_json("run", "early.yaml", env=env)
    with ui_process(env) as api:
        tasks = api.of_run("task_runs", summary["flow_run_id"])
    assert {task["state_name"] for task in tasks} == {"Completed"}
    titles = "\n".join(task["name"] for task in tasks)
    assert all(title in titles for title in ("scan early", "build loaders"))
    for step in ("load", "normalise", "embed"):  # some before the flow, and the rest in it
        assert sum(map(int, re.findall(rf"{step}.*: (\d+) row", titles))) == 600


def test_prefect_deploy_and_a_worker(server, photos, tmp_path):
    shutil.copy(ROOT / "prefect.yaml", tmp_path)
    env = server.env | {"TENSORPREP_SOURCE": str(photos)}

    def prefect(*arguments, store=tmp_path / "store"):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [*PREFECT, "--no-prompt", *arguments]
        with background(command, env | {"TENSORPREP_STORE": str(store)}, **output) as process:
            return process.communicate(timeout=120)[0], process.returncode

    assert prefect("work-pool", "create", "tensorprep", "--type", "process")[1] == 0
    refusal, code = prefect("deploy", "--all", store="relative/store")
    assert code != 0
    assert "store" in refusal
    assert prefect("deploy", "--all")[1] == 0
    nightly = server.get("/deployments/name/tensorprep/nightly")
    form = nightly["parameter_openapi_schema"]["properties"]
    assert all(field["description"] for field in form.values())

    with background([*PREFECT, "worker", "start", "--pool", "tensorprep"], env):
        for deployment in (nightly, server.get("/deployments/name/tensorprep-gc/weekly")):
            run = server.post(f"/deployments/{deployment['id']}/create_flow_run")
            assert final_state(server, run) == "COMPLETED"
    assert tp.open("photos", store=tmp_path / "store")["embed"].shape == (24, 512)


@pytest.mark.parametrize("way", ["ui", "ctrl-c"])
def test_a_cancelled_run_keeps_its_work_and_resumes(server, run, tmp_path, way):
    source = write_photos(tmp_path / f"cancel-{way}", 600)
    with background([*COMMAND, "run", source], stderr=subprocess.PIPE) as process:
        eventually(lambda: list(Path(".tensorprep/artifacts/embed").glob("*/*.pt")))
        (flow_run,) = server.flow_runs(source.name)
        asked = time.monotonic()
        if way == "ui":
            server.post(f"/flow_runs/{flow_run['id']}/set_state", state={"type": "CANCELLING"})
        else:
            process.send_signal(signal.SIGINT)
        shown = process.communicate(timeout=60)[1]
        print(f"stopped after {time.monotonic() - asked:.1f} s")
    assert process.returncode == 1
    assert "finished work is kept" in shown
    assert "Traceback" not in shown
    assert server.get(f"/flow_runs/{flow_run['id']}")["state_type"] == "CANCELLED"
    assert 0 < computed(run(source))[2] <= 400


def test_a_new_version_triggers_the_training_example(server, run, photos):
    command = [sys.executable, ROOT / "examples/train_on_new_version.py", "triggering"]
    env = server.env | {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    with background(command, env):
        eventually(lambda: server.post("/automations/filter"))
        data = run(small(photos), name="triggering")
        (training,) = eventually(lambda: completed(server, "train triggering"))
    assert training["parameters"]["version"] == data.version


@pytest.fixture
def receiver():
    """A webhook on this machine: its URL, and the texts that it has got."""
    texts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}/hook", texts
        listening.shutdown()


def test_unattended_runs_tell_of_warnings_and_failures(server, photos, receiver):
    (url, texts), file = receiver, Path("any.yaml").resolve()
    file.write_text("source: photos\nname: pets\nstore: own\nsteps: {load: {size: 8}}\n")
    (photos / "cat/{{name}}.png").touch()
    command = [*COMMAND, "serve", file, "--every", "20s", "--notify", url, "--json"]
    with background(command, stdout=subprocess.PIPE) as serving:
        read_addresses(serving)
        deployment = server.get("/deployments/name/tensorprep/pets")

        def told(word, state):
            """By a run that the schedule started."""
            text = eventually(lambda: [text for text in texts if word in text], 180)[0]
            ended = eventually(
                lambda: [
                    r
                    for r in server.post(
                        "/flow_runs/filter", deployments={"name": {"any_": ["pets"]}}
                    )
                    if r["state_type"] == state
                ]
            )
            return ended[0], text

        run, text = told("warnings", "COMPLETED")
        assert f"pets@{tp.open('pets', store='own').version} has warnings" in text
        assert "Rejected 1 row, such as cat/{{name}}.png" in text
        assert (run["name"].split()[0], run["tags"]) == ("pets", ["auto-scheduled", "pets"])
        assert run["parameters"]["target"] == str(file)
        file.write_text("source: [photos")
        run, text = told("pets failed", "FAILED")
        assert "Correct the YAML" in text
        (listed,) = cli_json("ls", "--store", "own")["datasets"]
        assert (listed["name"], "Correct the YAML" in listed["failure"]["error"]) == ("pets", True)
    logs = server.post("/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
    assert "Correct the YAML" in str(logs)
    assert "Traceback" not in str(logs)
    assert not [
        own for own in server.post("/automations/filter") if deployment["id"] in own["name"]
    ]
