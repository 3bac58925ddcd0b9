"""The `loaders:` settings of a pipeline: defaults for `loader()` and `loaders()`."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from tensorprep.errors import UsageError, some, suggest
from tensorprep.tasks.core.settings import Settings

BATCHING = ("pad", "bucket", "budget", "pack", "whole")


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

    whole: bool = Field(False, description="Pack whole texts by best fit, as conversations are.")
    mix: dict[str, NonNegativeFloat] | None = Field(
        None, description="Each part's weight in train."
    )

    def as_recorded(self) -> dict[str, Any]:
        unset = {name for name in (*BATCHING, "target", "mix") if name not in self.model_fields_set}
        return self.model_dump(exclude=unset)


def require_weights(mix: Any, parts: Sequence[str]) -> None:
    """Refuse a mix unless it has a weight for each of the parts, and none above 0 for another."""
    if not isinstance(mix, Mapping):
        raise UsageError(
            f"`mix` takes a weight for each part, as in {dict.fromkeys(parts[:3], 1)}."
        )
    for name, weight in mix.items():
        if (
            isinstance(weight, bool)
            or not isinstance(weight, Real)
            or not 0 <= float(weight) < math.inf
        ):
            raise UsageError(f"The weight of '{name}' in `mix` must be 0 or more, not {weight!r}.")
        if weight and name not in parts:
            raise UsageError(
                f"`mix` names the part '{name}', of which there is no row to load. "
                + suggest(str(name), parts)
            )
    if others := [name for name in parts if name not in mix]:
        raise UsageError(f"`mix` lacks a weight for {some(others)}. Give 0 to leave a part out.")
    if not any(mix.values()):
        raise UsageError("All weights in `mix` are 0. Give one part more.")
