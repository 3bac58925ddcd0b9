"""What a user writes for any step."""

from typing import Any

from pydantic import BeforeValidator, Field

from tensorprep.tasks.settings import Settings

listed = BeforeValidator(
    lambda given: (
        given if isinstance(given, list | tuple) or hasattr(given, "__array__") else [given]
    )
)


class StepSpec(Settings):
    input: str | None = Field(None, description="The step to read; by default the one above.")
    salt: str | None = Field(None, description="Change it to recompute this step and those below.")
    keep: bool = Field(True, description="If false, rows pass through without being stored.")
    use: Any = Field(description="Its kind, or a function of your own.")
