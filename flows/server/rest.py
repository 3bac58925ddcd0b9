"""Record a flow run through Prefect's REST API. Importing its client would take a second."""

import json
import os
import time
from base64 import b64encode
from collections.abc import Callable, Iterable
from contextlib import closing
from datetime import UTC, datetime
from http.client import HTTPConnection, HTTPException
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from tensorprep.flows.server.busy import Backoff
from tensorprep.flows.server.discovery import Server

FLOW_NAME = "tensorprep"
_SECONDS = 10


def flow_run_name(dataset: str, start: datetime) -> str:
    return f"{dataset} {start.astimezone():%Y-%m-%d %H:%M:%S}"


class RestError(Exception):
    """The server is down, stays busy, or wants more than a plain request has, such as a key."""


Post: TypeAlias = Callable[[str, object], Any]  # sends JSON to a path, or raises RestError


class RestFlowRun:
    """A flow run that is recorded request by request. It is Running from the start.

    With the `key` of an earlier one it is that flow run again, which may have ended.
    """

    def __init__(
        self,
        post: Post,
        name: str,
        parameters: dict[str, str],
        tags: list[str],
        key: str | None = None,
    ) -> None:
        self._post, flow_id = post, post("/flows/", {"name": FLOW_NAME})["id"]
        run = {"flow_id": flow_id, "name": name, "parameters": parameters, "tags": tags}
        made = post("/flow_runs/", run | {"idempotency_key": key, "state": {"type": "RUNNING"}})
        self.id: str = made["id"]
        self.has_ended: bool = made["state_type"] != "RUNNING"
        self._related = [
            _resource("flow-run", self.id, name),
            _resource("flow", flow_id, FLOW_NAME),
        ]

    def add_task(self, kind: str, title: str, state_name: str, after: Iterable[str]) -> str:
        """Record a task that has ended, below the tasks with the ids `after`. Return its id."""
        task = {"flow_run_id": self.id, "name": title, "task_key": kind, "dynamic_key": title}
        edges = [{"input_type": "task_run", "id": other} for other in after]
        state = {"type": "COMPLETED", "name": state_name, "message": title}
        added = self._post("/task_runs/", task | {"task_inputs": {"body": edges}, "state": state})
        return str(added["id"])

    def add_page(self, key: str, markdown: str) -> None:
        page = {"key": key, "type": "markdown", "data": markdown}
        self._post("/artifacts/", page | {"flow_run_id": self.id})

    def log(self, lines: Iterable[tuple[int, str]], time: str | None = None) -> None:
        source = {"name": "prefect.flow_runs", "flow_run_id": self.id}
        logs = [
            source
            | {"level": level, "message": line, "timestamp": time or datetime.now(UTC).isoformat()}
            for level, line in lines
        ]
        self._post("/logs/", logs)

    def send_event(self, event: dict[str, Any]) -> None:
        self._post("/events", [event | {"related": [*event["related"], *self._related]}])

    def end(self, state: str, message: str | None = None) -> None:
        self._post(
            f"/flow_runs/{self.id}/set_state", {"state": {"type": state, "message": message}}
        )


class PlainClient:
    """Posts JSON to a server that speaks plain HTTP."""

    def __init__(self, server: Server) -> None:
        self._url = urlsplit(server.api_url.rstrip("/"))
        self._headers = {"Content-Type": "application/json"}
        if auth_string := server.auth_string or os.environ.get("PREFECT_API_AUTH_STRING"):
            self._headers["Authorization"] = f"Basic {b64encode(auth_string.encode()).decode()}"

    def post(self, path: str, body: object) -> Any:
        backoff = Backoff()
        try:
            while True:
                status, retry_after, answer = self._request(path, json.dumps(body))
                if not (pause := backoff.pause_after(status, retry_after)):
                    break
                time.sleep(pause)
            if status >= 300:
                raise RestError(f"status {status}")
            return json.loads(answer or "null")
        except (OSError, HTTPException, ValueError) as error:
            raise RestError(str(error)) from error

    def _request(self, path: str, body: str) -> tuple[int, str | None, bytes]:
        with closing(HTTPConnection(self._url.netloc, timeout=_SECONDS)) as connection:
            connection.request("POST", self._url.path + path, body, self._headers)
            response = connection.getresponse()
            return response.status, response.getheader("Retry-After"), response.read()


def _resource(kind: str, resource_id: str, name: str) -> dict[str, str]:
    parts = {"id": f"prefect.{kind}.{resource_id}", "role": kind, "name": name}
    return {f"prefect.resource.{part}": value for part, value in parts.items()}
