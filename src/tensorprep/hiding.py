"""Keep values that are named like a key, a token, a secret or a password out of what is stored."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tensorprep.errors import UsageError

HIDDEN = "<hidden>"

_HIDDEN_NUMBER = f"{HIDDEN} number"
_SHORTEST = 6  # a shorter secret would be found in any text

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SURELY_SECRET = re.compile(
    r"\b(api|access|auth|bearer|private|hf|license|licence) ?(key|token)s?\b|secret|passw(or)?d"
    r"|passphrase|credential|authorization|^((db|user|admin|smtp|ftp) )?(pass|pw|pwd)$|\bauth$"
)
_PERHAPS_SECRET = re.compile(r"\b(key|token)( (prod|dev|test|staging|read|write|v|old|new))?$")
_HARMLESS = re.compile(
    r"\b([be]o[st]|pad|unk|sep|cls|mask|start|end|stop|image|audio|special|class|max|min) token$"
    r"|\b(sort|group|label|target|text|image|mask|audio|video|caption|input|output|column|primary"
    r"|data|feature|id|join|meta) key$| (file|path|name|dir|folder)$"
)
_IN_URL = re.compile(
    r"(?P<user>(?<=://)[^\s/:@'\"]*:)(?!\d+/|%s@)[^\s'\"{}]+(?=@)|(?<=://)[\w-]{16,}(?=@)"
    r"|(?P<name>(?i:[?&;](\w*[_-])?(api_?)?(key|token|secret|password|pwd))=)(?!%s)[^\s&;'\"{}]+"
)
_known: set[str] = set()


def is_secret_name(name: object, *, surely: bool = False) -> bool:
    """Whether a name suggests a secret, as `api_key` does and `max_tokens` does not.

    A bare `key` or `token` often holds something else, so it does not count if `surely` is set.
    """
    words = " ".join(_WORDS.findall(name)).lower() if isinstance(name, str) else ""
    is_secret = _SURELY_SECRET.search(words) or (not surely and _PERHAPS_SECRET.search(words))
    return bool(is_secret) and not _HARMLESS.search(words)


def without_passwords(text: str) -> str:
    """Return the text with each password or key in a URL or a connection string hidden."""
    return _IN_URL.sub(lambda found: (found["user"] or found["name"] or "") + HIDDEN, text)


def remember_secrets(values: Iterable[str]) -> None:
    """Note some secret values, so that `without_known_secrets` hides them from now on."""
    _known.update(values)


def without_known_secrets(text: str, more: Iterable[str] = ()) -> str:
    """Return the text with all remembered secrets, and those in the environment, hidden."""
    variables = (value for name, value in os.environ.items() if is_secret_name(name, surely=True))
    for secret in sorted({*_known, *variables, *more}, key=len, reverse=True):
        if len(secret) >= _SHORTEST and not os.path.isabs(secret):  # as in PWD
            text = text.replace(secret, HIDDEN)
    return without_passwords(text)


def hidden(value: Any, name: object = None) -> Any:
    """Return a JSON value in which texts and numbers under a secret's name are placeholders."""
    if isinstance(value, dict):
        inherited = name if is_secret_name(name, surely=True) else None
        return {part: hidden(item, inherited or part) for part, item in value.items()}
    if isinstance(value, list):
        return [hidden(item, name) for item in value]
    if isinstance(value, str):
        return (
            HIDDEN
            if value and value != _HIDDEN_NUMBER and is_secret_name(name)
            else without_passwords(value)
        )
    is_secret = type(value) in (int, float) and is_secret_name(name, surely=True)
    return _HIDDEN_NUMBER if is_secret else value


def with_hidden_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a step's settings with the secrets among its arguments hidden."""
    return settings | {name: hidden(settings[name]) for name in settings.keys() & {"arguments"}}


def secrets_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each part of a JSON value that is or would be hidden."""
    if isinstance(value, dict):
        for part, item in value.items():
            yield from secrets_in(item, name if is_secret_name(name, surely=True) else part)
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, name)
    elif HIDDEN in str(hidden(value, name)):
        yield name, str(value)


def revealed(value: Any, name: str = "") -> Any:
    """Fill a JSON value's placeholders in from the environment, as `api_key` from API_KEY."""
    if isinstance(value, dict):
        return {part: revealed(item, part) for part, item in value.items()}
    if isinstance(value, list):
        return [revealed(item, name) for item in value]
    if not (isinstance(value, str) and HIDDEN in value):
        return value
    if (found := os.environ.get(variable := re.sub(r"\W", "_", name).upper())) is None:
        raise UsageError(f"its argument '{name}' is not stored; set {variable} to that value")
    return json.loads(found) if value == _HIDDEN_NUMBER and found.isdecimal() else found
