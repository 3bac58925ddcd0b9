"""The options of one run, shared by the command line, `tp.run` and Prefect's run form."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from os import PathLike
from typing import Any, Self, get_args

from tensorprep.errors import UsageError
from tensorprep.tasks.steps.embed.plan import Precision

DEVICE_PATTERN = r"^(auto|cpu|mps|(cuda|xpu)(:\d+)?)$"


@dataclass(frozen=True, kw_only=True)
class Options:
    store: str | PathLike[str] | None = None
    name: str | None = None
    model: Any = None  # a name, a folder or an nn.Module
    label: str | None = None
    text: str | None = None
    type: str | None = None
    precision: str | None = None
    device: str = "auto"
    workers: int | None = None
    runner: Any = None
    refit: bool = False
    max_removed: float | None = None
    keep_splits: bool | None = None
    max_calls: int | None = None
    yes: bool = False
    keep_answers: bool = False
    limit: int | None = None
    debug: bool = False
    flow: bool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick the options out of a function's `locals()`."""
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # it may be a torch.device
        if not re.match(DEVICE_PATTERN, self.device):
            raise UsageError(
                f"Unknown device '{self.device}'. Choose auto, cpu, cuda, cuda:N, mps or xpu."
            )
        if self.precision not in (None, *get_args(Precision)):
            raise UsageError(
                f"Unknown precision '{self.precision}'. Choose fp32, bf16, fp16 or int8."
            )
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"workers must be 1 or more, not {self.workers}.")
        share = self.max_removed
        if share is not None and not (isinstance(share, Real) and 0 <= share <= 1):
            raise UsageError(f"max_removed is a share from 0 to 1, not {share!r}.")
        if (cap := self.max_calls) is not None and not (isinstance(cap, Integral) and cap >= 0):
            raise UsageError(f"max_calls is a whole number from 0 on, not {cap!r}.")
        if self.yes and self.keep_answers:
            raise UsageError("Pass --yes to pay for new answers, or --keep-answers, but not both.")
        if self.limit is not None and not (isinstance(self.limit, Integral) and self.limit > 0):
            raise UsageError(f"A preview takes 1 row or more, not {self.limit!r}.")
