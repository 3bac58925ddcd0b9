"""Tell Prefect of new versions. The store notes each until the server has taken its event."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from tensorprep.storage.backend.files import remove, stamp_of
from tensorprep.storage.store import Store

NEW_VERSION_EVENT = "tensorprep.version.created"


def announce_versions(store: Store, name: str, send: Callable[[dict[str, Any]], object]) -> None:
    """Oldest first. `send` raises unless the event has arrived."""
    about = {"prefect.resource.id": f"tensorprep.dataset.{name}", "prefect.resource.name": name}
    for path, note in store.unannounced(name).items():
        if stamp_of(store.version_path(note["version"])):  # else gc has dropped it since
            payload = {"name": name, "store": str(store.root)}
            event = {
                "id": str(uuid5(NAMESPACE_URL, f"{store.root}/{name}/{note['run']}")),  # if resent
                "event": NEW_VERSION_EVENT,
                "occurred": datetime.now(UTC).isoformat(),
                "resource": about,
                "payload": payload | {part: note[part] for part in ("version", "rows")},
            }
            send(event)
        remove(path)
