"""A step in its place in the graph, and so with a key."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.version import ColumnInfo, KeyedBy
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.step import Needs, Step


@dataclass(frozen=True, eq=False)
class Node:
    step: Step
    input: "Node | None"
    keep: bool
    salt: str | None
    fit: str | None = None  # the hash of the training rows that it is fitted on

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def address(self) -> tuple[str, str]:
        """Where the store has its artifacts."""
        return self.step.kind, self.key

    @cached_property
    def needs(self) -> Needs:
        return self.step.needs

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.step.settings() | ({} if self.salt is None else {"salt": self.salt})

    @cached_property
    def key(self) -> str:
        upstream = self.input.key if self.input else None
        unfitted = digest([self.step.kind, self.step.kind_version, self.settings, upstream])
        return digest([unfitted, self.fit]) if self.fit else unfitted

    @cached_property
    def keyed_by(self) -> KeyedBy:
        found = list(self.input.keyed_by if self.input else ())
        if self.needs.labels:
            found.append("label")
        if self.needs.epochs:
            found.append("epoch")
        return tuple(dict.fromkeys(found))

    @cached_property
    def epochs(self) -> int:
        return max(node.needs.epochs for node in self.lineage())

    @property
    def stores_rows(self) -> bool:
        return self.keep and not self.needs.view

    @property
    def has_state(self) -> bool:
        return self.needs.view or self.fit is not None

    @property
    def root(self) -> "Node":
        return self.input.root if self.input else self

    @property
    def row_bytes(self) -> int:
        """About how large a loaded row is, which sets the size of batches and partitions."""
        return self.root.step.form.nbytes

    @property
    def wants_accelerator(self) -> bool:
        return any(node.needs.accelerator for node in self.task_nodes())

    def lineage(self) -> Iterator["Node"]:
        """This node, then each one above it."""
        yield self
        if self.input:
            yield from self.input.lineage()

    def task_nodes(self) -> Iterator["Node"]:
        """This node, then those above it that store no rows, and so run inside its tasks."""
        yield self
        if self.input and not self.input.stores_rows:
            yield from self.input.task_nodes()

    def column(self) -> ColumnInfo:
        above, view = self.input, self.needs.view
        kept = self.keep and (not view or (above is not None and above.keep))
        names = self.name, *self.address, above.name if above else None
        return ColumnInfo(*names, kept, view, self.fit is not None, self.keyed_by, self.epochs)

    def record(self) -> StepRecord:
        needs, details = self.needs, self.step.details()
        details |= {"card": asdict(needs.model)} if needs.model else {}
        details |= {"freeze": True} if needs.frozen else {}
        names = self.step.kind, self.input.name if self.input else None, self.key
        return StepRecord(*names, self.settings, details, needs.view, self.fit, [*self.keyed_by])
