"""Keep other sites' pages away from a local server."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose


@dataclass
class SameOriginOnly:
    """Refuses what a page of another origin sends.

    CORS would only hide the answer from that page, and does not apply to websockets.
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
    """A tunnel changes our address, so the origin is compared with the one that was asked for."""
    if "origin" not in headers or headers.get("sec-fetch-site") == "same-origin":
        return True
    return headers["origin"].partition("://")[2] == headers.get("host")
