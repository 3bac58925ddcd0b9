"""Work with Lightning, Accelerate and TRL: find out which is using a loader, and make a DataModule.

They treat a loader as a stock one, and have no hook that tells it who they are.
So it looks for them among its callers, which needs neither to be imported or installed.
"""

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from tensorprep.errors import UsageError

_PACKAGES = ("lightning", "pytorch_lightning")


def rank_and_ranks() -> tuple[int, int]:
    """Return this process's rank among those that share the rows, and their number."""
    if trainer := running_trainer():  # it may use just one process of a group
        sharing = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return sharing["rank"], sharing["num_replicas"]
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def running_trainer() -> Any:
    """Return the Lightning Trainer that is among the callers, or None."""
    return _caller_in("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def tell_trainer(batches: int) -> None:
    """Tell a resumed Trainer how many batches of its epoch are done.

    Its checkpoint counted the batches of another number of ranks.
    """
    if trainer := running_trainer():
        counts = trainer.fit_loop.epoch_loop.batch_progress.current
        counts.increment_by(batches - counts.ready if counts.ready else 0)


def is_under_fabric() -> bool:
    return bool(_frames_in("lightning.fabric.wrappers", "lightning_fabric.wrappers"))


def running_accelerator() -> Any:
    """Return the Accelerator that is preparing, saving or loading, or None."""
    return _caller_in("accelerate.accelerator")


def is_being_prepared() -> bool:
    """Whether Accelerate's `prepare` is among the callers."""
    frames = _frames_in("accelerate.data_loader")
    return any(frame.f_code.co_name == "prepare_data_loader" for frame in frames)


def accelerated_epoch() -> int | None:
    """Return the epoch of the loader of Accelerate's that is among the callers, or None."""
    callers = (frame.f_locals.get("self") for frame in _frames_in("accelerate.data_loader"))
    return next(
        (c.iteration for c in callers if isinstance(c, DataLoader) and hasattr(c, "iteration")),
        None,
    )


def trl_setup() -> dict[str, Any] | None:
    """Return the variables of the SFT or DPO trainer's method that is calling, or None."""
    frames = _frames_in("trl.trainer.sft_trainer", "trl.trainer.dpo_trainer")
    return frames[-1].f_locals if frames else None


def _caller_in(*modules: str) -> Any:
    methods = (frame for frame in _frames_in(*modules) if "self" in frame.f_code.co_varnames)
    return next((frame.f_locals["self"] for frame in methods), None)


def _frames_in(*modules: str) -> list[FrameType]:
    found, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in modules:
            found.append(frame)
    return found


def as_datamodule(loaders: Mapping[str, DataLoader[Any]]) -> Any:
    module = _lightning().LightningDataModule()
    for split, loader in loaders.items():  # Lightning skips a stage whose hook is left alone
        setattr(module, f"{split}_dataloader", partial(_given, loader))
    return module


def _given(loader: DataLoader[Any]) -> DataLoader[Any]:
    return loader


def _lightning() -> Any:
    """Import Lightning under the name already in use, since a Trainer takes only its own."""
    imported = [name for name in _PACKAGES if sys.modules.get(name)]
    if found := imported or [name for name in _PACKAGES if find_spec(name)]:
        return import_module(found[0])
    raise UsageError("datamodule() needs Lightning. Install it with: pip install lightning")
