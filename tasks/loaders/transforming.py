"""Apply a loader's `transform` to samples, in the way that its kind expects."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from tensorprep.errors import UsageError
from tensorprep.tasks.core.runtime.numerics import own_generators, seed_generators
from tensorprep.tasks.loaders.layout import Part, Place
from tensorprep.tasks.loaders.monai_dicts import monai_transform
from tensorprep.tasks.loaders.moving import joint_transform, takes_bytes

Sample = tuple[Any, Any]


@dataclass(frozen=True)
class OnSamples:
    """A transform as a function from an input and its target to a new pair."""

    transform: Any
    apply: Callable[[Any, Any], Sample]

    def __call__(self, inputs: Any, target: Any) -> Sample:
        return self.apply(inputs, target)

    @property
    def takes_bytes(self) -> bool:
        """Whether the transform is written for pixels from 0 to 255."""
        return takes_bytes(self.transform)

    def seeded(self, samples: list[Sample], seeds: list[int]) -> list[Sample]:
        """Transform each sample under its own seed, and leave the caller's generators alone."""
        made = []
        with own_generators():
            for sample, seed in zip(samples, seeds, strict=True):
                seed_generators(seed)
                if hasattr(self.transform, "set_random_state"):  # MONAI's have their own generators
                    self.transform.set_random_state(seed)
                made.append(self.apply(*sample))
        return made


def on_samples(transform: Any, find_parts: Callable[[], dict[Place, Part]]) -> OnSamples:
    """Wrap a transform. `find_parts` describes the samples, in case that masks have to move."""
    if not callable(transform):
        raise UsageError(
            f"`transform` takes one function, not a {type(transform).__name__}. Join several with "
            "torchvision.transforms.v2.Compose."
        )
    joint = joint_transform(transform, find_parts) or monai_transform(transform, find_parts)
    plain = _on_both if _takes_two(transform) else _on_inputs
    return OnSamples(transform, joint or partial(plain, transform))


def _on_inputs(transform: Callable[[Any], Any], inputs: Any, target: Any) -> Sample:
    return transform(inputs), target


def _on_both(transform: Callable[[Any, Any], Any], inputs: Any, target: Any) -> Sample:
    made = transform(inputs, target)
    if not (isinstance(made, tuple | list) and len(made) == 2):
        raise UsageError("A `transform` that takes an input and its target must return both.")
    return made[0], made[1]


def _takes_two(transform: Callable[..., Any]) -> bool:
    """Whether a function cannot be called with one argument, but with two."""
    with suppress(ValueError, TypeError):  # torch's own functions have no signature
        called = transform.forward if isinstance(transform, nn.Module) else transform
        signature = inspect.signature(called)
        try:
            signature.bind(None)
        except TypeError:
            return bool(signature.bind(None, None))
    return False
