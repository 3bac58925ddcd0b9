"""What a user writes for any step."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tensorprep.tasks.settings import Settings

listed = BeforeValidator(
    lambda given: (
        given if isinstance(given, list | tuple) or hasattr(given, "__array__") else [given]
    )
)


class StepSpec(Settings):
    input: Annotated[list[str], listed, Field(min_length=1)] | None = Field(
        None, description="The steps or outputs to read; by default the step above."
    )
    salt: str | None = Field(None, description="Change it to recompute this step and those below.")
    keep: bool = Field(True, description="If false, rows pass through without being stored.")
    use: Any = Field(description="Its kind, or a function of your own.")
