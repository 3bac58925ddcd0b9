"""The process of a local Prefect server. `discovery.start_server` runs this module."""

import fcntl
import gc
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tensorprep.flows.server.discovery import HOST
from tensorprep.flows.server.home import address_file, open_private, prefect_home, read_password
from tensorprep.storage.backend.files import locked

_DEFAULTS = {
    # In batches, to spare a busy run the CPU. Prefect cuts the interval to whole seconds, and
    # would spin at 0.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
_TEMPORARY = {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",  # it imports every integration
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",  # a run's end waits for them all
}
_SECONDS_FOR_THE_PARENT = 30
_is_dismissed = threading.Event()


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Put off the exit until the parent's run has recorded its end.

        systemd and Slurm signal all processes at once.
        """
        delay = 0 if _is_dismissed.is_set() else _SECONDS_FOR_THE_PARENT
        timer = threading.Timer(delay, super().handle_exit, (sig, frame))
        timer.daemon = True
        timer.start()


def main(listener: socket.socket, temporary: bool) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    address = f"http://{HOST}:{listener.getsockname()[1]}"
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ.update(_TEMPORARY if temporary else {"PREFECT_SERVER_UI_API_URL": "/api"})
    os.environ["PREFECT_API_URL"] = f"{address}/api"
    os.environ["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = address

    gc.disable()  # starting makes a million lasting objects
    from prefect.server.api.server import create_app

    _protect_database()
    app = create_app(ephemeral=temporary, final=not temporary)  # `final` collects garbage
    config = uvicorn.Config(SameOriginOnly(app), log_level="warning", timeout_graceful_shutdown=2)
    server = _Server(config)
    with ExitStack() as lifetime, ExitStack() as start_up:
        # Servers share one database, and two must not migrate it at once.
        start_up.enter_context(locked(prefect_home() / "tensorprep-server.lock"))

        def announce() -> None:
            while not server.started:
                time.sleep(0.02)
            gc.freeze()
            gc.enable()
            if not temporary:
                _publish_address(address, lifetime)
            start_up.close()

        threading.Thread(target=announce, daemon=True).start()
        server.run([listener])


def _protect_database() -> None:
    """Let only the owner read the SQLite database, and so the files that SQLite puts beside it."""
    from prefect.settings import get_current_settings
    from sqlalchemy import make_url

    secret = get_current_settings().server.database.connection_url
    url = make_url(secret.get_secret_value() if secret else "sqlite://")
    path = Path(url.database or "")
    if url.get_backend_name() != "sqlite" or not path.is_absolute():
        return
    if not path.exists():
        open_private(path).close()
    elif path.parent == prefect_home().absolute():  # one that lies elsewhere may be shared
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                os.chmod(f"{path}{suffix}", 0o600)


def _publish_address(address: str, lifetime: ExitStack) -> None:
    address_file().unlink(missing_ok=True)  # whoever has the old file open could lock it
    file = lifetime.enter_context(open_private(address_file()))
    is_generated = os.environ["PREFECT_SERVER_API_AUTH_STRING"] == read_password()
    json.dump({"address": address, "has_generated_password": is_generated}, file)
    file.flush()
    fcntl.flock(file, fcntl.LOCK_EX)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    _is_dismissed.set()
    os.kill(os.getpid(), signal.SIGTERM)


@dataclass
class SameOriginOnly:
    """Middleware that refuses requests from the pages of other sites.

    CORS would only hide the answer from such a page, and does not apply to websockets.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_allowed(Headers(scope=scope)):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse("Other origins are not allowed.", 403)(scope, receive, send)


def _is_allowed(headers: Headers) -> bool:
    """Compare the origin with the host that was asked for, since a tunnel changes our address."""
    if "origin" not in headers or headers.get("sec-fetch-site") == "same-origin":
        return True
    return headers["origin"].partition("://")[2] == headers.get("host")


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), temporary=sys.argv[2] == "temporary")
