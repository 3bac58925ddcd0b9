"""Apply a loader's `transform` to samples, in the way that its kind expects."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.core.runtime.numerics import own_generators, seed_generators
from tensorprep.tasks.loaders.layout import Layout, Part, Place
from tensorprep.tasks.loaders.live.monai_dicts import monai_transform
from tensorprep.tasks.loaders.live.moving import joint_transform, takes_bytes
from tensorprep.tasks.loaders.live.pairs import PairTransform, takes_two

Sample = tuple[Any, Any]


@dataclass(frozen=True)
class OnSamples:
    """A transform as a function from an input and its target to a new pair."""

    transform: Any
    apply: Callable[[Any, Any], Sample]
    takes_bytes: bool  # it is written for pixels from 0 to 255

    def __call__(self, inputs: Any, target: Any) -> Sample:
        return self.apply(inputs, target)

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
    joint = monai_transform(transform, find_parts) or joint_transform(transform, find_parts)
    if not joint and takes_two(transform):
        return OnSamples(transform, PairTransform(transform, Layout.of(find_parts())), True)
    return OnSamples(transform, joint or partial(_on_inputs, transform), takes_bytes(transform))


def _on_inputs(transform: Callable[[Any], Any], inputs: Any, target: Any) -> Sample:
    return transform(inputs), target
