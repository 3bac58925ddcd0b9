"""What all of a pipeline's settings share."""

import json
import re
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from tensorprep.errors import suggest

NAME = re.compile(r"\w[\w-]{0,63}")  # of a step, a field or an output
_RESERVED_NAMES = ("id", "label", "split")  # `data.row()` has these beside the columns


class Settings(BaseModel):
    """Refuses an unknown key, naming the nearest known one."""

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
                    raise ValueError(f"unknown key '{key}'. {suggest(str(key), known)}")
        return given

    @classmethod
    def from_shorthand(cls, given: Any) -> Any:
        return given


def quoted(value: object) -> str:
    """For a pipeline file. JSON is YAML too, but YAML breaks lines at some characters."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def require_name(name: object, of: str) -> None:
    if not isinstance(name, str) or not NAME.fullmatch(name) or name in _RESERVED_NAMES:
        raise ValueError(
            f"{name!r} cannot name a {of}. Use up to 64 letters, digits, _ and -, and none of "
            f"{', '.join(_RESERVED_NAMES)}."
        )
