"""Servers that answer 429 or 503."""

import json
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from tensorprep.errors import TensorprepError
from tensorprep.flows.server import busy
from tensorprep.flows.server.connection import connected
from tensorprep.flows.server.discovery import Server
from tensorprep.flows.server.rest import PlainClient, RestFlowRun
from tests.flows.server.proxy import busy_proxy
from tests.helpers import cli

SLOW_STEP = "import time\ndef slow(batch):\n    time.sleep(2)\n    return batch"


def test_retry_after_holds_seconds_or_a_date():
    assert busy.seconds_asked("7") == 7
    assert 58 < busy.seconds_asked(formatdate(time.time() + 60, usegmt=True)) <= 60
    for useless in (None, "", "soon", "-1", "nan", "inf", formatdate(0, usegmt=True)):
        assert busy.seconds_asked(useless) == 0


@pytest.mark.slow
@pytest.mark.parametrize("way", ["engine", "rest"])
def test_retry_after_is_honoured(server, way):
    with busy_proxy(server, lambda route: "/flows/" in route, retry_after=1) as proxy:
        behind, start = Server(proxy.url, None, auth_string=server.password), time.monotonic()
        if way == "rest":
            RestFlowRun(PlainClient(behind).post, "waiting", {}, []).end("COMPLETED")
        else:
            with connected(behind):
                pass
    assert time.monotonic() - start >= 1
    assert [tries for route, tries in proxy.tries.items() if "/flows/" in route] == [2]


def test_a_server_that_stays_busy(server, monkeypatch):
    monkeypatch.setattr(busy, "PATIENCE_SECONDS", 0.2)
    refusal = pytest.raises(TensorprepError, match=r"has been busy .* Run again later")
    with busy_proxy(server, 1000) as proxy, refusal, connected(Server(proxy.url, None)):
        pass


@pytest.mark.slow
def test_a_run_is_recorded_whole_though_each_route_is_busy_at_first(server, photos):
    Path("steps.py").write_text(SLOW_STEP)
    Path("busy.yaml").write_text(
        "source: photos\nsteps: {load: {size: 8}, slow: {use: 'steps:slow'}}"
    )

    def refusals(route):
        return (
            7 if "set_state" in route or "/logs/" in route else 2
        )  # Prefect's client would give up after six

    with busy_proxy(server, refusals) as proxy:
        url = proxy.url.replace("//", f"//{server.password}@")
        done = cli("run", "busy.yaml", "--json", env={"PREFECT_API_URL": url})
    flow_run = (summary := json.loads(done.stdout))["flow_run_id"]
    assert not [warning for warning in summary["warnings"] if "server" in warning]
    assert server.get(f"/flow_runs/{flow_run}")["state_name"] == "Completed"
    assert set(server.tasks(flow_run).values()) == {"Completed"}
    assert len(server.of_run("artifacts", flow_run)) == 2

    logs = server.post("/logs/filter", logs={"flow_run_id": {"any_": [flow_run]}})
    stored = [path.read_bytes() for path in Path(".tensorprep").rglob("*") if path.is_file()]
    assert "Finished in" in str(logs)
    assert server.auth[1] not in f"{done.stdout} {done.stderr} {logs} {stored}"
