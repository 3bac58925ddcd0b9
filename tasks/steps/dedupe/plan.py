"""Say which rows are copies, from the stored result of the search."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import BYTES, TEXT
from tensorprep.tasks.core.operation import Compared, Fitter, Operation
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import IdsAt, Needs, Scope, Step
from tensorprep.tasks.steps.dedupe.minhash import MinHash


class DedupeSpec(StepSpec):
    similarity: float = Field(0.98, gt=0, le=1, description="The least cosine between copies.")
    jaccard: float | None = Field(
        None, ge=0.3, le=1, description="For texts: the least share of word 5-grams in common."
    )

    @model_validator(mode="after")
    def _one_measure(self) -> Self:
        if self.jaccard and "similarity" in self.model_fields_set:
            raise ValueError("takes `jaccard` for texts or `similarity` for vectors, but not both")
        return self


class Dedupe(Step):
    kind = "dedupe"
    spec = DedupeSpec
    has_column = False
    takes_arrays = True

    similarity: float | None
    jaccard: float | None

    @classmethod
    def from_spec(cls, name: str, spec: DedupeSpec, scope: Scope) -> Self:
        similarity = None if spec.jaccard else spec.similarity
        return cls(name=name, similarity=similarity, jaccard=spec.jaccard)

    @property
    def helper(self) -> MinHash | None:
        return MinHash(name=f"{self.name}_minhash", serves=self.name) if self.jaccard else None

    def settle(self, wishes: Wishes) -> Self:
        if self.given.dtype in (TEXT, BYTES):
            raise UsageError(
                f"The step '{self.name}' compares vectors. Embed its input first, or compare the "
                "words of texts with `jaccard: 0.8`."
            )
        return self

    @property
    def needs(self) -> Needs:
        return Needs(rows="filter", fit=True, task_rows=None)

    @property
    def rule(self) -> dict[str, Any]:
        return self.settings()

    def open(self, device: Device, state: State | None) -> Operation:
        raise NotImplementedError  # its fit is all that it computes

    def grouper(self, rows: Compared) -> Fitter:
        from tensorprep.tasks.steps.dedupe.texts import TextSearch
        from tensorprep.tasks.steps.dedupe.vectors import VectorSearch

        if self.jaccard:
            return TextSearch(self.name, self.jaccard, rows)
        return VectorSearch(self.name, self.similarity or 1, rows)

    def judge(self, stored: dict[str, Array], ids_at: IdsAt) -> dict[int, str]:
        first = stored["first"]
        copies = np.flatnonzero(first != np.arange(len(first)))
        pairs = zip(copies.tolist(), ids_at(first[copies]), strict=True)
        return {row: f"it is a near copy of {original}" for row, original in pairs}
