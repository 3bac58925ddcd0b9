"""Loaders as a LightningDataModule."""

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.loaders.loader import Loader

_PACKAGES = ("lightning", "pytorch_lightning")


def as_datamodule(loaders: Mapping[str, Loader]) -> Any:
    module = _lightning().LightningDataModule()
    for split, loader in loaders.items():  # Lightning skips a stage whose hook is left alone
        setattr(module, f"{split}_dataloader", partial(_given, loader))
    return module


def _given(loader: Loader) -> Loader:
    return loader


def _lightning() -> Any:
    """A Trainer takes only its own package's modules, so the one in use comes first."""
    imported = [name for name in _PACKAGES if sys.modules.get(name)]
    if found := imported or [name for name in _PACKAGES if find_spec(name)]:
        return import_module(found[0])
    raise UsageError("datamodule() needs Lightning. Install it with: pip install lightning")
