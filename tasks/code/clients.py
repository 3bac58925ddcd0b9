"""Key a library's client by what decides its answers, and not by its keys or connections."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tensorprep.hiding import is_credential, is_secret_name

_CLIENT = re.compile(r"\.\w*(Client|OpenAI|Anthropic)\w*$")
_SESSION = "requests.sessions.Session"
_ADDRESSES = ("base_url", "_base_url", "endpoint_url", "_endpoint")
_SETTINGS = ("model", "model_name", "provider", "temperature", "top_p", "max_tokens")
_QUERIES, _HEADERS = ("params", "_custom_query"), ("headers", "_custom_headers")
_TRANSPORT = {"user-agent", "accept-encoding", "connection", "cookie"}


def client_settings(value: Any) -> list[list[str]] | None:
    """Return where a client sends its requests and what it adds, or None for any other object."""
    kinds = [f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__]
    is_client = any(map(_CLIENT.search, kinds)) and any(hasattr(value, n) for n in _ADDRESSES)
    if not (is_client or _SESSION in kinds):
        return None
    address = [[name, str(getattr(value, name))] for name in _ADDRESSES if hasattr(value, name)]
    settings = ((name, getattr(value, name, None)) for name in _SETTINGS)
    sent = [pair for pair in _sent(value, _HEADERS) if not is_secret_name(pair[0])]
    sent += [pair for pair in _sent(value, _QUERIES) if not is_credential(*pair)]  # ?key=de
    return [
        *address[:1],
        *([name, str(given)] for name, given in settings if isinstance(given, str | int | float)),
        *sorted([name, given] for name, given in sent if name.lower() not in _TRANSPORT),
    ]


def client_keys(client: Any) -> set[str]:
    """Return the keys that a client holds, so that they can be hidden in messages."""
    held = [*getattr(client, "__dict__", {}).items(), *_sent(client, _QUERIES + _HEADERS)]
    texts = (value for name, value in held if isinstance(value, str) and is_secret_name(name))
    return {text.removeprefix("Bearer ") for text in texts}


def _sent(client: Any, parts: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for part in (getattr(client, name, None) for name in parts):
        if isinstance(part, Mapping):
            yield from ((str(name), str(value)) for name, value in part.items())
