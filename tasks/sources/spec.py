"""The `source:` and `split:` settings of a pipeline."""

import math
import os
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tensorprep.tasks.settings import Settings

NO_LABELS = "none"


class SourceSpec(Settings):
    path: Path = Field(description="A data folder or file.")
    label: str | None = Field(None, description="`none` to read no labels from folder names.")
    classes: list[str] | None = Field(None, description="Pins the class numbers, in this order.")
    max_pixels: int = Field(150_000_000, gt=0, description="Larger images are rejected.")

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str | os.PathLike) else given

    @field_validator("path", mode="before")
    @classmethod
    def _refuse_urls(cls, path: Any) -> Any:
        if isinstance(path, str) and (not path.strip() or "://" in path):
            raise ValueError(f"must be a folder or file on this machine, not {path!r}")
        return path

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        if classes and len(set(classes)) < len(classes):
            raise ValueError("names a class twice")
        return classes


class SplitSpec(Settings):
    train: float = Field(0.8, gt=0, le=1)
    val: float = Field(0.1, ge=0, lt=1)
    test: float = Field(0.1, ge=0, lt=1)
    seed: int = 0

    @model_validator(mode="after")
    def _add_up(self) -> Self:
        if given := self.model_fields_set - {"seed"}:
            self.val, self.test = (getattr(self, s) if s in given else 0 for s in ("val", "test"))
            if "train" not in given:
                self.train = 1 - self.val - self.test
        total = self.train + self.val + self.test
        if self.train <= 0 or not math.isclose(total, 1, abs_tol=1e-6):
            raise ValueError(
                f"train, val and test must add up to 1, with some rows in train; they are "
                f"{self.train:g}, {self.val:g} and {self.test:g}"
            )
        return self
