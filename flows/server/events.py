"""Tell Prefect of new versions. The store notes each until the server has taken its event."""

from uuid import NAMESPACE_URL, uuid5

from prefect import get_client
from prefect.events import Event
from prefect.events.related import related_resources_from_run_context
from prefect.events.schemas.events import RelatedResource, Resource
from prefect.utilities.asyncutils import run_coro_as_sync

from tensorprep.storage.backend.files import remove, stamp_of
from tensorprep.storage.store import Store

NEW_VERSION_EVENT = "tensorprep.version.created"


def announce_versions(store: Store, name: str) -> None:
    """Oldest first. Unlike `emit_event`, a request tells whether the event has arrived."""
    about = {"prefect.resource.id": f"tensorprep.dataset.{name}", "prefect.resource.name": name}
    for path, note in store.unannounced(name).items():
        if stamp_of(store.version_path(note["version"])):  # else gc has dropped it since
            event = Event(
                id=uuid5(NAMESPACE_URL, f"{store.root}/{name}/{note['run']}"),  # if sent twice
                event=NEW_VERSION_EVENT,
                resource=Resource(about),
                related=run_coro_as_sync(_this_run()) or [],
                payload={"name": name, "store": str(store.root)}
                | {part: note[part] for part in ("version", "rows")},
            )
            with get_client(sync_client=True) as client:
                client.request("POST", "/events", json=[event.model_dump(mode="json")])
        remove(path)


async def _this_run() -> list[RelatedResource]:
    async with get_client() as client:
        return await related_resources_from_run_context(client)
