"""Find a Prefect server, or start one. Prefect is imported only if its settings may name one."""

import atexit
import fcntl
import json
import os
import re
import selectors
import socket
import subprocess
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tensorprep.errors import TensorprepError, UsageError, explained
from tensorprep.flows.server.home import (
    address_file,
    ensure_password,
    log_file,
    open_private,
    password_file,
    prefect_home,
    read_password,
)

HOST = "127.0.0.1"
DEFAULT_PORT = 4200
_START_SECONDS = 180
_NAMES_A_SERVER = re.compile(r"PREFECT_API_URL|\bapi\.url|\bapi\]|\bapi\s*=", re.IGNORECASE)
_NAMES_A_PASSWORD = re.compile("auth_string", re.IGNORECASE)
_SERVER_AUTH = "PREFECT_SERVER_API_AUTH_STRING"


@dataclass
class Server:
    """A Prefect server's addresses and password, and its process if we started it."""

    api_url: str
    ui_url: str | None  # None for a temporary server
    process: "subprocess.Popen[bytes] | None" = None  # if this process started it
    auth_string: str | None = field(default=None, repr=False)  # None leaves it to the settings
    password_file: Path | None = None  # if the password is the generated one

    def __post_init__(self) -> None:
        bypass_proxy(self.api_url)

    def link(self, flow_run_id: object) -> str | None:
        return f"{self.ui_url}/runs/flow-run/{flow_run_id}" if self.ui_url else None

    @property
    def is_alive(self) -> bool:
        """Whether we have started it, and its process has not ended."""
        return bool(self.process and self.process.poll() is None)

    def is_ready(self, patience: float = 0) -> bool:
        """Whether a server that we started has answered or ended, within so many seconds."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._greeting, selectors.EVENT_READ)
            return bool(selector.select(patience))

    def wait_until_ready(self) -> None:
        if not self.process:
            return
        with suppress(OSError):
            has_answered = self.is_ready(_START_SECONDS) and self._greeting.recv(1, socket.MSG_PEEK)
            if has_answered and self.is_alive:
                return
        self.stop()
        raise TensorprepError(f"The Prefect server did not start. Its log is {log_file()}.")

    @cached_property
    def _greeting(self) -> socket.socket:
        """A request that waits in the listener's queue until the server is up."""
        connection = socket.socket()
        with suppress(OSError):  # it has ended, and the socket then reads as closed
            connection.connect((HOST, urlsplit(self.api_url).port))
            connection.sendall(b"GET /api/health HTTP/1.0\r\n\r\n")
        weakref.finalize(self, connection.close)
        return connection

    def stop(self) -> None:
        if self.is_alive:
            assert self.process and self.process.stdin
            with suppress(BrokenPipeError):  # closing would not do, since a fork may share the pipe
                os.write(self.process.stdin.fileno(), b"\n")
            try:
                self.process.wait(10)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()


_temporary: Server | None = None


def bypass_proxy(url: str) -> None:
    """Add a loopback URL's host to NO_PROXY, since no proxy can reach it."""
    from urllib.request import getproxies  # slow, and a run with nothing to do has no server

    host, proxies = urlsplit(url).hostname, getproxies()
    exempt = [name.strip() for name in proxies.pop("no", "").split(",") if name.strip()]
    if proxies and host in (HOST, "localhost") and not {host, "*"} & {*exempt}:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*exempt, str(host)])


def find_server() -> Server | None:
    return configured_server() or local_server()


def plain_server() -> Server | None:
    """Return the server of `find_server`, if it speaks plain HTTP and is known without Prefect."""
    if "prefect" in sys.modules:  # this may be a subflow, and the engine costs little by now
        return None
    if url := os.environ.get("PREFECT_API_URL"):
        usual = f"{url.rstrip('/').removesuffix('/api')}/v2"
        ui_url = os.environ.get("PREFECT_UI_URL", usual)
        return _server_at(url, ui_url) if url.startswith("http://") else None
    return None if _may_be_configured() else local_server()


def lost_warning(server: Server) -> str:
    return (
        f"The Prefect server at {server.api_url} stopped answering, so its record of this run "
        "is not whole. The version is stored, and the next run sends any event that is due."
    )


