"""The settings of each kind of step."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from tensorprep.errors import UsageError
from tensorprep.tasks.settings import Settings

DEFAULT_IMAGE_MODEL = "timm/resnet18.a1_in1k"
DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_unquoted = BeforeValidator(lambda v: int(v) if isinstance(v, str) and v.isdecimal() else v)
Side: TypeAlias = Annotated[int, Field(gt=0, le=8192, strict=True), _unquoted]
Filter: TypeAlias = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
_listed = BeforeValidator(lambda given: [given] if isinstance(given, int | float) else given)


class StepSpec(Settings):
    input: str | None = Field(None, description="The step to read; by default the one above.")
    salt: str | None = Field(None, description="Change it to recompute this step and those below.")
    keep: bool = Field(True, description="If false, rows pass through without being stored.")


class LoadSpec(StepSpec):
    use: Literal["load"] = "load"
    size: Side | tuple[Side, Side] | None = Field(None, description="A side, or [height, width].")
    crop: float | None = Field(None, ge=0.1, le=1, description="The central share that is kept.")
    squash: bool | None = Field(None, description="Give up the aspect ratio instead of the edges.")
    filter: Filter | None = None


class Stats(Settings):
    mean: Annotated[list[float], _listed, Field(min_length=1)]
    std: Annotated[list[PositiveFloat], _listed, Field(min_length=1)]

    @model_validator(mode="after")
    def _same_length(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError(f"mean has {len(self.mean)} values but std has {len(self.std)}")
        return self


def width_error(step: str, given: int, width: int) -> UsageError:
    return UsageError(
        f"The step '{step}' has statistics for {given} channels or features, but its input has "
        f"{width}. Give {width} values each for mean and std, or use `stats: fit`."
    )


class NormaliseSpec(StepSpec):
    use: Literal["normalise"] = "normalise"
    stats: Literal["model", "fit"] | Stats | None = Field(
        None, description="By default the downstream model's, else fitted on the training rows."
    )
    freeze: bool = Field(False, description="Keep fitted statistics until a run asks to refit.")
    save_as: Literal["float32", "float16"] | None = Field(
        None, description="Write the tensors out, instead of applying the statistics on reading."
    )

    @field_validator("stats", mode="before")
    @classmethod
    def _one_clear_error(cls, given: Any) -> Any:
        if isinstance(given, str) and given not in ("model", "fit"):
            raise ValueError(f"must be model, fit or {{mean: [...], std: [...]}}, not {given!r}")
        return Stats.model_validate(given) if isinstance(given, dict) else given


class EmbedSpec(StepSpec):
    use: Literal["embed"] = "embed"
    model: str | None = Field(None, min_length=1, description="A model's name or folder.")
    weights: Path | None = Field(None, description="A file of weights to use with that model.")
    revision: str | None = Field(None, description="A commit, tag or branch on the Hub.")
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    batch_size: PositiveInt | None = Field(None, description="By default chosen for the device.")

    @field_validator("model", mode="before")
    @classmethod
    def _path_as_text(cls, given: Any) -> Any:
        return os.fspath(given) if isinstance(given, os.PathLike) else given


BUILT_IN = ("load", "normalise", "embed")


def _kind(step: Any) -> str:
    return str(step["use"] if isinstance(step, dict) else step.use)


AnyStep: TypeAlias = Annotated[
    Annotated[LoadSpec, Tag("load")]
    | Annotated[NormaliseSpec, Tag("normalise")]
    | Annotated[EmbedSpec, Tag("embed")],
    Discriminator(_kind),
]
