"""tensorprep: a build system for training data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tensorprep.version import __version__ as __version__

if TYPE_CHECKING:
    from tensorprep.api import open as open
    from tensorprep.api import plan as plan
    from tensorprep.api import preview as preview
    from tensorprep.api import run as run
    from tensorprep.errors import Reject as Reject
    from tensorprep.errors import TensorprepError as TensorprepError
    from tensorprep.flows.server.secret import secret as secret
    from tensorprep.flows.spec.pipeline import Pipeline as Pipeline
    from tensorprep.storage.tensor_files.saving import load as load
    from tensorprep.storage.tensor_files.saving import save as save
    from tensorprep.tasks.code.decorator import step as step
    from tensorprep.tasks.loaders.ragged.shaping import Packed as Packed
    from tensorprep.tasks.loaders.ragged.shaping import Padded as Padded
    from tensorprep.tasks.sources.custom import source as source

# Imported on first use: torch and Prefect take seconds, and many commands need neither.
_HOMES = {
    "Packed": "tasks.loaders.ragged.shaping",
    "Padded": "tasks.loaders.ragged.shaping",
    "Pipeline": "flows.spec.pipeline",
    "Reject": "errors",
    "TensorprepError": "errors",
    "load": "storage.tensor_files.saving",
    "open": "api",
    "plan": "api",
    "preview": "api",
    "run": "api",
    "save": "storage.tensor_files.saving",
    "secret": "flows.server.secret",
    "source": "tasks.sources.custom",
    "step": "tasks.code.decorator",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorprep' has no attribute '{name}'")
    return getattr(import_module(f"tensorprep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
