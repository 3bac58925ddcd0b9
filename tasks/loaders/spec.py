"""The `loaders:` settings of a pipeline: defaults for `loader()` and `loaders()`."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from tensorprep.errors import UsageError, some, suggest
from tensorprep.tasks.core.settings import Settings, listed, seconds_in

BATCHING = ("pad", "bucket", "budget", "pack", "whole")
_MOST_SIDE, _MOST_PATCHES = 16_384, 100_000
# Each way of drawing samples, with the options that only it takes.
_WAYS = {
    "window": ("horizon", "stride", "max_gap"),
    "patch": ("patches", "foreground"),
    "one_of": (),
}
DRAWING = tuple(name for way, options in _WAYS.items() for name in (way, *options))

_Side = Annotated[int, Field(gt=0, le=_MOST_SIDE)]


class Drawing(Settings):
    """A loader's options for samples that are drawn when they are read."""

    window: PositiveInt | None = Field(None, description="The rows of a series in each input.")
    horizon: NonNegativeInt = Field(1, description="The rows after a window in its target.")
    stride: PositiveInt = Field(1, description="The rows from one window's start to the next.")
    max_gap: str | None = Field(None, description="The longest time between a window's rows.")
    patch: Annotated[list[_Side], listed, Field(min_length=1, max_length=3)] | None = Field(
        None, description="The sides of a patch, or one side for all axes."
    )
    patches: int = Field(1, gt=0, le=_MOST_PATCHES, description="Of each row, in each epoch.")
    foreground: float = Field(0, ge=0, le=1, description="The share that is centred on the mask.")
    one_of: str | None = Field(None, description="A step of whose children each row gets one.")

    @classmethod
    def of(cls, asked: dict[str, Any], usual: Mapping[str, Any]) -> "Drawing":
        """Return a call's options, on top of the `usual` ones unless it names another way."""
        ways = _ways_in(asked) or [way for way in _ways_in(usual) if way not in asked]
        given = {n: usual[n] for way in ways for n in (way, *_WAYS[way]) if n in usual} | asked
        try:
            return Drawing(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            what = f"`{first['loc'][0]}` cannot be {first['input']!r}: " if first["loc"] else ""
            raise UsageError(f"{what}{first['msg'].removeprefix('Value error, ')}") from None

    @field_validator("max_gap")
    @classmethod
    def _duration(cls, gap: str | None) -> str | None:
        if gap is not None and (gap.isdigit() or not seconds_in(gap)):
            raise ValueError("it takes a time such as 90s, 30m, 12h or 3d.")
        return gap

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if len(ways := _ways_in(vars(self))) > 1:
            raise ValueError(f"`{ways[0]}` and `{ways[1]}` each draw the samples. Drop one.")
        for way, options in _WAYS.items():
            if way not in ways and (lone := self.model_fields_set.intersection(options)):
                raise ValueError(f"`{min(lone)}` goes with `{way}`. Add that, or drop it.")
        return self


def _ways_in(options: Mapping[str, Any]) -> list[str]:
    return [way for way in _WAYS if options.get(way) is not None]


class LoaderSpec(Drawing):
    column: str | list[str] | None = Field(None, description="By default the last step.")
    target: str | list[str] | None = Field(
        None, description="A column to take the place of the labels, or a window's features."
    )
    classes: list[str] | None = Field(None, description="Numbers a `target` of texts, in order.")
    batch_size: PositiveInt = 64
    shuffle: bool = Field(True, description="Applies to the training rows alone.")
    drop_last: bool = Field(False, description="Applies to the training rows alone.")
    num_workers: NonNegativeInt = 0
    pin_memory: bool = False
    seed: int = Field(0, description="With the epoch, decides the order of the training rows.")
    pad: float | dict[str, float] | None = Field(
        None, description="The value to pad ragged rows with, or one for each named column."
    )
    bucket: bool | str | list[str] = Field(
        False, description="Rows of one shape, or of like lengths, share a batch. May name columns."
    )
    budget: PositiveInt | None = Field(None, description="The most values in a batch.")
    pack: PositiveInt | None = Field(None, description="The length to pack tokens to.")

    whole: bool = Field(False, description="Pack whole texts by best fit, as conversations are.")
    mix: dict[str, NonNegativeFloat] | None = Field(
        None, description="Each part's weight in train."
    )

    def as_recorded(self) -> dict[str, Any]:
        unset = {*BATCHING, *DRAWING, "target", "classes", "mix"} - self.model_fields_set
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
