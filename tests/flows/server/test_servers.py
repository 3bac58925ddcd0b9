"""Servers that die, want credentials, or are out of reach."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch

import tensorprep as tp
from tests.helpers import COMMAND, background, cli, cli_json, eventually, read_addresses, ui_process

pytestmark = pytest.mark.slow

STEPS = """
import pathlib, time
def wait(batch):
    pathlib.Path("started").touch()
    while not pathlib.Path("go on").exists():
        time.sleep(0.1)
    return batch
"""
PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def home(tmp_path):
    """Leaves p.yaml, whose step waits for the file "go on"."""
    torch.save(torch.rand(20, 3), "rows.pt")
    Path("steps.py").write_text(STEPS)
    Path("p.yaml").write_text(
        "source: rows.pt\nsteps: {load: {}, wait: {use: 'steps:wait', version: 1}}"
    )
    return {"PREFECT_HOME": str(tmp_path / "home")}


def announced(api):
    about = {"event": {"name": ["tensorprep.version.created"]}}
    return api.post("/events/filter", filter=about)["events"]


@pytest.mark.parametrize(("fate", "seconds"), [(signal.SIGKILL, 20), (signal.SIGSTOP, 60)])
def test_a_server_that_dies_in_mid_run(home, fate, seconds):
    command = [*COMMAND, "ui", "--port", "0", "--json"]
    with background(command, home, stdout=subprocess.PIPE) as ui:
        read_addresses(ui)
        child = int(subprocess.check_output(["pgrep", "-P", str(ui.pid)]))
        with background([*COMMAND, "run", "p.yaml", "--json"], home, **PIPED) as running:
            eventually(Path("started").exists)
            os.kill(child, fate)
            time.sleep(3)  # some heartbeats
            Path("go on").touch()
            try:
                out, said = running.communicate(timeout=seconds)
            finally:
                if fate == signal.SIGSTOP:
                    os.kill(child, signal.SIGKILL)
    summary = json.loads(out)
    assert (running.returncode, summary["version"]) == (0, tp.open("p").version)
    assert "stopped answering" in summary["warnings"][-1]
    assert not re.search("error|warning|traceback", said, re.IGNORECASE), said
    if fate == signal.SIGKILL:
        assert_announced_once_by_the_next_run(summary, home)


def assert_announced_once_by_the_next_run(summary, home):
    with ui_process(home) as api:
        runs = [cli_json("run", "p.yaml", env=home) for _ in range(2)]
        api.tasks(runs[1]["flow_run_id"])
        (event,) = eventually(lambda: announced(api))
    assert event["payload"] == {
        part: summary[part] for part in ("name", "version", "store", "rows")
    }
    assert f"prefect.flow-run.{runs[0]['flow_run_id']}" in str(event["related"])


def test_a_proxy_is_not_asked_for_our_own_server(home):
    Path("go on").touch()
    with socket.create_server(("127.0.0.1", 0)) as closed:
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
    names = "http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY"
    env = home | dict.fromkeys(names, proxy) | {"no_proxy": "", "NO_PROXY": ""}
    done = cli("run", "p.yaml", "--json", env=env)
    assert "Unable to connect" not in done.stderr
    assert not [warning for warning in json.loads(done.stdout)["warnings"] if "server" in warning]


def test_a_server_with_a_password_of_the_users_choice(home):
    Path("go on").touch()
    with ui_process(home | {"PREFECT_SERVER_API_AUTH_STRING": "me:secret"}):
        for given in ({}, {"PREFECT_API_AUTH_STRING": "me:wrong"}):
            said = cli("run", "p.yaml", env=home | given, code=1).stderr
            assert ("PREFECT_API_AUTH_STRING" in said, said.count("\n")) == (True, 1)
        right = home | {"PREFECT_API_AUTH_STRING": "me:secret"}
        assert cli_json("run", "p.yaml", env=right)["rows"] == 20


def test_the_server_of_another_host_with_the_same_home(run, server, home):
    Path("go on").touch()
    run("p.yaml")
    Path("sitecustomize.py").write_text("import socket\nsocket.gethostname = lambda: 'other'")
    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), os.getcwd()]))
    assert cli_json("run", "p.yaml")["flow_run_id"]
    assert cli_json("run", "p.yaml", env={"PYTHONPATH": path})["flow_run_id"] is None
