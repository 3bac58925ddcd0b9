"""What all of a pipeline's settings share."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from tensorprep.errors import suggest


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
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
        return given

    @classmethod
    def from_shorthand(cls, given: Any) -> Any:
        return given


def quoted(value: object) -> str:
    """For a pipeline file. JSON is YAML too, but YAML breaks lines at some characters."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
