"""What all of a pipeline's settings share."""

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
