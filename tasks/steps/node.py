"""A step with every default settled, and so with a key."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from tensorprep.storage.format.version import ColumnInfo, Mixes
from tensorprep.storage.keys import digest

# Raise a number whenever that kind of step would give other values for the same input.
STEP_VERSIONS = {"load": 1, "normalise": 1, "embed": 1, "augment": 1, "custom": 1}


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    kind: str
    parent: "Node | None"
    params: dict[str, Any]  # all that decides its values
    extras: dict[str, Any] = field(default_factory=dict)  # the rest, such as the batch size
    keep: bool = True
    view: bool = False
    fit: str | None = None  # the hash of the training rows that it is fitted on
    mixes: Mixes = ()
    epochs: int = 0
    code: Any = None  # an OwnCode, if the step holds a function, module or transforms of the user's

    @cached_property
    def unfitted_key(self) -> str:
        upstream = self.parent.key if self.parent else None
        return digest([self.kind, STEP_VERSIONS[self.kind], self.params, upstream])

    @cached_property
    def key(self) -> str:
        return digest([self.unfitted_key, self.fit]) if self.fit else self.unfitted_key

    @property
    def stores_rows(self) -> bool:
        return self.keep and not self.view

    @property
    def has_params(self) -> bool:
        return self.view or self.fit is not None

    @property
    def root(self) -> "Node":
        return self.parent.root if self.parent else self

    @property
    def row_bytes(self) -> int:
        """About how large a loaded row is, which sets the size of batches and shards."""
        return int(self.root.extras["row_bytes"])

    @property
    def gives_uint8(self) -> bool:
        """Whether that is certain before it has run."""
        if self.kind == "augment" and self.parent:
            return self.parent.gives_uint8
        return self.kind == "load" and self.extras["dtype"] == "uint8"

    @property
    def wants_accelerator(self) -> bool:
        """Whether it, or a step that runs inside its task, has a use for one."""
        is_model = self.kind == "embed" and self.params["precision"] != "int8"
        above = self.parent and not self.parent.stores_rows and self.parent.wants_accelerator
        return is_model or "device" in self.extras.get("asks", ()) or bool(above)

    @property
    def reads_table(self) -> bool:
        return self.parent is self.root and self.root.extras["modality"] == "table"

    def running(self) -> AbstractContextManager[None]:
        return self.code.running(self.params.get("default_dtype")) if self.code else nullcontext()

    def lineage(self) -> Iterator["Node"]:
        """This step, then each one above it."""
        yield self
        if self.parent:
            yield from self.parent.lineage()

    def task_steps(self) -> Iterator["Node"]:
        """This step, then those above it that store no rows, and so run inside its tasks."""
        yield self
        if self.parent and not self.parent.stores_rows:
            yield from self.parent.task_steps()

    def column(self) -> ColumnInfo:
        parent = self.parent
        kept = self.keep and (not self.view or (parent is not None and parent.keep))
        name = parent.name if parent else None
        flags = kept, self.view, self.fit is not None
        return ColumnInfo(self.name, self.kind, self.key, name, *flags, self.mixes, self.epochs)

    def to_record(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "input": self.parent.name if self.parent else None,
            "key": self.key,
            "params": self.params,
            "extras": self.extras,
            "view": self.view,
            "fit": self.fit,
            "mixes": list(self.mixes),
        }

    @classmethod
    def from_record(cls, name: str, steps: dict[str, Any]) -> Self:
        """Enough of a past run's step to compare it, or to apply it to new samples."""
        step = steps[name]
        parent = cls.from_record(step["input"], steps) if step["input"] else None
        fields = {part: step[part] for part in ("kind", "params", "extras", "view", "fit")}
        return cls(name, parent=parent, mixes=tuple(step["mixes"]), **fields)
