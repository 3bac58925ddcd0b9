"""Resume the order of a user's own sampler, whose state is in no checkpoint."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader


def sampler_of(sampler: Any, batch_sampler: Any) -> Any:
    """The one that picks the rows, which may lie inside a batch sampler."""
    return sampler if batch_sampler is None else getattr(batch_sampler, "sampler", batch_sampler)


def tell_epoch(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)


def is_unseeded(sampler: Any) -> bool:
    """Whether it draws from torch's global generator, so that its order cannot be had again."""
    return hasattr(sampler, "generator") and sampler.generator is None


def would_start_over(sampler: Any) -> bool:
    """Whether its next order is that of the first epoch, from a generator that is still unused."""
    generator = getattr(sampler, "generator", None)
    if not isinstance(generator, torch.Generator) or hasattr(sampler, "set_epoch"):
        return False
    unused = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(generator.get_state(), unused.get_state())


def catch_up(loader: DataLoader[Any], draws: Iterable[Any], epochs: int) -> None:
    """At the start of a pass, draw the random numbers that this many earlier ones would have."""
    for _ in range(epochs):
        deque(draws, maxlen=0)
        if loader.generator is not None and not loader.persistent_workers:
            iter(DataLoader(loader.dataset, generator=loader.generator))  # draws the workers' seed
