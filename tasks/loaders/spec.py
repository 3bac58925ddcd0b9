"""The `loaders:` settings of a pipeline: defaults for `loader()` and `loaders()`."""

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from tensorprep.tasks.core.settings import Settings

BATCHING = ("pad", "bucket", "budget", "pack")


class LoaderSpec(Settings):
    column: str | list[str] | None = Field(None, description="By default the last step.")
    target: str | None = Field(None, description="A column to take the place of the labels.")
    batch_size: PositiveInt = 64
    shuffle: bool = Field(True, description="Applies to the training rows alone.")
    drop_last: bool = Field(False, description="Applies to the training rows alone.")
    num_workers: NonNegativeInt = 0
    pin_memory: bool = False
    seed: int = Field(0, description="With the epoch, decides the order of the training rows.")
    pad: float | None = Field(None, description="The value to pad ragged rows with.")
    bucket: bool = Field(False, description="Rows of one shape, or of like lengths, share a batch.")
    budget: PositiveInt | None = Field(None, description="The most values in a batch.")
    pack: PositiveInt | None = Field(None, description="The length to pack tokens to.")

    def as_recorded(self) -> dict[str, Any]:
        unset = {name for name in (*BATCHING, "target") if name not in self.model_fields_set}
        return self.model_dump(exclude=unset)
