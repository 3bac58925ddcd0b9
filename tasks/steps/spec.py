"""The settings of each kind of step."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BeforeValidator,
    ConfigDict,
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

MAX_EPOCHS = 1000

_unquoted = BeforeValidator(lambda v: int(v) if isinstance(v, str) and v.isdecimal() else v)
Side: TypeAlias = Annotated[int, Field(gt=0, le=8192, strict=True), _unquoted]
Filter: TypeAlias = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
_listed = BeforeValidator(
    lambda given: (
        given if isinstance(given, list | tuple) or hasattr(given, "__array__") else [given]
    )
)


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


class CodeSpec(StepSpec):
    """For a step that may hold the user's own code."""

    version: str | None = Field(None, description="Stands in for code that cannot be hashed.")
    files: Annotated[list[Path], _listed] = Field([], description="Those that the code reads.")


class AugmentSpec(CodeSpec):
    use: Literal["augment"] = "augment"
    transforms: Annotated[list[Any], _listed, Field(min_length=1)]
    eval: Annotated[list[Any], _listed] = Field([], description="For val and test rows.")
    epochs: int = Field(1, gt=0, le=MAX_EPOCHS, description="Copies of the training rows.")
    seed: int = 0


class CustomSpec(CodeSpec):
    """Any other key is an argument of the function."""

    model_config = ConfigDict(extra="allow")

    use: Any
    batch_size: PositiveInt | None = None


class EmbedSpec(CodeSpec):
    use: Literal["embed"] = "embed"
    model: Any = Field(None, description="A model's name or folder, or an nn.Module.")
    weights: Path | None = Field(None, description="A file of weights to use with that model.")
    revision: str | None = Field(None, description="A commit, tag or branch on the Hub.")
    precision: Literal["fp32", "bf16", "fp16", "int8"] = "fp32"
    runtime: Literal["auto", "torch"] = Field("auto", description="auto may use ONNX Runtime.")
    batch_size: PositiveInt | None = Field(None, description="By default chosen for the device.")

    @field_validator("model", mode="before")
    @classmethod
    def _path_as_text(cls, given: Any) -> Any:
        if given == "":
            raise ValueError("is empty")
        return os.fspath(given) if isinstance(given, os.PathLike) else given

    @property
    def is_own(self) -> bool:
        return is_own_code(self.model)


BUILT_IN = ("load", "normalise", "augment", "embed")


def is_own_code(given: Any) -> bool:
    """An object, or its place as `module:name`."""
    if isinstance(given, str):
        return bool(re.fullmatch(r"\w[\w.]*:\w[\w.]*", given))
    return given is not None


def _kind(step: Any) -> str:
    use = step["use"] if isinstance(step, dict) else step.use
    return "custom" if is_own_code(use) else str(use)


AnyStep: TypeAlias = Annotated[
    Annotated[LoadSpec, Tag("load")]
    | Annotated[NormaliseSpec, Tag("normalise")]
    | Annotated[AugmentSpec, Tag("augment")]
    | Annotated[EmbedSpec, Tag("embed")]
    | Annotated[CustomSpec, Tag("custom")],
    Discriminator(_kind),
]
