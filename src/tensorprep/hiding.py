"""Keep values that are named like a key, a token, a secret or a password out of what is stored."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus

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
# The keys of OpenAI, Anthropic, Hugging Face and GitHub, which are known under any name.
_ISSUED = re.compile(
    r"(?<![\w-])(sk-(?=[\w-]*[^\W_]{20})[\w-]{32,}|hf_[A-Za-z]{34}\b|gh[pos]_[^\W_]{36}\b)"
)
# These two decide what is left out of a step's key. That takes more evidence than hiding does,
# since a setting that passed for a credential would leave stale rows behind.
_ENDING = "( (prod|dev|test|staging|read|write|v|old|new))?$"
_API_KEY = re.compile(
    rf"\b((api|access|auth|bearer|private|secret|hf) ?(key|token)s?|authorization){_ENDING}"
)
_PASSWORD = re.compile(rf"\b(secret|pass(w(or)?d|phrase)?|pwd|credentials?){_ENDING}")
_CHOOSES = re.compile(r"\b(model|prompt|template|config|dataset|run|cache|object|blob|s) key$")
_LOOKS_ISSUED = re.compile(  # long, unlike a path or a file's name, and with scattered digits
    r"(?i)(Bearer )?((sk-|hf_|gh[pos]_)\S+|(?=.*[a-f])[0-9a-f]{16,}"
    r"|(?=.*[^\W_]{12})(?=.*[a-z]\d+[a-z]+\d)[\w:=+.-]{20,}(?<!\.\w\w)(?<!\.\w{3})(?<!\.\w{4}))"
)
_LONGEST_KEY = 4096
_UNMISTAKABLE = 12  # characters of a secret, from which on it is recognised inside other texts
_known: set[str] = set()
_fetched: set[str] = set()


class Secret(str):
    """A text from `tp.secret`, which is known for a secret under any name."""

    @classmethod
    def fetched(cls, value: str) -> "Secret":
        _known.add(value)
        _fetched.update([value] * (len(value) >= _UNMISTAKABLE))
        return cls(value)


def is_secret_name(name: object, *, surely: bool = False) -> bool:
    """Whether a name suggests a secret, as `api_key` does and `max_tokens` does not.

    A bare `key` or `token` often holds something else, so it does not count if `surely` is set.
    """
    words = _words(name)
    is_secret = _SURELY_SECRET.search(words) or (not surely and _PERHAPS_SECRET.search(words))
    return bool(is_secret) and not _HARMLESS.search(words)


def is_credential(name: object, value: str, *, is_entry: bool = False) -> bool:
    """Whether a text only opens a door, so that another in its place would change no result.

    `key="image"` is a setting, so under such a name the value must look like an issued key. So must
    a "password" that `is_entry` of a dict, which may be data.
    """
    if isinstance(value, Secret):
        return True
    if not is_secret_name(name):
        return False
    is_named = _API_KEY.search(words := _words(name)) or (not is_entry and _PASSWORD.search(words))
    return bool(is_named) or (_looks_issued(value) and not _CHOOSES.search(words))


def holds_credential(variable: str) -> bool:
    """Whether an environment variable is named like a key. Few hold a setting, as PROMPT_KEY."""
    words = _words(variable)
    is_named = any(kind.search(words) for kind in (_API_KEY, _PASSWORD, _PERHAPS_SECRET))
    return is_secret_name(variable) and is_named and not _CHOOSES.search(words)


def without_credentials(value: Any, name: object = None, *, is_entry: bool = False) -> Any:
    """Return a text, or plain lists and dicts, with a placeholder for each credential."""
    if type(value) is dict:
        return {key: without_credentials(item, key, is_entry=True) for key, item in value.items()}
    if type(value) is list:
        return [without_credentials(item, name, is_entry=is_entry) for item in value]
    if not isinstance(value, str):
        return value
    if is_credential(name, value, is_entry=is_entry):
        return HIDDEN
    value = _ISSUED.sub(HIDDEN, _without_fetched(value))
    return _IN_URL.sub(_unless_a_setting, value) if "://" in value else value


def _unless_a_setting(found: re.Match[str]) -> str:
    if (name := found["name"]) and not is_credential(name, found[0].removeprefix(name)):
        return found[0]
    return (found["user"] or name or "") + HIDDEN


def fetched_in(text: str) -> list[str]:
    """Return the values from `tp.secret` that a text contains."""
    return [secret for secret in [*_fetched] if secret in text]


def _without_fetched(text: str) -> str:
    for secret in fetched_in(text):
        text = text.replace(secret, HIDDEN)
    return text


def _looks_issued(value: str) -> bool:
    return len(value) <= _LONGEST_KEY and bool(_LOOKS_ISSUED.fullmatch(value))


def _words(name: object) -> str:
    return " ".join(_WORDS.findall(name)).lower() if isinstance(name, str) else ""


def without_passwords(text: str) -> str:
    """Return the text with the keys in it hidden, and the passwords in its URLs."""
    text = _ISSUED.sub(HIDDEN, text)
    return _IN_URL.sub(lambda found: (found["user"] or found["name"] or "") + HIDDEN, text)


def remember_secrets(values: Iterable[str]) -> None:
    """Note some secret values, so that `without_known_secrets` hides them from now on."""
    _known.update(values)


def without_known_secrets(text: str, more: Iterable[str] = ()) -> str:
    """Return the text with all remembered secrets, and those in the environment, hidden."""
    variables = (
        value
        for name, value in os.environ.items()
        if is_secret_name(name, surely=True) or holds_credential(name)
    )
    secrets = {secret.strip() for secret in (*_known, *variables, *more)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST and not os.path.isabs(secret):  # as in PWD
            for spelling in (secret, repr(secret)[1:-1], quote(secret), quote_plus(secret)):
                text = text.replace(spelling, HIDDEN)
    return without_passwords(text)


def hide_secrets_in(error: BaseException | None) -> None:
    """Hide the secrets in an error and in its causes, since a traceback would print them."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(without_known_secrets(a) if type(a) is str else a for a in error.args)
        error = error.__cause__ or error.__context__


def hidden(value: Any, name: object = None) -> Any:
    """Return a JSON value in which texts and numbers under a secret's name are placeholders."""
    if isinstance(value, dict):
        inherited = name if is_secret_name(name, surely=True) else None
        return {part: hidden(item, inherited or part) for part, item in value.items()}
    if isinstance(value, list):
        return [hidden(item, name) for item in value]
    if isinstance(value, str):
        is_named = value and value != _HIDDEN_NUMBER and is_secret_name(name)
        is_secret = is_named or isinstance(value, Secret)
        return HIDDEN if is_secret else without_passwords(_without_fetched(value))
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
