"""A pipeline: a source, its splits, its steps and its loaders."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    field_validator,
)
from pydantic_core import ErrorDetails

from tensorprep.errors import UsageError
from tensorprep.flows.spec.runner import checked_runner
from tensorprep.tasks.core.settings import NAME, Settings, StepSpec, UnknownKeyError, require_name
from tensorprep.tasks.loaders.spec import LoaderSpec
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.steps.registry import step_class

FILE_SUFFIXES = (".yaml", ".yml")
MAX_STEPS = 64


def _as_spec(step: Any) -> Any:
    return step_class(step["use"]).spec.model_validate(step) if isinstance(step, dict) else step


AnyStep = Annotated[SerializeAsAny[StepSpec], BeforeValidator(_as_spec)]


class Pipeline(Settings):
    """A source, with its splits, steps and loaders. Pass it to `tp.run`.

    Its arguments are the keys of a pipeline file, which the fields below describe. A step may also
    be a function. Relative paths start at the current folder.

    Example:
        >>> steps = {"load": {"size": 224}, "normalise": {}, "embed": {}}
        >>> data = tp.run(tp.Pipeline(source="photos/", steps=steps))
    """

    source: AnySourceSpec
    name: str | None = Field(None, description="By default the stem of the file or the source.")
    store: str | Path | None = Field(None, description="The folder or URL of the cached work.")
    runner: Any = Field(None, description="`dask`, its settings, or a Prefect task runner.")
    split: SplitSpec | None = Field(None, description="Used if the source has no splits.")
    keep_splits: bool | None = Field(
        None, description="Whether edited rows keep their splits. If unset, such an edit stops."
    )
    steps: dict[str, AnyStep] | None = Field(None, min_length=1, max_length=MAX_STEPS)
    loaders: LoaderSpec = Field(default_factory=lambda: LoaderSpec())
    exclude: list[str] | Path = Field(
        [], description="Ids to leave out, or a file with one a line."
    )
    report: bool = Field(False, description="Make a report of each version.")
    max_rejected: float | None = Field(
        None, ge=0, le=1, description="The share of rows that may be rejected."
    )
    max_removed: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The share of the latest version's rows that may go; else half.",
    )

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            problems = dict.fromkeys(map(_describe, error.errors()[:5]))
            raise UsageError("\n".join(problems)) from None

    @property
    def folder(self) -> Path:
        """The folder at which relative paths start."""
        return self._folder

    def located_in(self, folder: Path) -> Self:
        pipeline = self.model_copy()
        pipeline._folder = folder
        return pipeline

    def path_to(self, path: Path) -> Path:
        return (self.folder / path.expanduser()).resolve()

    @field_validator("runner")
    @classmethod
    def _known_runner(cls, runner: Any) -> Any:
        return checked_runner(runner)

    @field_validator("steps", mode="before")
    @classmethod
    def _name_each_use(cls, steps: Any) -> Any:
        if not isinstance(steps, dict):
            return steps
        return {name: _with_use(name, step) for name, step in steps.items()}


def _with_use(name: Any, step: Any) -> Any:
    require_name(name, "step")
    if isinstance(step, Settings):
        return step
    if callable(step):
        step = {"use": step}
    if not isinstance(step, dict | None):
        raise ValueError(f"the step '{name}' needs a mapping of settings, such as {{}}.")
    step = {"use": name} | (step or {})
    step_class(step["use"])  # an unknown one is reported for `steps` as a whole
    return step


def _describe(error: ErrorDetails) -> str:
    path = [str(part) for part in error["loc"]]
    where = ".".join(part for part in path if part.isidentifier() or NAME.fullmatch(part))
    where = where.replace(".constrained-int", "")
    problem = error["msg"].removeprefix("Value error, ")
    if isinstance(cause := error.get("ctx", {}).get("error"), UnknownKeyError):
        problem += _home_of(cause.key)
    elif error["type"] == "missing":
        problem = "this setting is required"
    elif error["type"] != "value_error":
        problem = f"{problem.removeprefix('Input ')}, but is {repr(error['input'])[:60]}"
    return f"{where}: {problem}" if where else problem


def _home_of(key: object) -> str:
    """Return a sentence that says where a misplaced key belongs, or "" if nowhere."""
    homes: dict[str, type[Settings]] = {
        "at the top of the pipeline": Pipeline,
        "right under `source:`": AnySourceSpec,
        "under `split:`": SplitSpec,
        "under `loaders:`": LoaderSpec,
    }
    found = [home for home, settings in homes.items() if key in settings.model_fields]
    return f" `{key}` is a setting {' and '.join(found)}." if found else ""
