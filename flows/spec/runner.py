"""The `runner:` setting: where a pipeline's tasks run."""

from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from tensorprep.errors import UsageError
from tensorprep.tasks.core.settings import Settings


class DaskSpec(Settings):
    address: str | None = Field(None, description="Of a scheduler that is running already.")
    cluster: str | None = Field(None, description="A class, such as dask_jobqueue.SLURMCluster.")
    options: dict[str, Any] = Field({}, description="The arguments of that class.")
    workers: PositiveInt | None = Field(None, description="How many to start.")
    wait: PositiveInt = Field(600, description="Seconds to wait while there is no worker.")

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.address and (self.cluster or self.options or self.workers):
            raise ValueError("`address` joins a cluster as it is, so it takes no other settings")
        return self


def checked_runner(given: Any) -> Any:
    """Return what `runner:` means: None for this process, a DaskSpec, or a Prefect task runner."""
    if given is None or given == "local":
        return None
    if given == "dask" or (isinstance(given, str) and "://" in given):
        return DaskSpec(address=None if given == "dask" else given)
    if isinstance(given, dict):
        return DaskSpec.model_validate(given)
    if isinstance(given, DaskSpec) or hasattr(given, "duplicate"):
        return given
    raise UsageError(
        f"Unknown runner {given!r}. Choose local, dask, or a scheduler's address such as "
        "tcp://10.0.0.1:8786."
    )
