"""`tp.secret`."""

import os
import re
import threading
import time

from tensorprep.errors import UsageError
from tensorprep.flows.server.discovery import find_server, temporary_server
from tensorprep.flows.server.home import prefect_home
from tensorprep.hiding import Secret

_SECONDS_TRUSTED = 60  # a step may ask for each row, and `watch` should hear of a new key
_blocks: dict[str, tuple[float, str]] = {}
_lock = threading.Lock()


def secret(name: str) -> str:
    """Return a key or a password. It goes into no step's key, no store and no log.

    Args:
        name: An environment variable. If that is not set, the Prefect Secret block of that name is
            read, in lower case and with dashes: `caption-key` for CAPTION_KEY.

    Example:
        client = OpenAI(api_key=tp.secret("CAPTION_KEY"))
    """
    if given := os.environ.get(name, "").strip("\r\n"):  # as a file of variables may end its lines
        return Secret.fetched(given)
    block = re.sub(r"[^a-z0-9]+", "-", name.lower())
    with _lock:
        if block not in _blocks or time.monotonic() > _blocks[block][0]:
            if (value := _from_block(block)) is None:
                raise UsageError(
                    f"The secret {name} is not set. Set that environment variable, or save a "
                    f"Prefect Secret block named '{block}'."
                )
            _blocks[block] = time.monotonic() + _SECONDS_TRUSTED, value
        return Secret.fetched(_blocks[block][1])


def _from_block(name: str) -> str | None:
    if not (server := find_server()) and not (prefect_home() / "prefect.db").exists():
        return None
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    from tensorprep.flows.server.connection import connected

    with connected(server or temporary_server()), get_client(sync_client=True) as client:
        try:
            return str(client.read_block_document_by_name(name, "secret").data["value"])
        except ObjectNotFound:
            return None