def configured_server() -> Server | None:
    """Return the server in Prefect's settings, or that of the flow run that we are inside."""
    if "prefect" not in sys.modules and not _may_be_configured():
        return None
    from prefect.context import FlowRunContext
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if url := settings.api.url:
        # A self-hosted server has its current UI under /v2, unless the settings say otherwise.
        ui_url = settings.ui_url
        return _server_at(url, f"{ui_url}/v2" if url.rstrip("/") == f"{ui_url}/api" else ui_url)
    if outer := FlowRunContext.get():
        return _server_at(str(outer.client.api_url).rstrip("/"), None)
    return None


def local_server() -> Server | None:
    """Return the server that `tensorprep ui` is running on this machine, if any."""
    with suppress(OSError, ValueError, KeyError), address_file().open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            published = json.load(file)
            address = published["address"]
            # Containers may share a host name too.
            socket.create_connection((HOST, urlsplit(address).port), timeout=2).close()
            server = Server(f"{address}/api", f"{address}/v2")
            if published.get("has_generated_password"):
                server.auth_string, server.password_file = read_password(), password_file()
            return server
    return None


def temporary_server() -> Server:
    """Return this process's temporary server, which starts in the background on the first call."""
    global _temporary
    if _temporary is None or not _temporary.is_alive:
        _temporary = start_server(0, temporary=True)
    return _temporary


def start_server(port: int, *, temporary: bool = False) -> Server:
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {port}: {error}. Choose another --port.") from None
    # -P: modules in the user's folder must not shadow the server's.
    command = [sys.executable, "-P", "-m", "tensorprep.flows.server.process"]
    with listener, explained(f"write {log_file()}"):
        address = f"http://{HOST}:{listener.getsockname()[1]}"
        bypass_proxy(address)  # the server is a client of its own
        generated = ensure_password()
        password = generated if temporary else _chosen_password() or generated
        with open_private(log_file()) as log:
            process = subprocess.Popen(
                [*command, str(listener.fileno()), "temporary" if temporary else "lasting"],
                env=os.environ | {_SERVER_AUTH: password, "PREFECT_API_AUTH_STRING": password},
                stdin=subprocess.PIPE,  # it ends when this pipe does, even after kill -9
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C must leave it time to record the cancellation
            )
    server = Server(f"{address}/api", None if temporary else f"{address}/v2", process, password)
    server.password_file = password_file() if password == generated else None
    atexit.register(server.stop)
    return server


def _server_at(url: str, ui_url: str | None) -> Server:
    """Return the server at a URL, which may be our own. The URL loses its credentials."""
    url, credentials = _split_credentials(url)
    local = local_server()
    if local and url.rstrip("/").replace("//localhost:", f"//{HOST}:") == local.api_url:
        return replace(local, auth_string=local.auth_string or credentials)
    return Server(url, ui_url and _split_credentials(ui_url)[0], auth_string=credentials)


def _split_credentials(url: str) -> tuple[str, str | None]:
    """Split a URL from its credentials. Unlike `urlsplit`, this copes with any password."""
    if not (parts := re.fullmatch(r"(\w+://)?(.*)@(.*)", url, re.DOTALL)):
        return url, None
    user, _, password = parts[2].partition(":")
    return (parts[1] or "") + parts[3], unquote(f"{user}:{password}")


def _chosen_password() -> str | None:
    """Return the password that the user's Prefect settings give to servers, if any."""
    if "prefect" not in sys.modules and not _may_set(_SERVER_AUTH, _NAMES_A_PASSWORD):
        return None
    from prefect.settings import get_current_settings

    secret = get_current_settings().server.api.auth_string
    return secret.get_secret_value() if secret else None


def _may_be_configured() -> bool:
    return _may_set("PREFECT_API_URL", _NAMES_A_SERVER)


def _may_set(variable: str, in_files: re.Pattern[str]) -> bool:
    if os.environ.get(variable):
        return True
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or prefect_home() / "profiles.toml"
    for path in (profiles, ".env", "prefect.toml", "pyproject.toml"):
        with suppress(OSError):
            text = Path(path).read_text(errors="replace")
            is_about_prefect = path != "pyproject.toml" or "tool.prefect" in text
            if is_about_prefect and in_files.search(text):
                return True
    return False
