"""Say which rows are copies, from the stored result of the search."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.operation import Fitter, Operation
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Needs, Scope, Step

if TYPE_CHECKING:
    pass


class DedupeSpec(StepSpec):
    similarity: float = Field(0.98, gt=0, le=1, description="The least cosine between copies.")


class Dedupe(Step):
    kind = "dedupe"
    spec = DedupeSpec
    has_column = False

    similarity: float

    @classmethod
    def from_spec(cls, name: str, spec: DedupeSpec, scope: Scope) -> Self:
        return cls(name=name, similarity=spec.similarity)

    def settle(self, wishes: Wishes) -> Self:
        self.require_tensors("compares vectors")
        return self

    @property
    def needs(self) -> Needs:
        return Needs(rows="filter", fit=True, task_rows=None)

    @property
    def rule(self) -> dict[str, Any]:
        return {"similarity": self.similarity}

    def open(self, device: Device, state: State | None) -> Operation:
        raise NotImplementedError  # its fit is all that it computes

    def fitter(self, codec: Codec) -> Fitter:
        from tensorprep.tasks.steps.dedupe.run import Search

        return Search(self.name, self.similarity)

    def judge(self, stored: dict[str, Array], ids: list[str]) -> dict[int, str]:
        firsts = enumerate(stored["first"].tolist())
        return {row: f"it is a near copy of {ids[first]}" for row, first in firsts if first != row}
