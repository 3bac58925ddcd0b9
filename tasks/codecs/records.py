"""Nested JSON as a field. It is stored as UTF-8, and users get plain lists and dicts."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.core.codec import Codec, require_batch
from tensorprep.tasks.core.form import BYTES, Form
from tensorprep.tasks.core.samples import Samples


class RecordCodec(Codec):
    """Its samples are JSON texts."""

    name = description = "records"
    default_steps = ("load",)

    @property
    def form(self) -> Form:
        return Form(BYTES, [], content="record")

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        return [as_json(record, "A sample") for record in given]

    def decode(self, samples: Samples) -> list[bytes]:
        return [str(text).encode() for text in samples]


def as_json(record: Any, holder: str) -> str:
    """Return the one text of a record, however its file was spaced. `holder` is for messages."""
    try:
        text = json.dumps(record, ensure_ascii=False, separators=(",", ":"), default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{holder} is no JSON: {error}. Name its other parts, with dots as in `doc.body`."
        ) from None
    # Half of a surrogate pair becomes JSON's own escape.
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping | Decimal):
        return dict(value) if isinstance(value, Mapping) else float(value)
    if convert := getattr(value, "tolist", None) or getattr(value, "isoformat", None):
        return convert()
    raise TypeError(f"it holds a value of the type {type(value).__name__}")
