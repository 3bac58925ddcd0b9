"""What a step has besides its settings, such as fitted statistics."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class State(NamedTuple):
    tensors: dict[str, "Tensor"]
    metadata: dict[str, Any]  # JSON
