"""Resume the order of a user's own sampler, whose state is in no checkpoint."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from tensorprep.tasks.core.runtime.numerics import generator_lock

# These take all that they need from the global generator with their first draw.
_DRAWING_ONCE = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class GlobalOrder:
    """The state of torch's global generator at the start of a pass, as text for a checkpoint."""

    def __init__(self) -> None:
        self.start: str | None = None

    def draws(self, sampler: Iterable[Any], *, again: bool) -> Iterator[Any]:
        """Return a pass's draws.

        With `again`, repeat the last pass and leave the generator alone.
        """
        if not again:
            self.start = torch.get_rng_state().numpy().tobytes().hex()
        if not (again and self.start):
            return iter(sampler)
        with generator_lock, torch.random.fork_rng(devices=[]):
            torch.set_rng_state(torch.frombuffer(bytearray.fromhex(self.start), dtype=torch.uint8))
            first = [*islice(rest := iter(sampler), 1)]
        return chain(first, rest)


def has_global_order(sampler: Any, batch_sampler: Any) -> bool:
    """Whether the global generator's state at the start of a pass decides all of its order."""
    is_stock = batch_sampler is None or type(batch_sampler) is BatchSampler
    return is_stock and type(sampler) in _DRAWING_ONCE and is_unseeded(sampler)


def sampler_of(sampler: Any, batch_sampler: Any) -> Any:
    """Return the sampler that picks the rows, which may lie inside a batch sampler."""
    return sampler if batch_sampler is None else getattr(batch_sampler, "sampler", batch_sampler)


def tell_epoch(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)


def is_unseeded(sampler: Any) -> bool:
    """Whether a sampler draws from torch's global generator."""
    return hasattr(sampler, "generator") and sampler.generator is None


def would_start_over(sampler: Any) -> bool:
    """Whether a sampler's generator is still unused, so that it would repeat the first epoch."""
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
