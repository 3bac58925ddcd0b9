"""The words of texts and records, whatever their case and punctuation, and hashes of their runs."""

import json
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import regex
from rensa import RMinHash

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Nested
from tensorprep.storage.keys import Array, Positions, offsets_of, scramble
from tensorprep.tasks.codecs.chat.messages import is_turn
from tensorprep.tasks.core.form import TEXT, Form
from tensorprep.tasks.core.operation import one_output

# In scripts that are written without spaces, each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?V1)[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+|[{_UNSPACED}]")
_PLAIN = {code: chr(code).lower() if chr(code).isalnum() else " " for code in range(128)}
_NOT_SAID = ("role", "from", "type", "id", "tool_call_id", "weight")  # keys within a turn
_SAID = {"content", "value", "tool_calls"}
_TYPED = ("type", "text")
_BASE = np.uint64(0x9E3779B97F4A7C15)


class Runs(NamedTuple):
    """A hash of each run of words in some texts, end to end."""

    hashes: Array
    offsets: Positions  # where each text's start, and where the last one's end


def words_of(text: str) -> list[str]:
    if text.isascii():
        return text.translate(_PLAIN).split()
    return list(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def runs_of(texts: Sequence[list[str]], length: int) -> Runs:
    """Hash each run of so many words. A text with fewer words has none."""
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    words = np.fromiter(
        chain.from_iterable(RMinHash.hash_token_sets(texts)), np.uint64, sizes.sum()
    )
    words = np.append(scramble(words, "word"), np.zeros(length, np.uint64))
    hashes = np.zeros(sizes.sum(), np.uint64)
    for shift in range(length):
        hashes = hashes * _BASE + words[shift : shift + len(hashes)]
    is_whole = np.arange(len(hashes)) + length <= np.repeat(sizes.cumsum(), sizes)
    return Runs(hashes[is_whole], offsets_of(np.maximum(sizes - length + 1, 0)))


def rows_in(step: str, values: Nested) -> list[Any]:
    """Return each row's text, or its record as plain lists and dicts."""
    if isinstance(rows := one_output(step, values), list):
        with suppress(ValueError):
            return [row if isinstance(row, str) else json.loads(row) for row in rows]
    raise _no_words(step)


def text_in(value: Any) -> str:
    """Return the texts and numbers in a record, a line each, without its turns' roles and ids."""
    if isinstance(value, dict):
        unsaid = (
            _NOT_SAID if (is_turn(value) and value.keys() & _SAID) or "function" in value else ()
        )
        value = [item for key, item in value.items() if key not in unsaid and (key, item) != _TYPED]
    return "\n".join(map(text_in, value)) if isinstance(value, list) else str(value)


def require_words(step: str, form: Form) -> None:
    """Raise an error if a step's input is known to be neither texts nor records."""
    if form.content != "record" and (form.dtype not in (None, TEXT) or form.listed):
        raise _no_words(step)


def _no_words(step: str) -> UsageError:
    return UsageError(
        f"The step '{step}' compares words, so it takes texts or conversations. Give it the "
        "`input:` that has those, such as `load`."
    )
