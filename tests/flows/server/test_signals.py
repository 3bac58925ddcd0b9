"""SIGTERM stops a run as Ctrl-C does."""

import json
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import tensorprep as tp
from tensorprep.errors import CancelledError
from tensorprep.flows.server.signals import sigterm_as_interrupt, sigterm_deferred
from tests.flows.server.proxy import busy_proxy
from tests.helpers import COMMAND, background, eventually, write_lines

STEPS = """
import os, time
import tensorprep as tp

@tp.step(expand=True, version=1)
def slow(text):
    time.sleep(0.2)
    with open("done", "a") as file:
        print(os.getpid(), file=file)
    return [text]
"""
SERVE = [*COMMAND, "serve", "p.yaml", "--every", "1h"]
WAYS = {
    "run": ([*COMMAND, "run", "p.yaml"], 1),
    "script": ([sys.executable, "-c", "import tensorprep as tp; tp.run('p.yaml')"], 143),
    "watch": ([*COMMAND, "watch", "p.yaml"], 0),
    "serve": (SERVE, 0),
}


def write_pipeline(name):
    Path("steps.py").write_text(STEPS)
    write_lines("texts.txt", [f"text {number}" for number in range(500)])
    steps = "{load: {}, slow: {use: 'steps:slow'}}"
    Path("p.yaml").write_text(f"source: texts.txt\nname: {name}\nsteps: {steps}")


def wait_for_some_rows():
    """Gives the id of the process that computes them."""
    done = Path("done")
    return int(eventually(lambda: done.exists() and done.read_text().split()[5:], 180)[0])


def started_run(api, name):
    (flow_run,) = [each for each in api.flow_runs(name) if each["state_type"] != "SCHEDULED"]
    return flow_run


def flow_run_states(home):
    place = f"file:{home}/prefect.db?mode=ro"
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(place, uri=True)) as database:
        return database.execute("select state_type from flow_run").fetchall()
    return []


def assert_rows_kept():
    assert 5 <= tp.plan("p.yaml")["steps"]["slow"]["reused"] < 500


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "number"), [*((way, signal.SIGTERM) for way in WAYS), ("serve", signal.SIGINT)]
)
def test_a_signal_cancels_the_run_and_keeps_its_rows(server, way, number):
    write_pipeline(name := f"stopped-{way}-{number}")
    command, code = WAYS[way]
    with background(command, stderr=subprocess.PIPE) as process:
        wait_for_some_rows()
        process.send_signal(number)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said) == (code, False), said
    assert started_run(server, name)["state_type"] == "CANCELLED"
    assert_rows_kept()


@pytest.mark.slow
def test_a_run_that_is_stopped_before_its_body_starts(server):
    write_pipeline("stopped-early")
    with busy_proxy(server, lambda route: "set_state" in route, retry_after=60) as proxy:
        env = server.env | {"PREFECT_API_URL": proxy.url}
        with background(WAYS["run"][0], env) as process:
            eventually(lambda: any("set_state" in head for head in proxy.heads))
            process.terminate()
            assert process.wait(30) == 1
    assert started_run(server, "stopped-early")["state_type"] == "CANCELLED"


@pytest.mark.slow
def test_a_served_run_can_be_stopped_alone(server):
    write_pipeline("stopped-alone")
    with background(SERVE) as serving:
        os.kill(wait_for_some_rows(), signal.SIGTERM)
        eventually(lambda: started_run(server, "stopped-alone")["state_type"] != "RUNNING")
        assert started_run(server, "stopped-alone")["state_type"] == "CANCELLED"
        assert serving.poll() is None
    assert_rows_kept()


@pytest.mark.slow
def test_the_temporary_server_records_the_end_though_it_is_signalled_too(tmp_path):
    write_pipeline("all")
    with background(WAYS["run"][0], {"PREFECT_HOME": str(tmp_path / "home")}) as process:
        wait_for_some_rows()
        eventually(lambda: flow_run_states(tmp_path / "home") == [("RUNNING",)], 180)
        (temporary,) = psutil.Process(process.pid).children()
        temporary.terminate()
        time.sleep(1)
        process.terminate()
        process.wait(60)
    assert not temporary.is_running()
    assert flow_run_states(tmp_path / "home") == [("CANCELLED",)]
    assert_rows_kept()


@pytest.mark.slow
def test_a_run_outlives_a_server_that_never_starts_and_notes_its_cancellation(tmp_path):
    write_pipeline("early")
    env = {"PREFECT_HOME": str(tmp_path / "home")}
    with background(WAYS["run"][0], env, stderr=subprocess.PIPE) as process:
        eventually(psutil.Process(process.pid).children)[0].kill()
        wait_for_some_rows()
        process.terminate()
        said = process.communicate(timeout=60)[1]
    (note,) = Path(".tensorprep/runs/early").glob("*.untold.json")
    assert (json.loads(note.read_text())["state"], "Traceback" in said) == ("CANCELLED", False)
    assert_rows_kept()


def test_the_programs_own_handler_is_called_once_the_work_is_saved():
    events = []
    before = signal.signal(signal.SIGTERM, handler := lambda *_: events.append("handled"))
    try:
        with pytest.raises(CancelledError), sigterm_deferred():
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                signal.raise_signal(signal.SIGTERM)
                events.append("saved")
        assert (events, signal.getsignal(signal.SIGTERM)) == (["saved", "handled"], handler)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_fork_still_ends_on_sigterm():
    with sigterm_as_interrupt():
        fork = multiprocessing.get_context("fork")
        (child := fork.Process(target=signal.raise_signal, args=[signal.SIGTERM])).start()
        child.join()
    assert child.exitcode == -signal.SIGTERM
