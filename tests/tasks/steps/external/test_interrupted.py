"""Runs that are killed, stopped or taken over pay again only for the calls in flight."""

import json
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

import tensorprep as tp
from tests import jobs
from tests.helpers import COMMAND, background, eventually, verify, write_lines
from tests.storage.test_processes import started

pytestmark = pytest.mark.slow


def start(name, rows, **options):
    write_lines("texts.txt", [f"text {n}" for n in range(rows)])
    steps = "{load: {}, ask: {use: 'steps:ask', concurrency: 4}}"
    Path("p.yaml").write_text(f"source: texts.txt\nname: {name}\nsteps: {steps}")
    Path("steps.py").write_text(
        "import os, httpx\nclient = httpx.AsyncClient()\nasync def ask(text):\n"
        "    reply = await client.post(os.environ['SERVICE_URL'], content=text)\n"
        "    return reply.raise_for_status().text\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return background([*COMMAND, "run", "p.yaml", "--json"], **pipes, **options)


def test_two_thousand_rows_and_ten_more(run, service):
    for rows in (2000, 2010):
        run(jobs.asking(service.url, rows))
        assert service.calls.total() == len(service.calls) == rows


def test_twenty_kills_repeat_only_the_calls_in_flight(run, service):
    service.latency, draws, lost = 0.02, random.Random(0), []
    tp.run(tp.Pipeline(source=jobs.asking(service.url).source, steps={"load": {}}), quiet=True)
    for calls in sorted(draws.sample(range(1, 1950), 20)):
        with started(jobs.ask, service.url):
            while service.calls.total() < calls:
                time.sleep(0.001)
            time.sleep(draws.uniform(0, 0.03))
        eventually(lambda: not service.in_flight)
        recorded = 2000 - tp.plan(jobs.asking(service.url))["steps"]["ask"]["calls"]
        lost.append(service.calls.total() - recorded - sum(lost))
    data = run(jobs.asking(service.url))
    print("calls lost to each kill:", lost)
    assert max(lost) <= 8
    assert service.calls.total() == 2000 + sum(lost)
    assert data["ask"][:] == [service.answers[text][-1] for text in data["load"]]
    assert verify()["ok"]


def test_a_flow_takes_the_calls_over(service, tmp_path):
    """The service is slow until the flow has begun, however long its server takes to start."""
    from tests.flows.server.test_signals import flow_run_states

    service.latency = 0.3
    with start("taken-over", 2000, env={"PREFECT_HOME": str(tmp_path / "home")}) as process:
        eventually(lambda: flow_run_states(tmp_path / "home") == [("RUNNING",)], 180)
        service.latency, early = 0, service.calls.total()
        summary = json.loads(process.communicate(timeout=120)[0])
    assert 0 < early < summary["steps"]["ask"]["calls"] == service.calls.total() == 2000


def test_the_ui_shows_the_calls_and_a_stop_waits_for_them(server, service):
    def progress():
        runs = server.flow_runs("watched")
        found = server.of_run("artifacts", runs[0]["id"]) if runs else []
        return "".join(each["description"] or "" for each in found if each["type"] == "progress")

    def trouble(text, call):
        return {1: 500, 2: 400}.get(len(service.times))

    service.trouble, service.latency = trouble, 0.5
    with start("watched", 2000) as process:
        eventually(lambda: "4 in flight, 1 retried, 1 failed" in progress())
        (flow_run,) = server.flow_runs("watched")
        logged = {"flow_run_id": {"any_": [flow_run["id"]]}}
        eventually(lambda: "4 in flight" in str(server.post("/logs/filter", logs=logged)))
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert ("Traceback" in said, "0/2,000 rows" in said) == (False, True)
    assert tp.plan("p.yaml")["steps"]["ask"]["calls"] == 2000 - service.paid.total()
