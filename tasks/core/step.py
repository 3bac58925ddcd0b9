"""A kind of step: all that the planner, the worker and `transform` may ask of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeAlias,
    dataclass_transform,
)

from tensorprep.errors import UsageError
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.state import State
from tensorprep.storage.format.table import ROOT
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Array, Positions
from tensorprep.tasks.core.card import Card, Wishes
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.form import BYTES, TEXT, Form
from tensorprep.tasks.core.operation import Compared, Fitter, Operation, not_text
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.user_code import UserCode

if TYPE_CHECKING:
    from tensorprep.storage.batch import Batch

FEW_ROWS = 256

_SHORTEST_SIGNAL = 64

IdsAt: TypeAlias = Callable[[Positions], list[str]]  # the ids of some rows, made on demand


@dataclass(frozen=True)
class Scope:
    """What a step may consult besides its spec."""

    codec: Codec  # of the field that it reads, or that its first input comes from
    folder: Path  # where relative paths start
    index: Index
    field: str = ROOT
    titles: tuple[str, ...] = ()  # the field's name and column, if the source has `fields:`
    is_below_own_code: bool = False  # which may have made anything of that field
    classes: tuple[str, ...] = ()
    source: Path | None = None  # the source's path, if it is one file


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a step asks of the planner and the worker."""

    # A map gives a value for each row, a filter drops rows, an expansion gives each any number of
    # children, and a pool gives each parent one value for its children's.
    rows: Literal["map", "filter", "expand", "pool"] = "map"
    rejects: bool = False  # it may reject rows, so fits wait and a plan cannot tell the version
    allows_nan: bool = False  # else a row is rejected if the step makes it NaN or infinite
    seeded: bool = False  # it draws from its rows' seeds
    field: str = ROOT  # the source's field that it reads, if it has no input
    # The fields whose raw samples it gets, after its inputs. If it has any, they reach those.
    samples: tuple[str, ...] = ()
    hashes_samples: bool = True  # each sample that it reads is checked against its key
    # About the most rows in a task, so that a crash loses little. None leaves it to their size.
    task_rows: int | None = FEW_ROWS
    accelerator: bool = False
    low_precision: bool = False  # a spot check allows for its rounding
    model: Card | None = None  # whose wishes go to the steps above
    labels: bool = False  # it reads them, so they go into its rows' keys
    epochs: int = 0  # copies of each training row
    training_only: bool = False  # val and test rows pass through unchanged
    fit: bool = False
    fit_rows: int | None = None  # the most training rows that its fit needs
    fit_merges: bool = False  # its fitter is a MergingFitter, so tasks can share the rows
    fit_version: int = 1  # raised when it fits in another way; a frozen fit stays as it is
    frozen: bool = False  # its fit stays until a run asks to refit
    view: bool = False  # it stores its `statistics`, which readers apply to its input's rows
    keep: bool = True
    external: bool = False  # it pays for each row, so its answers are recorded and never checked
    parallel: bool = False  # its batches go to a process for each core
    parallel_from: int | None = None  # or they do in any task of so many rows
    unlocked: bool = False  # its code may run beside other such code that shares no object with it


class ImageBytes(NamedTuple):
    """Approximate bytes for each image, in the two ways in which it can be stored."""

    pixels: int
    encoded: int
    is_encoded: bool  # whether the step is set to store files


def detail(default: Any = None, *, stored_as: str | None = None) -> Any:
    """Declare a step's field that is recorded but not hashed, since it changes no value."""
    return field(default_factory=lambda: default, metadata={"role": "detail", "name": stored_as})


