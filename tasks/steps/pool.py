"""The pool step: children are averaged back into their parent."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Self

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import offsets_of
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.operation import Operation, RowInfo, as_tensors
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Needs, Scope, Step

if TYPE_CHECKING:
    pass


class Pool(Step):
    kind = "pool"
    spec = StepSpec

    @classmethod
    def from_spec(cls, name: str, spec: StepSpec, scope: Scope) -> Self:
        return cls(name=name)

    def settle(self, wishes: Wishes) -> Self:
        self.require_tensors("averages tensors")
        return self

    @property
    def form(self) -> Form:
        given = self.given
        return Form(given.dtype and "float32", given.shape)

    @property
    def needs(self) -> Needs:
        return Needs(rows="pool", task_rows=None)

    def open(self, device: Device, state: State | None) -> Operation:
        import torch

        from tensorprep.storage.batch import Batch, Values, partwise
        from tensorprep.storage.ragged import Ragged

        def pool(batch: Batch, rows: RowInfo) -> Batch:
            assert batch.counts is not None
            offsets = offsets_of(batch.counts)

            def means(given: Values) -> Values:
                values, found = as_tensors(self.name, given), []
                each = values.rows() if isinstance(values, Ragged) else values
                for row, (start, end) in enumerate(pairwise(offsets.tolist())):
                    if len({child.shape for child in each[start:end]}) > 1:
                        raise UsageError(
                            f"The step '{self.name}' cannot average the children of "
                            f"{rows.ids()[row]}, which differ in shape. Embed or resize them first."
                        )
                    found.append(torch.stack([*each[start:end]]).cpu().double().mean(0).float())
                return Ragged.of(found) if isinstance(values, Ragged) else torch.stack(found)

            if (targets := batch.targets) is not None:
                each, targets = targets, targets[offsets[:-1]]
                shared = targets.repeat_interleave(torch.from_numpy(batch.counts), dim=0)
                if not torch.allclose(each, shared, 0, 0, equal_nan=True):
                    raise UsageError(
                        f"The step '{self.name}' pools children with different targets. Return "
                        "those as a named output, and pool another."
                    )
            return Batch(partwise(means, batch.values), targets)

        return Operation(pool)
