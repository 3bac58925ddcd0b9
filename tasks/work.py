"""One task's share of a step, and the run around it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from tensorprep.storage.format.version import Rows, column_keys
from tensorprep.storage.keys import Array, Keys, Positions
from tensorprep.storage.store import Store
from tensorprep.tasks.ledger import Ledger
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.steps.node import Node

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Work:
    node: Node
    source: Rows
    rows: Positions  # in `source`
    epochs: Positions

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Array | slice) -> Self:
        return replace(self, rows=self.rows[chosen], epochs=self.epochs[chosen])

    @property
    def labels(self) -> Array:
        return self.source.labels[self.rows]

    def ids(self) -> list[str]:
        return [self.source.ids[row] for row in self.rows.tolist()]

    def keys(self, node: Node | None = None) -> Keys:
        """The keys under which this step, or one above it, holds these rows."""
        mixes = (node or self.node).mixes
        return column_keys(self.source.keys[self.rows], mixes, self.labels, self.epochs)


@dataclass(frozen=True)
class Context:
    store: Store
    scan: Scan
    ledger: Ledger
    loads: list[Node]  # the steps that may reject rows
    device: "torch.device"
    workers: int
    flow_run_id: str | None = None