def transient(default: Any = None) -> Any:
    """Declare a step's field that is neither hashed nor recorded."""
    return field(default_factory=lambda: default, repr=False, metadata={"role": "transient"})


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True, kw_only=True, eq=False)
class Step(ABC):
    """A step with its settings. Each kind is a frozen dataclass whose module imports no torch.

    Each plain field is a setting: it holds JSON, and goes into the step's key unless it is None.
    """

    kind: ClassVar[str]
    spec: ClassVar[type[StepSpec]]
    kind_version: ClassVar[int] = 1  # raise it whenever the same input would give other values
    takes_several: ClassVar[bool] = False  # it may have more than one input
    can_allow_nan: ClassVar[bool] = False
    has_column: ClassVar[bool] = True
    reads_source: ClassVar[bool] = False
    takes_arrays: ClassVar[bool] = False  # its operation and its fitter need no tensors
    is_made_first: ClassVar[bool] = False  # what it imports may change the others' keys

    name: str = transient()
    inputs: tuple[tuple[Step, str | None], ...] = transient(())  # each with its output's name
    own_code: UserCode | None = transient()  # noqa: RUF009  (it gives a field)

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False)(cls)  # so that no setting goes unhashed

    @classmethod
    @abstractmethod
    def from_spec(cls, name: str, spec: Any, scope: Scope) -> Self:
        """Make the step from the user's settings.

        `settle` later adds what its neighbours decide.
        """

    @classmethod
    def template(cls, field: Form, model: str | None) -> list[str]:
        """Return the lines that `init` writes for this step, as a default step of that field."""
        return [f"{cls.kind}: {{}}"]

    @cached_property
    def above(self) -> tuple[Step, ...]:
        """The chain of first inputs, from this step's up to the step that reads the source."""
        return (first := self.inputs[0][0], *first.above) if self.inputs else ()

    @property
    def origin(self) -> Step:
        """The nearest step above that has made rows: an expansion, or else the one that loads."""
        return next((step for step in self.above if step.needs.rows == "expand"), self.above[-1])

    @property
    def references(self) -> list[str]:
        """Its inputs, as `step` or `step.output`."""
        return [".".join(filter(None, [step.name, output])) for step, output in self.inputs]

    def outputs_named_by_inputs(self) -> list[str] | None:
        """Name an output after each input, or return None if there is only one."""
        names = [reference.rpartition(".")[2] for reference in self.references]
        if len(set(names)) < len(names):
            raise UsageError(f"The inputs of '{self.name}' name its outputs, and so must differ.")
        return names if len(names) > 1 else None

    @cached_property
    def input_forms(self) -> list[Form]:
        return [step.form.of(output) for step, output in self.inputs]

    @property
    def given(self) -> Form:
        """The form of its first input."""
        return self.input_forms[0]

    def settle(self, wishes: Wishes) -> Self:
        """Fill in and check what depends on the steps `above`, and on the models below."""
        return self

    @property
    def form(self) -> Form:
        """The form of its rows, as far as that is certain before it has run."""
        return Form()

    @property
    def needs(self) -> Needs:
        return Needs()

    @abstractmethod
    def open(self, device: Device, state: State | None) -> Operation:
        """Return the operation that computes its rows. `state` is its fit, if it needs one."""

    def warm_up(self, device: Device) -> None:  # noqa: B027  (most have nothing to load)
        """Load ahead of time what `open` will need, and keep it for this process."""

    def release(self) -> None:  # noqa: B027
        """Let go of what its tasks have shared, once a run is over."""

    def fitter(self, codec: Codec) -> Fitter:
        """Return a new fitter. A step whose `needs` ask for a fit has to define this."""
        raise NotImplementedError

    def grouper(self, rows: Compared) -> Fitter:
        """Return what groups the rows. A filter that judges them all together defines this."""
        raise NotImplementedError

    def image_bytes(self, samples: Iterable[Any]) -> ImageBytes | None:
        """Weigh its rows if they are whole images. Its field's `samples` are read on demand."""
        return None

    def correction(self) -> Callable[[Batch], bool] | None:
        """Return a test for input batches that an early release gave other values for, if any."""
        return None

    def statistics(self, state: State | None) -> dict[str, Any]:
        """Return its `mean` and `std` if it has any, and a table's `features` and `categories`."""
        return {}

    def in_words(self, output: str, value_of: Callable[[str], Any]) -> str | None:
        """Return a text that shows one row's output better than its numbers do, if there is one."""
        return None

    @property
    def helper(self) -> Step | None:
        """A step that the graph puts between this one and its input, to store what it reads."""
        return None

    @property
    def tokenizer_card(self) -> dict[str, Any] | None:
        """The card of the tokenizer that gave its tokens, or those of the nearest step above."""
        return self.above[0].tokenizer_card if self.above else None

    @property
    def reads_features(self) -> bool:
        """Whether its input is a table's features. A long row of numbers may be a signal."""
        if not (columns := self.above[-1].form.columns) or any(s.own_code for s in self.above):
            return False
        return len(columns) < _SHORTEST_SIGNAL or any(kind != "number" for _, kind in columns)

    @property
    def model_argument(self) -> str | None:
        """The argument of a model of transformers that its rows are made for, if it knows."""
        return None

    @property
    def input_rate(self) -> int | None:
        """The sample rate of the nearest sound above. A step of the user's is taken to keep it."""
        return self.given.rate or self.above[0].input_rate if self.inputs else None

    @property
    def leader(self) -> str | None:
        """The name of the step whose images its masks or objects belong to."""
        return None

    @property
    def rule(self) -> dict[str, Any] | None:
        """A filter's bounds, by which `judge` decides. Unlike settings, they are in no key."""
        return None

    def judge(self, stored: dict[str, Array], ids_at: IdsAt) -> dict[int, str]:
        """Return a filter's reason for each row that it drops, given its stored state or values."""
        raise NotImplementedError

    def require_text(self) -> None:
        """Raise an error if its input is known not to be text."""
        if self.given.dtype not in (None, TEXT):
            raise not_text(self.name)

    def require_tensors(self, does: str) -> None:
        """Raise an error if its input is text or bytes. `does` reads like "compares vectors"."""
        if self.given.dtype in (TEXT, BYTES):
            raise UsageError(f"The step '{self.name}' {does}. Embed its input first.")

    def with_own_code(self, code: UserCode | Path | None, index: Index) -> Self:
        """Return a recorded step with the user's code attached, so that it can run again.

        `code` is what this process ran, or a folder to import it from, or None for the recorded
        place.
        """
        return self

    @property
    def made_from(self) -> str:
        return f"the output of '{self.above[0].name}'"

    def settings(self) -> dict[str, Any]:
        """Return the fields that go into its key."""
        return {name: value for name, value in self._stored(None).items() if value is not None}

    def details(self) -> dict[str, Any]:
        """Return the fields that are recorded but not hashed."""
        return self._stored("detail")

    @classmethod
    def from_record(cls, record: StepRecord, **transients: Any) -> Self:
        """Make the step again from an earlier run's record of it."""
        settings: dict[str, Any] = {name: record.settings.get(name) for name in cls._fields(None)}
        known = cls._fields("detail").items()
        details = {name: record.details[old] for name, old in known if old in record.details}
        return cls(**settings, **details, **transients)

    def _stored(self, role: str | None) -> dict[str, Any]:
        return {stored: getattr(self, name) for name, stored in self._fields(role).items()}

    @classmethod
    def _fields(cls, role: str | None) -> dict[str, str]:
        """Map the name of each field with that role to the name that it is stored under."""
        chosen = (f for f in fields(cls) if f.metadata.get("role") == role)
        return {f.name: f.metadata.get("name") or f.name for f in chosen}
