"""Tell Prefect of failures, warnings and new versions."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from uuid import NAMESPACE_URL, UUID, uuid4, uuid5

from tensorprep.storage.backend.files import remove, stamp_of
from tensorprep.storage.format.records import Summary
from tensorprep.storage.store import Store

NEW_VERSION_EVENT = "tensorprep.version.created"
WARNED_EVENT = "tensorprep.run.warned"
FAILED_EVENT = "tensorprep.run.failed"


def announce_versions(store: Store, name: str, send: Callable[[dict[str, Any]], object]) -> None:
    """Oldest first. The store notes each until `send`, which raises otherwise, has taken it."""
    for path, note in store.unannounced(name).items():
        if stamp_of(store.version_path(note["version"])):  # else gc has dropped it since
            payload = {"name": name, "store": str(store.root)}
            payload |= {part: note[part] for part in ("version", "rows")}
            own_id = uuid5(NAMESPACE_URL, f"{store.root}/{name}/{note['run']}")  # if it is resent
            send(_event(NEW_VERSION_EVENT, own_id, payload))
        remove(path)


def announce_warnings(
    summary: Summary, warnings: list[str], send: Callable[[dict[str, Any]], object]
) -> None:
    if warnings and "preview_of" not in summary:
        payload = {part: summary[part] for part in ("name", "store", "version")}
        send(_event(WARNED_EVENT, uuid4(), payload | {"warnings": warnings}))


def announce_failure(name: str, error: str, send: Callable[[dict[str, Any]], object]) -> None:
    """Prefect may hold its own event back for 15 minutes, waiting for one that never comes."""
    send(_event(FAILED_EVENT, uuid4(), {"name": name, "error": error}))


def _event(kind: str, own_id: UUID, payload: dict[str, Any]) -> dict[str, Any]:
    name = payload["name"]
    about = {"prefect.resource.id": f"tensorprep.dataset.{name}", "prefect.resource.name": name}
    event = {"id": str(own_id), "event": kind, "occurred": datetime.now(UTC).isoformat()}
    return event | {"resource": about, "payload": payload}
