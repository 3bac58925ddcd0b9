"""What users write: the base of all settings, and the settings that every step has."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tensorprep.errors import suggest

NAME = re.compile(r"\w[\w-]{0,63}")  # of a step, a field or an output
_RESERVED_NAMES = ("id", "label", "split")  # `data.row()` has these beside the columns

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
DURATION_PATTERN = r"^(\d{1,7}|(\d{1,5}[smhdw]){1,5})$"

listed = BeforeValidator(
    lambda given: (
        given if isinstance(given, list | tuple) or hasattr(given, "__array__") else [given]
    )
)


class UnknownKeyError(ValueError):
    """A key that these settings do not have, though others may."""

    def __init__(self, key: object, known: list[str]) -> None:
        super().__init__(f"unknown key '{key}'. {suggest(str(key), known)}")
        self.key = key


class Settings(BaseModel):
    """The base of all settings. It refuses an unknown key, and names the nearest known one."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        given = cls.from_shorthand(given)
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            known = [info.alias or name for name, info in cls.model_fields.items()]
            for key in given:
                if key not in known:
                    raise UnknownKeyError(key, known)
        return given

    @classmethod
    def from_shorthand(cls, given: Any) -> Any:
        return given


def quoted(value: object) -> str:
    """Format a value for a pipeline file: as JSON, with escapes where YAML would break a line."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def seconds_in(text: str) -> int | None:
    """Return the seconds in a duration such as 90, 15m or 1h30m, or None for any other text."""
    if not re.fullmatch(DURATION_PATTERN, text):
        return None
    parts = re.findall(r"(\d+)(\D?)", text)
    return sum(int(number) * _SECONDS[unit or "s"] for number, unit in parts)


def require_name(name: object, of: str) -> None:
    if not isinstance(name, str) or not NAME.fullmatch(name) or name in _RESERVED_NAMES:
        raise ValueError(
            f"{name!r} cannot name a {of}. Use up to 64 letters, digits, _ and -, and none of "
            f"{', '.join(_RESERVED_NAMES)}."
        )


class StepSpec(Settings):
    """The settings that every kind of step accepts."""

    input: Annotated[list[str], listed, Field(min_length=1)] | None = Field(
        None, description="The steps or outputs to read; by default the step above."
    )
    salt: str | None = Field(None, description="Change it to recompute this step and those below.")
    keep: bool = Field(True, description="If false, rows pass through without being stored.")
    use: Any = Field(description="Its kind, or a function of your own.")


class Encoded(Settings):
    """The base of the settings of anything that reads text files, which have an `encoding`."""

    encoding: str | None = None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown encoding '{encoding}'. Try utf-8 or cp1252.") from None
        return encoding
