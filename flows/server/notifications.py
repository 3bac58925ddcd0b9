"""Have the Prefect server post to a URL when a deployment's run fails, or ends with warnings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from uuid import UUID

import httpx
from prefect import get_client
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import ObjectNotFound

from tensorprep.flows.server.connection import without_retries
from tensorprep.flows.server.events import FAILED_EVENT, WARNED_EVENT

# Jinja templates, which the server fills in: the events, the subject's end and the body.
_MESSAGES = {
    "failed": ({FAILED_EVENT}, "{{ deployment.name }} failed", "{{ event.payload.error }}"),
    "crashed": (
        {"prefect.flow-run.Crashed"},
        "{{ deployment.name }} crashed",
        "{{ flow_run.state.message }}",
    ),
    "warned": (
        {WARNED_EVENT},
        "{{ event.payload.name }}@{{ event.payload.version }} has warnings",
        "{{ event.payload.warnings | join('\\n') }}",
    ),
}


@contextmanager
def notifying(deployment: UUID, url: str | None) -> Iterator[None]:
    """Post to `url` within the block. Automations that a killed process has left are removed."""
    name = f"tensorprep-{deployment}"
    _withdraw(name)
    with ExitStack() as stack:
        if url:
            stack.callback(_withdraw, name)
            _post(name, deployment, url)
        yield


def _post(name: str, deployment: UUID, url: str) -> None:
    # Such a URL is often its own password. "text" is what Slack and its like show.
    block = CustomWebhookNotificationBlock.model_validate(
        {"name": "tensorprep", "url": "{{url}}", "secrets": {"url": url}}
        | {"json_data": {"text": "tensorprep: {{subject}}\n{{body}}"}}
    )
    block_id = block.save(name, overwrite=True)
    about = {"prefect.resource.id": f"prefect.deployment.{deployment}"}
    with get_client(sync_client=True) as client:
        for outcome, (events, subject, body) in _MESSAGES.items():
            trigger = EventTrigger.model_validate({"expect": events, "match_related": about})
            message = {"block_document_id": block_id, "subject": subject, "body": body}
            actions = [SendNotification.model_validate(message)]
            automation = {"name": f"{name}-{outcome}", "trigger": trigger, "actions": actions}
            client.create_automation(AutomationCore.model_validate(automation))


def _withdraw(name: str) -> None:
    with suppress(httpx.HTTPError), without_retries(), get_client(sync_client=True) as client:
        for outcome in _MESSAGES:
            for automation in client.read_automations_by_name(f"{name}-{outcome}"):
                client.delete_automation(automation.id)
        with suppress(ObjectNotFound):
            client.delete_block_document(
                client.read_block_document_by_name(name, "custom-webhook").id
            )
