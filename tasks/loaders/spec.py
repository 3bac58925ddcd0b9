"""The `loaders:` settings of a pipeline: defaults for `loader()` and `loaders()`."""

from pydantic import Field, NonNegativeInt, PositiveInt

from tensorprep.tasks.settings import Settings


class LoaderSpec(Settings):
    column: str | list[str] | None = Field(None, description="By default the last step.")
    batch_size: PositiveInt = 64
    shuffle: bool = Field(True, description="Applies to the training rows alone.")
    drop_last: bool = Field(False, description="Applies to the training rows alone.")
    num_workers: NonNegativeInt = 0
    pin_memory: bool = False
    seed: int = Field(0, description="With the epoch, decides the order of the training rows.")
