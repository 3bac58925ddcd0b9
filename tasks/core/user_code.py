"""What the planner and the worker may ask of the user's code. `tasks/code` implements it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from tensorprep.storage.index.database import Index


@dataclass(frozen=True)
class Reach:
    """The part of one file, or of one notebook cell, that a step's code uses."""

    module: str
    names: set[str] = field(default_factory=set)
    lines: set[int] = field(default_factory=set)  # where the functions start


@dataclass
class Snapshot:
    """The text of one step's code when the step was keyed. Its files may be edited later."""

    texts: dict[str, str] = field(default_factory=dict)  # by the path to import each module from
    reached: dict[str, Reach] = field(default_factory=dict)  # by the same paths
    cells: dict[str, tuple[str, Reach]] = field(default_factory=dict)  # each with its text


class FileStates(Protocol):
    """The files around a step's code, as its traces name them."""

    def state_of(self, entry: str, hash_of: Callable[[str], bytes] | None = None) -> str:
        """Return a hash of what an entry of a trace, such as `file:gains.txt`, holds now."""

    def holds(self, trace: dict[str, str]) -> bool:
        """Whether all files of a trace are as they were."""


class UserCode(Protocol):
    """A function, a network or some transforms of the user's, hashed and ready to be called."""

    target: Any  # the object that the user gave
    arguments: dict[str, Any]
    snapshot: Snapshot
    outdated: list[str]  # the files that were edited after they were imported
    rejects: bool  # it names `tp.Reject`
    is_spot_checked: bool  # each run computes a few of its stored rows again
    is_unchecked: bool  # the user has set `spot_check=False`
    is_class: bool  # the step is an object of it, which may take long to make
    is_self_contained: bool  # it changes nothing that all threads share, such as a global generator

    @property
    def surroundings(self) -> FileStates: ...

    def settings(self, index: Index, *, as_in_format_2: bool = False) -> dict[str, Any]:
        """Return the code's part of the step's key."""

    def shares_objects_with(self, other: "UserCode") -> bool:
        """Whether both reach one function, model or other object, which a call may change."""

    def as_it_is_now(self) -> Self:
        """Return a copy that is hashed again, with the values that the code reaches now."""

    def running(self, default_dtype: str | None) -> AbstractContextManager[None]:
        """Return the context to call the code in, which has the conditions of its key."""

    def note_own_changes(self) -> None:
        """Remember what running did to the code's state, so that its key stays the same."""

    def __getstate__(self) -> dict[str, Any]:
        """Pack the code for another process, or raise UsageError if it cannot be sent."""
