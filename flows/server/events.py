"""Tell Prefect of warnings, and of new versions, which the store notes until it has heard."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from uuid import NAMESPACE_URL, UUID, uuid4, uuid5

from tensorprep.errors import counted
from tensorprep.storage.backend.files import remove, stamp_of
from tensorprep.storage.format.records import Summary
from tensorprep.storage.store import Store

NEW_VERSION_EVENT = "tensorprep.version.created"
WARNED_EVENT = "tensorprep.run.warned"


def announce_versions(store: Store, name: str, send: Callable[[dict[str, Any]], object]) -> None:
    """Oldest first. `send` raises unless the event has arrived."""
    for path, note in store.unannounced(name).items():
        if stamp_of(store.version_path(note["version"])):  # else gc has dropped it since
            payload = {"name": name, "store": str(store.root)}
            payload |= {part: note[part] for part in ("version", "rows")}
            own_id = uuid5(NAMESPACE_URL, f"{store.root}/{name}/{note['run']}")  # if it is resent
            send(_event(NEW_VERSION_EVENT, own_id, payload))
        remove(path)


def announce_warnings(summary: Summary, send: Callable[[dict[str, Any]], object]) -> None:
    """Rejected rows count as one."""
    warnings, rejected = list(summary["warnings"]), summary["rejected"]
    if rejected:
        example = "{id}: {reason}".format_map(rejected[0])
        warnings.append(f"Rejected {counted(len(rejected), 'row')}, such as {example}.")
    if warnings and "preview_of" not in summary:
        payload = {part: summary[part] for part in ("name", "store", "version")}
        send(_event(WARNED_EVENT, uuid4(), payload | {"warnings": warnings}))


def _event(kind: str, own_id: UUID, payload: dict[str, Any]) -> dict[str, Any]:
    name = payload["name"]
    about = {"prefect.resource.id": f"tensorprep.dataset.{name}", "prefect.resource.name": name}
    event = {"id": str(own_id), "event": kind, "occurred": datetime.now(UTC).isoformat()}
    return event | {"resource": about, "payload": payload}
