"""The version that a run will give, and what each step still lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.scratch import picked
from tensorprep.storage.format.pages import Paging
from tensorprep.storage.format.table import Table
from tensorprep.storage.format.version import Version
from tensorprep.storage.joins import firsts
from tensorprep.storage.keys import Keys, Positions, as_keys
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.remarks import Rejection
from tensorprep.tasks.core.task import Rows


@dataclass(frozen=True)
class StepPlan:
    """The rows that one step has to hold, and which of them the store lacks."""

    everything: Rows  # each row that the step has to hold
    keys: Keys
    is_first: NDArray[np.bool_]  # of the rows with its key
    needed: NDArray[np.bool_]
    lacks_state: bool = False
    fitted_on: Rows | None = None
    outputs: Sequence[str] | None = None  # their names, once it has stored a row
    holds_records: bool = False  # then any dotted name may reach into them
    is_hidden: bool = False  # its rows depend on a filter or an expansion that is not yet done
    waits: bool = False  # for steps that have to end before it can start

    @classmethod
    def hidden(cls, node: Node, table: Table) -> Self:
        none = np.arange(0)
        rows = Rows(node, table, none, none)
        return cls(rows, as_keys([]), none > 0, none > 0, is_hidden=True, waits=True)

    @property
    def node(self) -> Node:
        return self.everything.node

    @property
    def distinct(self) -> int:
        return int(np.count_nonzero(self.is_first))

    @cached_property
    def is_missing(self) -> NDArray[np.bool_]:
        """Marks one of each distinct row that has to be computed."""
        if self.needed.all():
            return self.is_first
        is_missing = self.needed.copy()
        is_missing[self.needed] = firsts(picked(self.keys, self.needed))
        return is_missing

    @cached_property
    def missing(self) -> Rows:
        return self.everything[self.is_missing]

    @property
    def lacks_fit(self) -> bool:
        return self.lacks_state and self.node.fit is not None

    @property
    def is_done(self) -> bool:
        return not (self.is_hidden or self.lacks_state or self.needed.any())

    @property
    def may_change_rows(self) -> bool:
        needs = self.node.needs
        decides = self.is_hidden or needs.rejects or needs.rows in ("filter", "expand")
        return (decides or self.node.is_traced) and not self.is_done


@dataclass(frozen=True)
class Plan:
    graph: Graph
    rejected: dict[str, list[Rejection]]  # by table
    version: Version
    paging: Paging | None
    steps: dict[str, StepPlan]
    loaders: dict[str, Any]
    sizes: dict[str, int]  # of the tables whose rows are known, before any was dropped
    source_rows: Positions  # those of the scan that the version has
    rejected_by_own_code: list[Rows]  # each run tries them again

    @property
    def job(self) -> Job:
        return self.graph.job

    @property
    def is_done(self) -> bool:
        return all(step.is_done for step in self.steps.values())

    @property
    def knows_its_version(self) -> bool:
        return not any(step.may_change_rows for step in self.steps.values())

    @property
    def leaves(self) -> set[str]:
        """The steps that no other step reads."""
        read = {given.node.name for step in self.steps.values() for given in step.node.inputs}
        return self.steps.keys() - read

    def can_run(self, step: StepPlan) -> bool:
        """Whether a step's rows are known, and all fits that its tasks apply are stored."""
        inside = (self.steps[node.name] for node in step.node.task_nodes)
        return not (step.is_hidden or any(each.lacks_state for each in inside))

    def stage(self) -> list[StepPlan]:
        """Return the steps that can run now."""
        return [step for step in self.steps.values() if not step.waits]
