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
from contextlib import ExitStack

from tensorprep.flows.server.discovery import HOST, address_file, prefect_home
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


def main(listener: socket.socket, temporary: bool) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    address = f"http://{HOST}:{listener.getsockname()[1]}"
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ.update(_TEMPORARY if temporary else {"PREFECT_SERVER_UI_API_URL": "/api"})
    os.environ["PREFECT_API_URL"] = f"{address}/api"

    gc.disable()  # starting makes a million lasting objects
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=temporary, final=not temporary)  # `final` collects garbage
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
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


def _publish_address(address: str, lifetime: ExitStack) -> None:
    file = lifetime.enter_context(address_file().open("w"))
    json.dump({"address": address}, file)
    file.flush()
    fcntl.flock(file, fcntl.LOCK_EX)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), temporary=sys.argv[2] == "temporary")
