"""A step in its place in the graph, and so with a key."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tensorprep.hiding import with_hidden_arguments
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.table import ROOT
from tensorprep.storage.format.version import ColumnInfo, KeyedBy
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.step import Needs, Step

_BYTES_IF_UNKNOWN = 2**19


class Input(NamedTuple):
    """One input of a node: another node, or one named output of it."""

    node: "Node"
    output: str | None = None


class Keying(NamedTuple):
    """Says which table some rows are in, and how their keys are made."""

    tables: tuple[str, ...]  # the names of the tables from the source's down to the rows'
    basis: str
    keyed_by: KeyedBy

    @property
    def table(self) -> str:
        return self.tables[-1]


@dataclass(frozen=True, eq=False)
class Node:
    """A step in its place in the graph, with its inputs, its fit and its key."""

    step: Step
    inputs: tuple[Input, ...] = field(repr=False)  # it would follow every way up
    keep: bool
    salt: str | None
    fit: str | None = None  # the hash of the training rows that it is fitted on
    generation: int = 0  # counts the upgrades that gave other values than the store held
    is_traced: bool = False  # its rows are keyed by the files that they read, too
    recorded_key: str | None = None  # if it comes from a version
    earlier_key: str | None = None  # of its state for other rows, if it judges all rows together

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def input(self) -> "Node | None":
        """The node of its first input, or None if it reads the source."""
        return self.inputs[0].node if self.inputs else None

    @property
    def address(self) -> tuple[str, str]:
        """The kind and the key under which the store has its artifacts."""
        return self.step.kind, self.key

    @cached_property
    def needs(self) -> Needs:
        return self.step.needs

    @cached_property
    def settings(self) -> dict[str, Any]:
        more = {"salt": self.salt, "generation": self.generation or None}
        return self.step.settings() | {name: v for name, v in more.items() if v is not None}

    @cached_property
    def key(self) -> str:
        if self.recorded_key:
            return self.recorded_key
        upstream = self.input_keys or (self.input.key if self.input else None)
        unfitted = digest([self.step.kind, self.step.kind_version, self.settings, upstream])
        return digest([unfitted, self.fit]) if self.fit else unfitted

    @cached_property
    def answers_key(self) -> str | None:
        """The key of an external step's answers. They go by its inputs' values, not their keys."""
        settings = {name: v for name, v in self.settings.items() if name != "generation"}
        return digest(["answers", settings]) if self.needs.external else None

    @property
    def input_keys(self) -> list[list[str | None]]:
        """Each input's key and output name. It is empty for a single whole input."""
        return [[each.node.key, each.output] for each in self.inputs] if self._references else []

    @property
    def bases(self) -> list[str]:
        """The basis of each input, or else of each field of the source that it reads."""
        return [each.node.result.basis for each in self.inputs] or [*self.needs.samples]

    @property
    def input_basis(self) -> str:
        """The basis that keys its rows by their inputs alone."""
        return f"+{self.name}" if len(self.bases) > 1 else self.bases[0]

    @cached_property
    def work(self) -> Keying:
        """The keying of the rows that it computes. For an expansion, those are the parents."""
        given = [each.node.result for each in self.inputs]
        tables = max((each.tables for each in given), key=len, default=(ROOT,))
        if self.needs.rows == "pool":
            return Keying(tables[:-1], f"#{self.name}", ())
        keyed_by = [what for each in given for what in each.keyed_by]
        if self.needs.labels:
            keyed_by.append("label")
        if self.needs.epochs:
            keyed_by.append("epoch")
        basis = f"@{self.name}" if self.is_traced else self.input_basis
        return Keying(tables, basis, tuple(dict.fromkeys(keyed_by)))

    @cached_property
    def result(self) -> Keying:
        """The keying of the rows in its column. For an expansion, those are the children."""
        if self.needs.rows != "expand":
            return self.work
        return Keying((*self.work.tables, self.name), f"#{self.name}", ())

    @cached_property
    def epochs(self) -> int:
        return max(node.needs.epochs for node in self.lineage)

    @property
    def stores_rows(self) -> bool:
        return self.keep and not self.needs.view and not self.judges_all

    @property
    def judges_all(self) -> bool:
        """Whether it is a filter whose verdicts depend on all rows, and so are its fit."""
        return self.needs.rows == "filter" and self.needs.fit

    @property
    def is_readable(self) -> bool:
        """Whether users can read its values as a column of the version."""
        kept = self.keep and self.step.has_column
        return kept and (not self.needs.view or (self.input is not None and self.input.keep))

    @property
    def has_state(self) -> bool:
        return self.needs.view or self.fit is not None

    @property
    def root(self) -> "Node":
        return self.input.root if self.input else self

    @property
    def row_bytes(self) -> int:
        """Approximate bytes for each loaded row, which set the size of batches and partitions."""
        return self.root.step.form.nbytes or _BYTES_IF_UNKNOWN

    @property
    def wants_accelerator(self) -> bool:
        return any(node.needs.accelerator for node in self.task_nodes)

    @cached_property
    def lineage(self) -> list["Node"]:
        """This node and all above it. Each comes before its inputs."""
        return self._with(each.node.lineage for each in self.inputs)

    @cached_property
    def task_nodes(self) -> list["Node"]:
        """This node, then those above it that store no rows, and so run inside its tasks."""
        return self._with(i.node.task_nodes for i in self.inputs if not i.node.stores_rows)

    @property
    def runs_own_code(self) -> bool:
        """Whether its tasks call any code of the user's."""
        return any(node.step.own_code for node in self.task_nodes)

    @cached_property
    def aligned(self) -> list["Node"]:
        """This node, and those above it that hold one value for each of its rows."""
        above = [] if self.needs.rows == "pool" else [each.node for each in self.inputs]
        return self._with([n] if n.needs.rows == "expand" else n.aligned for n in above)

    @property
    def stored_inputs(self) -> list[Input]:
        """The inputs that its tasks read from the store."""
        inputs = (each for node in self.task_nodes for each in node.inputs)
        return list(dict.fromkeys(each for each in inputs if each.node.stores_rows))

    @property
    def non_finite_reason(self) -> str:
        """The reason given for a row whose finite values the step turns into NaN or infinity."""
        remedy = " (`allow_nan: true` keeps such rows)" * self.step.can_allow_nan
        return f"the step '{self.name}' gives NaN or infinity{remedy}"

    def column(self) -> ColumnInfo:
        result, step = self.result, self.step
        return ColumnInfo(
            self.name,
            *self.address,
            self.input.name if self.input else None,
            self.is_readable,
            self.needs.view,
            self.fit is not None,
            result.keyed_by,
            self.epochs,
            self._references,
            result.table,
            result.basis,
            step.form.listed,
            step.rule,
            step.form.class_outputs,
        )

    def record(self, outputs: Sequence[str] = (), holds_records: bool = False) -> StepRecord:
        needs, details = self.needs, self.step.details()
        details |= {"card": asdict(needs.model)} if needs.model else {}
        details |= {"rule": self.step.rule} if self.step.rule else {}
        details |= {"freeze": True} if needs.frozen else {}
        details |= {"records": True} if holds_records else {}
        details |= {"answers": self.answers_key} if self.answers_key else {}
        names = self.step.kind, self.input.name if self.input else None, self.key
        lists = list[str](self.work.keyed_by), self._references, [*outputs]
        settings = with_hidden_arguments(self.settings)
        return StepRecord(*names, settings, details, needs.view, self.fit, *lists)

    @property
    def _references(self) -> list[str]:
        """Its inputs as `step` or `step.output`. It is empty for a single whole input."""
        is_plain = len(self.inputs) < 2 and not any(each.output for each in self.inputs)
        return [] if is_plain else self.step.references

    def _with(self, above: Iterable[list["Node"]]) -> list["Node"]:
        inputs_first = dict.fromkeys(node for nodes in above for node in reversed(nodes))
        return [self, *reversed(inputs_first)]
