"""Tell Prefect of failures, warnings and new versions, and of the assets that those are."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias
from uuid import NAMESPACE_URL, UUID, uuid4, uuid5

from tensorprep.errors import DamageError
from tensorprep.storage.backend.files import remove, stamp_of
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.records import Summary
from tensorprep.storage.keys import digest
from tensorprep.storage.store import Store

NEW_VERSION_EVENT = "tensorprep.version.created"
WARNED_EVENT = "tensorprep.run.warned"
FAILED_EVENT = "tensorprep.run.failed"

# Sends one event, after adding the flow run to its related resources. Raises if it does not arrive.
Send: TypeAlias = Callable[[dict[str, Any]], object]

# Prefect's rules for the key of an asset.
_NOT_IN_KEYS = re.compile(r"""[\s\0#?&%"'<>[\]{}|\\^`\ud800-\udfff]""")
_LONGEST_KEY = 512


def announce_versions(store: Store, name: str, send: Send, last_run: str | None = None) -> None:
    """Send the events of each version up to `last_run` that no server has had, oldest first."""
    for path, note in store.unannounced(name).items():
        if last_run and note["run"] > last_run:
            return
        if stamp_of(store.version_path(note["version"])):  # else gc has dropped it since
            payload = {"name": name, "store": str(store.root)}
            payload |= {part: note[part] for part in ("version", "rows")}
            # With fixed ids, a server counts an event once even if it is sent again.
            event_id = uuid5(NAMESPACE_URL, f"{store.root}/{name}/{note['run']}")
            send(_dataset_event(NEW_VERSION_EVENT, event_id, payload))
            for event in _asset_events(event_id, payload, _source_of(store, name, note["run"])):
                send(event)
        remove(path)


def announce_warnings(summary: Summary, warnings: list[str], send: Send) -> None:
    if warnings and "preview_of" not in summary:
        payload = {part: summary[part] for part in ("name", "store", "version")}
        send(_dataset_event(WARNED_EVENT, uuid4(), payload | {"warnings": warnings}))


def announce_failure(name: str, error: str, send: Send) -> None:
    """Send our own event for a failed run, since Prefect may hold its own back for 15 minutes."""
    send(_dataset_event(FAILED_EVENT, uuid4(), {"name": name, "error": error}))


def asset_key(place: str) -> str:
    """Return a path or a URL as a key that Prefect takes. If that alters it, a hash is added."""
    uri = place if is_url(place) else f"file://{place}"
    key = _NOT_IN_KEYS.sub("_", uri)
    if key == uri and len(key) <= _LONGEST_KEY:
        return key
    return f"{key[: _LONGEST_KEY - 9]}-{digest(ascii(uri))[:8]}"


def _asset_events(
    version_event: UUID, payload: dict[str, Any], source: str | None
) -> Iterator[dict[str, Any]]:
    """Yield what Prefect's `@materialize` would send for a dataset that is made from `source`."""
    related = []
    if source:
        upstream = {"prefect.resource.id": asset_key(source)}
        yield _event("prefect.asset.referenced", uuid5(version_event, "source"), upstream, {})
        related.append(upstream | {"prefect.resource.role": "asset"})
    maker = {"prefect.resource.id": "tensorprep", "prefect.resource.role": "asset-materialized-by"}
    key = asset_key("{store}/refs/{name}".format_map(payload))
    asset = {"prefect.resource.id": key, "prefect.resource.name": payload["name"]}
    kind, event_id = "prefect.asset.materialization.succeeded", uuid5(version_event, "dataset")
    yield _event(kind, event_id, asset, payload) | {"related": [*related, maker]}


def _source_of(store: Store, name: str, run_id: str) -> str | None:
    """Return the path or the URL that a run read, or None for data in memory."""
    with suppress(DamageError):
        if is_url(source := store.run(name, run_id).source) or source.startswith("/"):
            return source
    return None


def _dataset_event(kind: str, event_id: UUID, payload: dict[str, Any]) -> dict[str, Any]:
    name = payload["name"]
    about = {"prefect.resource.id": f"tensorprep.dataset.{name}", "prefect.resource.name": name}
    return _event(kind, event_id, about, payload)


def _event(
    kind: str, event_id: UUID, resource: dict[str, str], payload: dict[str, Any]
) -> dict[str, Any]:
    event = {"id": str(event_id), "event": kind, "occurred": datetime.now(UTC).isoformat()}
    return event | {"resource": resource, "related": [], "payload": payload}
