"""Key a decontaminate step by its benchmark's texts, and name what each dropped row quotes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import Field

from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import StepSpec, listed
from tensorprep.tasks.core.step import IdsAt, Needs, Scope, Step, detail, transient

if TYPE_CHECKING:
    from tensorprep.storage.batch import Batch
    from tensorprep.tasks.steps.decontaminate.benchmark import Benchmark


class DecontaminateSpec(StepSpec):
    against: Annotated[list[Path], listed, Field(min_length=1)] = Field(
        description="The benchmarks' files or folders."
    )
    words: int = Field(
        13, ge=2, le=1000, description="The length of a run that rows may not share."
    )


class Decontaminate(Step):
    """Stores, for each row, the number of the first of the benchmark's runs that it has, or -1."""

    kind = "decontaminate"
    spec = DecontaminateSpec
    has_column = False
    takes_arrays = True

    words: int
    benchmark: str  # the digest of its texts
    against: list[str] = detail()
    texts: Benchmark = transient()

    @classmethod
    def from_spec(cls, name: str, spec: DecontaminateSpec, scope: Scope) -> Self:
        from tensorprep.tasks.steps.decontaminate.benchmark import Benchmark

        texts = Benchmark.read(name, spec.against, scope.folder, spec.words)
        against = [*map(str, spec.against)]
        return cls(
            name=name, words=spec.words, benchmark=texts.digest, against=against, texts=texts
        )

    def settle(self, wishes: Wishes) -> Self:
        from tensorprep.tasks.steps.text.words import require_words

        require_words(self.name, self.given)
        return self

    @property
    def needs(self) -> Needs:
        return Needs(rows="filter", task_rows=None)

    @property
    def rule(self) -> dict[str, Any]:
        return {"words": self.words}

    def open(self, device: Device, state: State | None) -> Operation:
        from tensorprep.storage.batch import Batch
        from tensorprep.tasks.steps.text.words import rows_in, text_in

        def search(batch: Batch, rows: RowInfo) -> Batch:
            if short := self.texts.shortfall:
                rows.notice(
                    f"{short} '{self.name}' has checked {{}} against the others.", len(batch)
                )
            return Batch(self.texts.first_runs([*map(text_in, rows_in(self.name, batch.values))]))

        return Operation(search)

    def judge(self, stored: dict[str, Array], ids_at: IdsAt) -> dict[int, str]:
        rows = np.flatnonzero((runs := stored["data"]) >= 0).tolist()
        return {row: self.texts.reason(int(runs[row])) for row in rows}
