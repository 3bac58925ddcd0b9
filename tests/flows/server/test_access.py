"""Who can use a server that we start, and where its password goes."""

import json
import os
import socket
import stat
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import httpx
import psutil
import pytest
from prefect.settings import get_current_settings, temporary_settings
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import tensorprep as tp
from tensorprep.flows.execute.failures import told
from tensorprep.flows.server.discovery import find_server, start_server
from tensorprep.flows.server.home import ensure_password, password_file, prefect_home
from tests.flows.server.proxy import busy_proxy
from tests.helpers import cli, small


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def assert_guarded(url, password):
    def answer(**options):
        return httpx.post(f"{url}/flows/count", json={}, trust_env=False, **options)

    def greeting(token, origin=None):
        address = f"ws{url.removeprefix('http')}/events/in"
        with connect(address, subprotocols=["prefect"], origin=origin, proxy=None) as websocket:
            websocket.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(websocket.recv())["type"]

    auth, origin = tuple(password.split(":")), url.removesuffix("/api")
    assert answer().status_code == answer(auth=(auth[0], "wrong")).status_code == 401
    assert answer(auth=auth, headers={"Origin": origin}).status_code == 200
    assert greeting(password, origin) == "auth_success"
    with pytest.raises(ConnectionClosed):
        greeting("wrong")
    for other in ("https://example.com", "http://127.0.0.1:1", "null"):
        asking = {"Origin": other, "Access-Control-Request-Method": "POST"}
        preflight = httpx.options(f"{url}/flows/count", headers=asking, trust_env=False)
        for refusal in (preflight, answer(auth=auth, headers={"Origin": other})):
            assert refusal.status_code == 403
            assert "access-control-allow-origin" not in refusal.headers
        with pytest.raises(InvalidStatus, match="403"):
            greeting(password, other)


def test_the_server_of_ui_wants_its_password_and_allows_no_other_origin(server):
    assert_guarded(server.url, server.password)
    for name in ("prefect.db*", "*.log", "*.password", "*.json"):
        assert {mode(path) for path in prefect_home().glob(name)} == {0o600}
    commands = [child.cmdline() for child in psutil.Process().children(recursive=True)]
    assert "tensorprep.flows.server.process" in str(commands)
    assert server.auth[1] not in str(commands)
    assert not (prefect_home() / "profiles.toml").exists()


@pytest.mark.slow
def test_so_does_a_temporary_server_in_a_home_that_was_open(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    monkeypatch.setenv("PREFECT_SERVER_CORS_ALLOWED_ORIGINS", "*")
    files = [tmp_path / "prefect.db", tmp_path / "tensorprep-server.log"]
    for file in files:
        file.touch()
        file.chmod(0o644)
    temporary = start_server(0, temporary=True)
    try:
        temporary.wait_until_ready()
        assert_guarded(temporary.api_url, password_file().read_text().strip())
    finally:
        temporary.stop()
    assert [*map(mode, files)] == [0o600] * 2


def test_the_password_lasts_unless_others_could_read_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "new"))
    first = ensure_password()
    assert (ensure_password(), mode(password_file()), mode(prefect_home())) == (first, 0o600, 0o700)
    password_file().chmod(0o644)
    assert ensure_password() != first
    assert mode(password_file()) == 0o600


@pytest.mark.slow
def test_ui_tells_how_to_log_in_and_to_point_prefect_at_it(server):
    said = cli("ui").stdout
    assert f"paste the whole line from {password_file()}" in said
    assert server.auth[1] not in said
    exports = [line for line in said.splitlines() if line.startswith("  export")]
    script = "\n".join([*exports, f"{sys.executable} -m prefect flow ls"])
    subprocess.run(["sh", "-ec", script], check=True, capture_output=True)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_setting_that_names_our_server_needs_no_password(server, host):
    with temporary_settings({"api.url": server.url.replace("127.0.0.1", host) + "/"}):
        found = find_server()
    assert (found.api_url, found.auth_string) == (server.url, server.password)
    assert server.auth[1] not in repr(found)


@pytest.mark.slow
def test_the_password_goes_to_no_other_server(run, server, photos):
    run(small(photos))
    assert get_current_settings().api.auth_string is None
    assert server.auth[1] not in str(os.environ)
    refusal = pytest.raises(tp.TensorprepError, match="wants other credentials")
    with busy_proxy(server, 0) as other, temporary_settings({"api.url": other.url}), refusal:
        tp.run(small(photos), quiet=True)
    assert other.heads
    assert b64encode(server.password.encode()).decode() not in str(other.heads)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "meant"), [("s3cret", "s3cret"), ("s3cret%40%3A", "s3cret@:"), ("a/s3cret", None)]
)
def test_a_password_in_the_url_is_in_no_link_or_error(flows, photos, written, meant):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        place = f"127.0.0.1:{closed.getsockname()[1]}"
    with temporary_settings({"api.url": f"http://me:{written}@{place}/api"}):
        found = find_server()
        with pytest.raises(tp.TensorprepError, match=f"at http://{place}/api does not answer"):
            tp.run(small(photos), quiet=True)
    assert found.auth_string == f"me:{meant or written}"
    assert "s3cret" not in f"{found} {found.link('id')}"
    assert not any(b"s3cret" in path.read_bytes() for path in Path().rglob("*.json"))


def test_nor_in_the_note_of_a_failure():
    request = httpx.Request("GET", "http://me:s3cret@127.0.0.1/api/flows")
    with pytest.raises(httpx.HTTPStatusError, match="s3cret") as failure:
        httpx.Response(500, request=request).raise_for_status()
    assert "'http://127.0.0.1/api/flows" in told(failure.value).replace("\\", "")
