"""The settings of a step of the user's, apart from how it is planned and opened."""

from typing import Any, Literal

from tensorprep.tasks.core.step import detail
from tensorprep.tasks.steps.custom.options import RunOptions
from tensorprep.tasks.steps.own import CodeStep


class CalledStep(CodeStep):
    """A step that calls the user's function, or an object of the user's class."""

    calls: Literal["per_row", "expand"] | None = None  # else it takes a batch
    classes: list[str] | None = None  # the classes' names, if its inputs hold their numbers
    external: bool | None = None
    asks: list[str] = detail()  # which of labels, seeds and device a call takes
    makes_on_device: bool = detail(False)  # its constructor takes the device
    options: dict[str, Any] | None = detail()  # those of `RunOptions` that are set

    @property
    def run_options(self) -> RunOptions:
        return RunOptions.model_construct(**self.options or {})

    def __getstate__(self) -> dict[str, Any]:
        """Leave an external step's code behind, with its clients and keys. No worker calls it."""
        return vars(self) | ({"own_code": None} if self.external else {})
