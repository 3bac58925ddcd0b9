"""Find a Prefect server, or start one. Prefect is imported only if its settings may name one."""

import atexit
import fcntl
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from tensorprep.errors import TensorprepError, UsageError, explained

HOST = "127.0.0.1"
DEFAULT_PORT = 4200
_START_SECONDS = 180
_NAMES_A_SERVER = re.compile(r"PREFECT_API_URL|\bapi\.url|\bapi\]|\bapi\s*=", re.IGNORECASE)


@dataclass
class Server:
    api_url: str
    ui_url: str | None  # None for a temporary server
    process: "subprocess.Popen[bytes] | None" = None  # if this process started it

    def __post_init__(self) -> None:
        bypass_proxy(self.api_url)

    @property
    def log(self) -> Path:
        return _log_path()

    def link(self, flow_run_id: object) -> str | None:
        return f"{self.ui_url}/runs/flow-run/{flow_run_id}" if self.ui_url else None

    def wait_until_ready(self) -> None:
        import httpx

        deadline = time.monotonic() + _START_SECONDS
        while self.process and self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                httpx.get(f"{self.api_url}/health", timeout=2, trust_env=False, verify=False)
                return
            time.sleep(0.02)
        if self.process:
            self.stop()
            raise TensorprepError(f"The Prefect server did not start. Its log is {self.log}.")

    def stop(self) -> None:
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(10)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()


_temporary: Server | None = None


def prefect_home() -> Path:
    return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()


def address_file() -> Path:
    """Where the server of `tensorprep ui` leaves its address. It locks the file while it lives.

    Several hosts may share a home folder, and each has a 127.0.0.1 of its own.
    """
    return prefect_home() / f"tensorprep-server@{quote(socket.gethostname(), safe='')}.json"


def bypass_proxy(url: str) -> None:
    """No proxy can reach our loopback. Prefect's clients hear of that only from the environment."""
    from urllib.request import getproxies  # slow, and a run with nothing to do has no server

    host, proxies = urlsplit(url).hostname, getproxies()
    exempt = [name.strip() for name in proxies.pop("no", "").split(",") if name.strip()]
    if proxies and host in (HOST, "localhost") and not {host, "*"} & {*exempt}:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*exempt, str(host)])


def find_server() -> Server | None:
    return configured_server() or local_server()


def plain_server() -> Server | None:
    """That of `find_server`, if it is known without importing Prefect, and takes plain HTTP."""
    if "prefect" in sys.modules:  # this may be a subflow, and the engine costs little by now
        return None
    if url := os.environ.get("PREFECT_API_URL"):
        usual = f"{url.rstrip('/').removesuffix('/api')}/v2"
        ui_url = os.environ.get("PREFECT_UI_URL", usual)
        return Server(url, ui_url) if url.startswith("http://") else None
    return None if _may_be_configured() else local_server()


def lost_warning(server: Server) -> str:
    return (
        f"The Prefect server at {server.api_url} stopped answering, so its record of this run "
        "is not whole. The version is stored, and the next run sends any event that is due."
    )


def configured_server() -> Server | None:
    """The server of the flow run that we are inside, or the one in Prefect's settings."""
    if "prefect" not in sys.modules and not _may_be_configured():
        return None
    from prefect.context import FlowRunContext
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if url := settings.api.url:
        # A self-hosted server has its current UI under /v2, unless the settings say otherwise.
        ui_url = settings.ui_url
        return Server(url, f"{ui_url}/v2" if url.rstrip("/") == f"{ui_url}/api" else ui_url)
    if outer := FlowRunContext.get():
        return Server(str(outer.client.api_url).rstrip("/"), None)
    return None


def local_server() -> Server | None:
    with suppress(OSError, ValueError, KeyError), address_file().open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            address = json.load(file)["address"]
            # Containers may share a host name too.
            socket.create_connection((HOST, urlsplit(address).port), timeout=2).close()
            return Server(f"{address}/api", f"{address}/v2")
    return None


def temporary_server() -> Server:
    """Starts in the background, and serves this process until it ends."""
    global _temporary
    if _temporary is None or _temporary.process is None or _temporary.process.poll() is not None:
        _temporary = start_server(0, temporary=True)
    return _temporary


def start_server(port: int, *, temporary: bool = False) -> Server:
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {port}: {error}. Choose another --port.") from None
    # -P: modules in the user's folder must not shadow the server's.
    command = [sys.executable, "-P", "-m", "tensorprep.flows.server.process"]
    with listener, explained(f"write {_log_path()}"):
        address = f"http://{HOST}:{listener.getsockname()[1]}"
        bypass_proxy(address)  # the server is a client of its own
        prefect_home().mkdir(parents=True, exist_ok=True)
        with _log_path().open("ab") as log:
            process = subprocess.Popen(
                [*command, str(listener.fileno()), "temporary" if temporary else "lasting"],
                stdin=subprocess.PIPE,  # it ends when this pipe does, even after kill -9
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C must leave it time to record the cancellation
            )
    server = Server(f"{address}/api", None if temporary else f"{address}/v2", process)
    atexit.register(server.stop)
    return server


def _log_path() -> Path:
    return prefect_home() / "tensorprep-server.log"


def _may_be_configured() -> bool:
    if os.environ.get("PREFECT_API_URL"):
        return True
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or prefect_home() / "profiles.toml"
    for path in (profiles, ".env", "prefect.toml", "pyproject.toml"):
        with suppress(OSError):
            text = Path(path).read_text(errors="replace")
            is_about_prefect = path != "pyproject.toml" or "tool.prefect" in text
            if is_about_prefect and _NAMES_A_SERVER.search(text):
                return True
    return False
